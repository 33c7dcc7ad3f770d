"""The buffers that a forward pass reads. They never move, so that it can be recorded."""

from abc import ABC, abstractmethod
from array import array
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.ipc.cache_groups import CacheLayout
from bulkhead.ipc.messages import LAST_SAMPLED, NewBlocks, Step
from bulkhead.worker.devices.base import Device
from bulkhead.worker.kv_cache import BlockTables
from bulkhead_kernels.operands import NO_SLOT, ZERO_SLOT, Batch, StateBatch

NO_ADAPTER = -1


class BatchShape(NamedTuple):
    """All that the host tells the kernels of a step. In a graph these are upper bounds."""

    tokens: int
    sequences: int
    longest: int

    @staticmethod
    def of(step: Step) -> "BatchShape":
        return BatchShape(len(step.tokens), len(step.rows), max(step.num_scheduled_tokens))


class ToSample(NamedTuple):
    """For each token to be sampled: the index of the one before it in the step, its row and its position."""

    indices: list[int]
    rows: list[int]
    positions: list[int]

    @staticmethod
    def of(step: Step) -> "ToSample":
        indices: list[int] = []
        rows: list[int] = []
        positions: list[int] = []
        end = 0
        for row, position, count, samples in zip(
            step.rows, step.positions, step.num_scheduled_tokens, step.num_samples, strict=True
        ):
            end += count
            while samples:
                indices.append(end - samples)
                rows.append(row)
                samples -= 1
                positions.append(position + count - samples)
        return ToSample(indices, rows, positions)


def _state_slots(step: Step, size: int) -> tuple[list[int], list[int]]:
    """Each token's source and target, padded to `size`."""
    sources = [NO_SLOT] * len(step.tokens) + [ZERO_SLOT] * (size - len(step.tokens))
    firsts = accumulate(step.num_scheduled_tokens, initial=0)
    for first, slot in zip(firsts, step.state_sources or [ZERO_SLOT] * len(step.rows), strict=False):
        sources[first] = slot
    targets = [NO_SLOT] * size
    for index, slot in step.state_targets.items():
        targets[index] = slot
    return sources, targets


def _shifted_positions(step: Step) -> list[int]:
    shifted: list[int] = []
    for position, count, shift in zip(
        step.positions, step.num_scheduled_tokens, step.rope_shifts, strict=True
    ):
        shifted += range(position - shift, position - shift + count)
    return shifted


class InputBatch(ABC):
    """Sampled tokens stay on the device until the next step takes them up."""

    def __init__(
        self,
        device: Device,
        layout: CacheLayout,
        max_tokens: int,
        max_model_len: int,
        has_state: bool,
        mrope: bool,
    ) -> None:
        self._device, self._scratch, self._has_state = device, device.settings.max_num_seqs, has_state
        rows = self._scratch + 1
        zeros = partial(torch.zeros, dtype=torch.int32, device=device.torch_device)
        # Each starts on a multiple of 64 bytes, or CUDA kernels would compile again.
        self.columns = zeros(4 + 2 * has_state + mrope, -(-max_tokens // 16) * 16)
        self.tokens, self.positions, self.rows, self.slots = self.columns[:4]
        self._state_columns = self.columns[4 : 4 + 2 * has_state]
        self.rope_positions = self.columns[-1] if mrope else None
        self._state_columns[1:] = NO_SLOT  # A pass may be recorded before any step is written.
        self._starts = zeros(rows + 1)
        self._tables = BlockTables(
            layout, rows, device.settings.block_size, max_tokens, max_model_len, device.torch_device
        )
        self._last_sampled = zeros(rows)
        self.row_slots = [NO_ADAPTER] * rows

    def batches(self, shape: BatchShape) -> list[Batch]:
        """One for each layer."""
        tokens, sequences, longest = shape
        positions, rows, starts = self.positions[:tokens], self.rows[:tokens], self._starts[: sequences + 1]
        batches = [
            Batch(positions, rows, table, starts, longest, mask) for table, mask in self._tables.tables
        ]
        return [batches[table] for table in self._tables.table_of_layer]

    def state_batch(self, shape: BatchShape) -> StateBatch | None:
        if not self._has_state:
            return None
        sources, targets = self._state_columns[:, : shape.tokens]
        return StateBatch(sources, targets, self._starts[: shape.sequences + 1], shape.longest)

    def add_blocks(self, new_blocks: list[NewBlocks]) -> None:
        """Apart from a step."""
        cells, pages = self._device.upload(np.array(self._tables.changes(new_blocks), np.int32))
        self._tables.cells.index_put_((cells,), pages)

    @abstractmethod
    def write(self, step: Step, shape: BatchShape, to_sample: ToSample) -> None:
        """Take in a step's tokens and new blocks, padded to `shape`."""

    @abstractmethod
    def sampled_indices(self) -> Tensor:
        """The last step's `ToSample.indices`, on the device."""

    @abstractmethod
    def note_sampled(self, tokens: Tensor) -> None:
        """Keep the tokens that the last step sampled."""


class CudaInputBatch(InputBatch):
    """All that a step brings goes up in one copy, since each copy holds up both the host and the stream."""

    def write(self, step: Step, shape: BatchShape, to_sample: ToSample) -> None:
        (cells, pages), (indices, rows, _) = self._tables.changes(step.new_blocks), to_sample
        numbers = np.array([*self._sequence_starts(step, shape), *cells, *pages, *indices, *rows], np.int32)
        by_token = self._columns(step, shape.tokens)
        packed = np.concatenate([by_token.reshape(-1), numbers])
        sizes = [by_token.size, shape.sequences + 1, len(cells), len(pages), len(indices), len(rows)]
        parts = self._device.upload(packed).split_with_sizes(sizes)
        columns, starts, new_cells, new_pages, self._sampled_indices, self._sampled_rows = parts
        if cells:
            self._tables.cells.index_put_((new_cells,), new_pages)
        columns = columns.view(by_token.shape)
        if LAST_SAMPLED in step.tokens:
            given, fed = columns[0], self._last_sampled.index_select(0, columns[2])
            torch.where(given == LAST_SAMPLED, fed, given, out=given)
        self.columns[:, : shape.tokens].copy_(columns)
        self._starts[: shape.sequences + 1].copy_(starts)

    def _columns(self, step: Step, size: int) -> NDArray[np.int32]:
        count, slots = len(step.tokens), [self.row_slots[row] for row in step.rows]
        by_sequence = np.array([step.num_scheduled_tokens, step.positions, step.rows, slots], np.int32)
        lengths = by_sequence[0]
        # A token's position is then its index in the step plus this.
        by_sequence[1] -= lengths.cumsum(dtype=np.int32) - lengths
        columns = np.empty((len(self.columns), size), np.int32)
        columns[0, :count] = step.tokens
        columns[1:4, :count] = by_sequence[1:].repeat(lengths, axis=1)
        columns[1, :count] += np.arange(count, dtype=np.int32)
        if count < size:
            columns.T[count:, :4] = 0, 0, self._scratch, NO_ADAPTER
        if self._has_state:
            columns[4:6] = _state_slots(step, size)
        if self.rope_positions is not None:
            columns[-1] = columns[1]
            if step.rope_shifts:
                columns[-1, :count] -= np.array(step.rope_shifts, np.int32).repeat(lengths)
        return columns

    @staticmethod
    def _sequence_starts(step: Step, shape: BatchShape) -> list[int]:
        """A decode graph's padding tokens are sequences, and a mixed graph's spare sequences are empty."""
        padding = [int(shape.longest == 1)] * (shape.sequences - len(step.rows))
        return list(accumulate(step.num_scheduled_tokens + padding, initial=0))

    def sampled_indices(self) -> Tensor:
        return self._sampled_indices

    def note_sampled(self, tokens: Tensor) -> None:
        # A row that verifies drafts is written more than once, in no set order, and is never fed forward.
        self._last_sampled.index_put_((self._sampled_rows,), tokens)


class CpuInputBatch(InputBatch):
    """It never pads. A step leaves the processor's caches cold, and then every call of torch is slow."""

    def __init__(
        self,
        device: Device,
        layout: CacheLayout,
        max_tokens: int,
        max_model_len: int,
        has_state: bool,
        mrope: bool,
    ) -> None:
        super().__init__(device, layout, max_tokens, max_model_len, has_state, mrope)
        self._cells, self._start_cells, self._table_cells, self._sampled_cells = (
            tensor.numpy().reshape(-1).data
            for tensor in (self.columns, self._starts, self._tables.cells, self._last_sampled)
        )
        self._width = self.columns.shape[1]

    def add_blocks(self, new_blocks: list[NewBlocks]) -> None:
        for cell, page in zip(*self._tables.changes(new_blocks), strict=True):
            self._table_cells[cell] = page

    def write(self, step: Step, shape: BatchShape, to_sample: ToSample) -> None:
        self._to_sample = to_sample
        if step.new_blocks:
            self.add_blocks(step.new_blocks)
        positions: list[int] = []
        rows: list[int] = []
        for row, position, count in zip(step.rows, step.positions, step.num_scheduled_tokens, strict=True):
            positions += range(position, position + count)
            rows += [row] * count
        tokens = [
            self._sampled_cells[row] if token == LAST_SAMPLED else token
            for token, row in zip(step.tokens, rows, strict=True)
        ]
        columns = [tokens, positions, rows, [self.row_slots[row] for row in rows]]
        if self._has_state:
            columns += _state_slots(step, len(rows))
        if self.rope_positions is not None:
            columns.append(_shifted_positions(step) if step.rope_shifts else positions)
        for number, column in enumerate(columns):
            self._cells[number * self._width : number * self._width + len(rows)] = array("i", column)
        self._start_cells[1 : len(step.rows) + 1] = array("i", accumulate(step.num_scheduled_tokens))

    def sampled_indices(self) -> Tensor:
        return torch.from_numpy(np.array(self._to_sample.indices, np.int32))

    def note_sampled(self, tokens: Tensor) -> None:
        self.note_known(tokens.tolist())

    def note_known(self, tokens: list[int]) -> None:
        for row, token in zip(self._to_sample.rows, tokens, strict=True):
            self._sampled_cells[row] = token
