"""A rank's side of images: it runs tiles through the tower, keeps the results, and gives them to steps.

Nothing here waits for the device. All of it is private memory, which a swap loses; see `ipc/vision.py`.
"""

import math
import time
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.ipc.messages import Step
from bulkhead.ipc.vision import MAX_UNFINISHED_TILES, EncodeTile, ImageSpan, Tile, rope_shift
from bulkhead.models.protocol import ImageInputs, TileEncoding, VisionTower
from bulkhead.worker.distributed.communicator import RankCommunicator

_SCRATCH_KEY = -1


def mrope_positions(step: Step) -> NDArray[np.int64]:
    """[tokens, 3]: each token's time, row and column. In text the three are equal."""
    positions = np.empty((len(step.tokens), 3), np.int64)
    spans, ends = step.image_spans[::-1], accumulate(step.num_scheduled_tokens)
    shifts = step.rope_shifts or [0] * len(step.rows)
    for end, count, position, shift in zip(
        ends, step.num_scheduled_tokens, step.positions, shifts, strict=True
    ):
        positions[end - count : end] = np.arange(count)[:, None] + position - shift
        while spans and spans[-1].first < end:
            span = spans.pop()
            own = positions[span.first : span.first + span.count]
            own[:] = own[0, 0] - span.offset
            own[:, 1:] += np.stack(np.divmod(np.arange(span.count) + span.offset, span.columns), axis=1)
            positions[span.first + span.count : end] -= rope_shift(span.rows, span.columns)
    return positions


def last_seen(step: Step) -> NDArray[np.int32]:
    """Each token's own position, or that of its image's last token."""
    spans = zip(step.positions, step.num_scheduled_tokens, strict=True)
    positions = np.concatenate([np.arange(first, first + count, dtype=np.int32) for first, count in spans])
    for span in step.image_spans:
        positions[span.first : span.first + span.count] = positions[span.first + span.count - 1]
    return positions


@dataclass
class _Entry:
    features: Tensor
    encoding: TileEncoding | None
    """None once it is finished."""
    next_block: int = 0


class TileStore:
    """The stub decides what it holds. A command that breaks the stub's promises raises."""

    def __init__(self, tower: VisionTower, communicator: RankCommunicator, step_tokens: int) -> None:
        self._tower, self._communicator, self._device = tower, communicator, communicator.device
        self.spec, self._step_tokens = tower.spec, step_tokens
        self._encodes = self._device.rank_info.rank < self._device.settings.tensor_parallel_size
        self._entries: dict[int, _Entry] = {}

    def encode(self, command: EncodeTile) -> None:
        if not self._encodes:
            return
        for key in command.free:
            self._entries.pop(key, None)
        if command.tile:
            self._entries.pop(command.key, None)
            self._require_room(command.tile)
            encoding = self._begin(command.tile)
            self._entries[command.key] = _Entry(encoding.features, encoding)
        entry = self._entries.get(command.key)
        if not entry or not entry.encoding or entry.next_block != command.first_block:
            raise ValueError(f"tile {command.key} is not at block {command.first_block} of the tower")
        self._run(entry.encoding, range(command.first_block, command.end_block))
        entry.next_block = command.end_block
        if entry.next_block == self.spec.blocks:
            entry.encoding = None

    def _require_room(self, tile: Tile) -> None:
        spec, entries = self.spec, self._entries.values()
        tokens = (tile.height // spec.token_size) * (tile.width // spec.token_size)
        held = sum(len(entry.features) for entry in entries)
        unfinished = sum(entry.encoding is not None for entry in entries)
        if (
            tokens > min(spec.max_tile_tokens, spec.cache_tokens(self._step_tokens) - held)
            or unfinished >= MAX_UNFINISHED_TILES
        ):
            raise ValueError(
                f"no room for a tile of {tokens:,} tokens beside {held:,}, with {unfinished} unfinished"
            )

    def _begin(self, tile: Tile) -> TileEncoding:
        self._communicator.board.tick()
        given = np.frombuffer(bytearray(tile.pixels), np.uint8).reshape(tile.height, tile.width, 3)
        # A convolution leaves out the edge that fills no patch.
        height, width = (side - side % self.spec.patch_size for side in given.shape[:2])
        mean, std = self._device.upload(np.array([tile.mean, tile.std], np.float32))
        pixels = self._device.upload(given)[:height, :width].float()
        return self._tower.begin(pixels.mul_(tile.rescale).sub_(mean).div_(std))

    def _run(self, encoding: TileEncoding, blocks: range | list[int]) -> None:
        for index in blocks:
            encoding.run_block(index)
        self._communicator.leave_layers()

    def inputs(self, step: Step) -> ImageInputs:
        """For a step that has image spans."""
        spans, upload = step.image_spans, self._device.upload
        indices = np.concatenate([np.arange(span.first, span.first + span.count) for span in spans])
        features = torch.cat(list(map(self._features, spans))) if self._encodes else None
        positions = upload(mrope_positions(step)) if self.spec.mrope else None
        ahead = upload(last_seen(step)) if self.spec.bidirectional else None
        return ImageInputs(spans, upload(indices), features, positions, ahead)

    def _features(self, span: ImageSpan) -> Tensor:
        if span.key == _SCRATCH_KEY:
            kernels = self._communicator.kernels
            return torch.zeros(span.count, self.spec.feature_size, dtype=kernels.dtype, device=kernels.device)
        entry = self._entries.get(span.key)
        if not entry or entry.encoding:
            raise ValueError(f"a step uses tile {span.key}, which has not been encoded")
        return entry.features[span.offset : span.offset + span.count]

    @staticmethod
    def with_scratch_image(step: Step) -> Step:
        """A scratch step whose first sequence is one tile."""
        count = step.num_scheduled_tokens[0]
        return structs.replace(step, image_spans=[ImageSpan(0, count, _SCRATCH_KEY, 0, 1, count)])

    def _blank_tile(self, tokens: int) -> Tile:
        spec = self.spec
        rows = max(each for each in range(1, math.isqrt(tokens) + 1) if tokens % each == 0)
        height, width = (spec.tile_size or side * spec.token_size for side in (rows, tokens // rows))
        return Tile(height, width, bytes(height * width * 3))

    def _warm_up_sizes(self) -> list[int]:
        most = self.spec.max_tile_tokens
        return [most] if self.spec.tile_size else self._device.warm_up_tiles(most)

    def warm_up(self) -> None:
        """The largest tile goes first, so that the tower's buffers grow only once."""
        for tokens in sorted(self._warm_up_sizes(), reverse=True) if self._encodes else ():
            self._run(self._begin(self._blank_tile(tokens)), self._tower.warm_up_blocks)

    def seconds_per_flop(self) -> float:
        """Only loading may call this, since it waits."""
        if not self._encodes:
            return 0.0
        encoding = self._begin(self._blank_tile(max(self._warm_up_sizes())))
        self._device.synchronize()
        started = time.perf_counter()
        self._run(encoding, [0])
        self._device.synchronize()
        return (time.perf_counter() - started) / self.spec.block_flops(len(encoding.features))

    def reserve(self) -> Tensor:
        """For a profile run to hold: as much memory as the tiles may ever take."""
        kernels = self._communicator.kernels
        size = self.spec.stored_numbers(self._step_tokens) * self._encodes
        return torch.empty(size, dtype=kernels.dtype, device=kernels.device)
