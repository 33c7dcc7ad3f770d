"""Decides which blocks of the vision tower run next, and on which tiles. It has no clock and no I/O.

A sequence advances only up to its first tile that is not encoded. Tiles are encoded in slices of about the
length of a prefill chunk, and steps go in between. Only running sequences get tiles, and only those that
their next step could reach, so a tile that a prefix hit covers is never encoded.
"""

import math
from typing import NamedTuple

from bulkhead.engine.cache.encoder_cache import EncoderCache
from bulkhead.engine.core.prompt_tiles import PromptTile
from bulkhead.engine.core.sequence import Sequence
from bulkhead.ipc.vision import EncodeTile, VisionSpec


class ScheduledEncode(NamedTuple):
    sequence: Sequence
    """Others may wait for the same tile, but a fault is first laid to this one."""
    tile: PromptTile
    command: EncodeTile
    flops: int
    finishes: bool


class _Demand(NamedTuple):
    """A sequence's tiles for its next step."""

    sequence: Sequence
    pinned: list[bytes]
    """Up to the missing one, and that too."""
    missing: PromptTile | None


class EncoderScheduler:
    def __init__(
        self, spec: VisionSpec, cache_tokens: int, running: list[Sequence], step_tokens: int
    ) -> None:
        """It reads the scheduler's own `running`."""
        self.spec, self._running, self._step_tokens = spec, running, step_tokens
        self.cache = EncoderCache(cache_tokens, spec.blocks)
        self._shortest_first = False

    def chunk_end(self, sequence: Sequence, end: int, furthest: int) -> int:
        """Where a chunk that would end at `end` can end. To finish a tile it may go on to `furthest`."""
        assert sequence.tiles
        position = sequence.next_position
        for tile in sequence.tiles.overlapping(position, end):
            if self.cache.blocks_left(tile.digest):
                return tile.start
            if self.spec.bidirectional and end < tile.end:
                return tile.end if tile.start <= position and tile.end <= furthest else tile.start
        return end

    def uncache(self, sequence: Sequence) -> None:
        """Its tiles may be what spoiled its logits."""
        for tile in sequence.tiles or ():
            self.cache.evict(tile.digest)

    def holds_up_lost_step(self) -> bool:
        """Whether a sequence waits for a tile, which is on its way, to get to a lost step or to repeat it."""
        demands = self._demands()
        for sequence, _, tile in demands.values():
            if tile and _next_lost_step(sequence) < math.inf:
                position = sequence.next_position
                needs_it_now = position in sequence.lost_entries or tile.start <= position
                if needs_it_now and self._evictions(sequence, tile, demands) is not None:
                    return True
        return False

    def schedule(self, flops: float) -> list[ScheduledEncode]:
        """The next slice: about so much work, and at least one block if there is any to do."""
        demands = self._demands()
        waiting = [demand.sequence for demand in demands.values() if demand.missing]
        if not waiting:
            return []
        held_back = self._behind_one_without_room(demands)
        # A small picture overtakes a large one, which still gets every other slice.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            waiting.sort(key=lambda sequence: (sequence.priority, self._flops_left(sequence)))
        scheduled: list[ScheduledEncode] = []
        for sequence in waiting:
            demands[sequence] = self._demand(sequence)
            while tile := demands[sequence].missing:
                num_blocks = int(flops // self.spec.block_flops(tile.num_tokens))
                if scheduled and num_blocks < 1:
                    return scheduled
                victims = self._evictions(sequence, tile, demands)
                if victims is None or (sequence in held_back and not self.cache.find(tile.digest)):
                    break
                for digest in victims:
                    self.cache.evict(digest)
                scheduled.append(self._encode(sequence, tile, max(num_blocks, 1)))
                flops -= scheduled[-1].flops
                demands[sequence] = self._demand(sequence)
        return scheduled

    def _encode(self, sequence: Sequence, tile: PromptTile, num_blocks: int) -> ScheduledEncode:
        cached = self.cache.find(tile.digest) or self.cache.add(tile.digest, tile.num_tokens)
        first, num_blocks = self.spec.blocks - cached.blocks_left, min(num_blocks, cached.blocks_left)
        cached.blocks_left -= num_blocks
        image = None if first else tile.image
        command = EncodeTile(cached.key, first, first + num_blocks, image, self.cache.take_freed())
        flops = num_blocks * self.spec.block_flops(tile.num_tokens)
        return ScheduledEncode(sequence, tile, command, flops, not cached.blocks_left)

    def _demands(self) -> dict[Sequence, _Demand]:
        return {sequence: self._demand(sequence) for sequence in self._running if sequence.tiles}

    def _demand(self, sequence: Sequence) -> _Demand:
        assert sequence.tiles
        position, pinned = sequence.next_position, []
        lost = sequence.lost_entries.get(position)
        for tile in sequence.tiles.overlapping(
            position, position + (lost.length if lost else self._step_tokens)
        ):
            pinned.append(tile.digest)
            if self.cache.blocks_left(tile.digest):
                return _Demand(sequence, pinned, tile)
        return _Demand(sequence, pinned, None)

    def _evictions(
        self, sequence: Sequence, tile: PromptTile, demands: dict[Sequence, _Demand]
    ) -> list[bytes] | None:
        """Pinned tiles are soon used, except by a sequence that waits for an earlier lost step."""
        if self.cache.find(tile.digest):
            return []
        others = list(demands.values())
        if (step := _next_lost_step(sequence)) < math.inf:
            others = [other for other in others if _next_lost_step(other.sequence) <= step]
        pinned = {digest for other in others for digest in other.pinned}
        return self.cache.evictions_for(tile.num_tokens, pinned)

    def _behind_one_without_room(self, demands: dict[Sequence, _Demand]) -> set[Sequence]:
        """These begin no tile, or a stream of small tiles could keep a large one out for ever."""
        first = next(demand for demand in demands.values() if demand.missing)
        assert first.missing
        if len(first.pinned) > 1 or self._evictions(first.sequence, first.missing, demands) is not None:
            return set()
        return {sequence for sequence in demands if _next_lost_step(sequence) == math.inf}

    def _flops_left(self, sequence: Sequence) -> int:
        assert sequence.tiles
        return sum(
            self.cache.blocks_left(tile.digest) * self.spec.block_flops(tile.num_tokens)
            for tile in sequence.tiles.overlapping(sequence.next_position, len(sequence.tokens))
        )


def _next_lost_step(sequence: Sequence) -> float:
    ahead = (lost.step for at, lost in sequence.lost_entries.items() if at >= sequence.next_position)
    return min(ahead, default=math.inf)
