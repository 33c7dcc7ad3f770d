"""The texts of an encoder's step, end to end, as tensors that never move so that a pass can be recorded."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.ipc.messages import Step

Upload = Callable[[NDArray[Any]], Tensor]


class PackedTexts:
    def __init__(
        self,
        reaches: Collection[int | None],
        padding_id: int | None,
        rope_tables: Sequence[Tensor],
        max_tokens: int,
        device: torch.device,
    ) -> None:
        """`reaches` are those of the attention layers, and `padding_id` is the embedding's."""
        self._reaches, self._padding_id = list(reaches), padding_id
        # Each starts on a multiple of 64 bytes, or CUDA kernels would compile again.
        shape = (3 + 2 * len(reaches), -(-max_tokens // 16) * 16)
        self._columns = torch.zeros(shape, dtype=torch.int32, device=device)
        self.zeros, self.positions, self.token_types = self._columns[:3]
        self._angles = [(table, table.new_zeros(max_tokens, table.shape[1])) for table in rope_tables]
        # A pass may be recorded before any step is written.
        self.write(Step([], [], [], [], []), max_tokens, lambda array: torch.from_numpy(array).to(device))

    def seen(self, reach: int | None, tokens: int) -> tuple[Tensor, Tensor]:
        """Where the run that each token sees begins, and where it ends."""
        at = 3 + 2 * self._reaches.index(reach)
        return self._columns[at, :tokens], self._columns[at + 1, :tokens]

    def angles(self, rope_table: Tensor, tokens: int) -> Tensor:
        """Each token's row of the table."""
        return next(angles[:tokens] for table, angles in self._angles if table is rope_table)

    def write(self, step: Step, size: int, upload: Upload) -> None:
        """Take in a step, padded to `size` tokens with texts of one token."""
        padding = size - len(step.tokens)
        lengths = np.array(step.num_scheduled_tokens + [1] * padding, np.int32)
        ends, index = lengths.cumsum().repeat(lengths), np.arange(size)
        firsts = ends - lengths.repeat(lengths)
        positions = index - firsts
        second_texts = lengths.copy()
        second_texts[list(step.second_texts)] = list(step.second_texts.values())
        token_types = positions >= second_texts.repeat(lengths)
        if self._padding_id is not None:
            counted = np.array(step.tokens + [-1] * padding) != self._padding_id
            before = counted.cumsum() - counted
            positions = self._padding_id + counted * (1 + before - before[firsts])
        columns = [positions, token_types]
        for reach in self._reaches:
            if reach is None:
                columns += [firsts, ends]
            else:
                columns += [np.maximum(firsts, index - reach), np.minimum(ends, index + reach + 1)]
        self._columns[1:, :size].copy_(upload(np.array(columns, np.int32)))
        for table, angles in self._angles:
            torch.index_select(table, 0, self.positions[:size], out=angles[:size])
