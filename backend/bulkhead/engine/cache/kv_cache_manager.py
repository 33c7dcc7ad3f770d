"""Gives each sequence a block table in every cache group, from one pool, and finds cached prefixes.

The cache is sized for one longest sequence by `max_blocks_held`, which must cover all that a sequence holds
here while none of its steps is in flight.
"""

from dataclasses import dataclass, field
from itertools import repeat, takewhile
from operator import attrgetter
from typing import NamedTuple, Protocol

from bulkhead.engine.cache.block_pool import BlockPool, KVCacheBlock, SoftRef
from bulkhead.ipc.cache_groups import CacheGroup
from bulkhead.ipc.cache_spec import CacheSpec
from bulkhead.ipc.messages import NewBlocks

_index, _drafted = attrgetter("index"), attrgetter("drafted")


class Hashed(Protocol):
    def block_hash(self, index: int, block_size: int) -> bytes: ...


@dataclass(slots=True)
class BlockTable:
    first: int
    """The index of `blocks[0]`. Earlier blocks have fallen behind the window."""
    blocks: list[KVCacheBlock]


class PrefixHit(NamedTuple):
    num_tokens: int
    tables: list[BlockTable]
    num_shared_blocks: int
    """How many blocks it has in common with a running sequence. Their window may have been evicted."""


@dataclass(slots=True)
class SequenceBlocks:
    block_size: int = 0
    tables: list[BlockTable] = field(default_factory=list)
    """By group."""
    num_full: int = 0
    """How many blocks the committed tokens fill."""
    allocated_end: int = 0
    """Every group has blocks up to this position."""
    sent_end: int = 0
    """The ranks know the tables up to this position."""
    num_shared_blocks: int = 0
    """How many blocks it had in common with a running sequence when it started, such as a system prompt."""
    fork_at: int = 0
    """How many blocks of its prompt the other samples of its request will look for."""
    kept: list[KVCacheBlock] = field(default_factory=list)
    """The windows before those two points, once its own has moved on. A full cache would soon evict them."""
    behind_window: list[SoftRef] = field(default_factory=list)
    """The other cached blocks that its windows have passed."""
    drafter_position: int = 0
    """A draft model has filled its layers up to here. They lie in groups that free nothing, as the first."""

    def note_drafter(self, position: int) -> None:
        first, end = self.drafter_position // self.block_size, position // self.block_size
        for block in self.tables[0].blocks[first:end]:
            block.drafted = True
        self.drafter_position = position

    def take_unsent(self, row: int, end: int) -> list[NewBlocks]:
        """What the ranks lack for a step that ends at `end`. Sent any earlier, it could overrun a ring."""
        sent, needed = self.sent_end // self.block_size, -(-end // self.block_size)
        self.sent_end = needed * self.block_size
        unsent = []
        for number, table in enumerate(self.tables, row * len(self.tables)):
            first = max(sent, table.first)
            pages: list[int] = []
            for block in table.blocks[first - table.first : needed - table.first]:
                pages += block.pages
            unsent.append((number, first, pages))
        return unsent


class KVCacheManager:
    def __init__(self, groups: list[CacheGroup], num_blocks: int, block_size: int, step_tokens: int) -> None:
        """`num_blocks` counts blocks of all layers, as the settings and the metrics do, without scratch."""
        self.num_blocks = num_blocks
        self._groups, self._block_size, self._step_tokens = groups, block_size, step_tokens
        self._specs = [group.spec for group in groups]
        self._pool = BlockPool(num_blocks, groups)

    @property
    def num_free_blocks(self) -> int:
        return self._pool.num_free

    def find_prefix(self, sequence: Hashed, max_tokens: int) -> PrefixHit:
        """The longest prefix after which every group has all the blocks that the next token reads."""
        count, size = max_tokens // self._block_size, self._block_size
        tables: list[BlockTable] = []
        num_shared_blocks = 0
        while count and (group := len(tables)) < len(self._specs):
            first = self._first_needed(self._specs[group], count)
            found = self._pool.find(group, map(sequence.block_hash, range(first, count), repeat(size)))
            if first + len(found) == count:
                tables.append(BlockTable(first, found))
                if found and (found[-1].ref_count or found[-1].soft_ref_count):
                    num_shared_blocks = max(num_shared_blocks, count)
            else:
                # Every prefix that ends between the missing block and `count` needs that block.
                count, tables = first + len(found), []
        return PrefixHit(count * size, tables or [BlockTable(0, []) for _ in self._specs], num_shared_blocks)

    def admit(self, hit: PrefixHit, num_tokens: int, fork_position: int) -> SequenceBlocks | None:
        """Blocks for all its tokens or, in a window, for the window and one step. None if they do not fit."""
        size, ends, counts = self._block_size, [], []
        for spec, table in zip(self._specs, hit.tables, strict=True):
            end = spec.first_needed(hit.num_tokens) + spec.max_needed(self._step_tokens, num_tokens)
            ends.append(-(-min(end, num_tokens) // size))
            in_use = [block for block in table.blocks if block.ref_count]
            counts.append(ends[-1] - table.first - len(in_use))
        if not self._pool.has_room(counts):
            return None
        # Shared first, or one group's new blocks could evict what another has found.
        for table in hit.tables:
            self._pool.share(table.blocks)
        num_full = hit.num_tokens // size
        drafted = list(takewhile(_drafted, hit.tables[0].blocks if num_full else ()))
        for group, table in enumerate(hit.tables):
            table.blocks += self._pool.allocate(group, range(num_full, ends[group]))
        return SequenceBlocks(
            size,
            hit.tables,
            num_full,
            min(ends) * size if ends else num_tokens,
            num_shared_blocks=hit.num_shared_blocks,
            fork_at=fork_position // size,
            drafter_position=len(drafted) * size,
        )

    def grow(self, blocks: SequenceBlocks, end: int) -> bool:
        """Extend the tables to position `end`. False, with nothing changed, if there is no room."""
        needed = -(-end // self._block_size)
        missing = [range(table.first + len(table.blocks), needed) for table in blocks.tables]
        if not self._pool.has_room(list(map(len, missing))):
            return False
        for group, table in enumerate(blocks.tables):
            table.blocks += self._pool.allocate(group, missing[group])
        blocks.allocated_end = needed * self._block_size
        return True

    def commit(self, blocks: SequenceBlocks, num_computed_tokens: int, sequence: Hashed | None) -> None:
        """Cache the blocks that are now full, if there is a `sequence`, and free those behind a window.

        Only a commit may free them: a lost step is computed again from `num_computed_tokens`.
        """
        num_full = num_computed_tokens // self._block_size
        if sequence and blocks.num_full < blocks.num_shared_blocks:
            # It missed for want of a window. Its copy, which will have one, replaces the cached prefix.
            again = range(blocks.num_full, min(num_full, blocks.num_shared_blocks))
            self._pool.uncache([sequence.block_hash(index, self._block_size) for index in again])
        for group, table in enumerate(blocks.tables):
            if sequence:
                for block in table.blocks[blocks.num_full - table.first : num_full - table.first]:
                    self._pool.cache(block, sequence.block_hash(block.index, self._block_size))
            spec = self._specs[group]
            if behind := self._first_needed(spec, num_full) - table.first:
                points = (blocks.num_shared_blocks, blocks.fork_at)
                windows = [range(self._first_needed(spec, point), point) for point in points]
                for block in table.blocks[:behind]:
                    if any(block.index in window for window in windows):
                        blocks.kept.append(block)
                    else:
                        blocks.behind_window += self._pool.soften([block])
                del table.blocks[:behind]
                table.first += behind
        blocks.num_full = num_full

    def commit_would_free(self, blocks: SequenceBlocks, num_computed_tokens: int) -> bool:
        num_full = num_computed_tokens // self._block_size
        return any(
            self._first_needed(spec, num_full) > table.first
            for spec, table in zip(self._specs, blocks.tables, strict=True)
        )

    def free(self, blocks: SequenceBlocks) -> None:
        held = blocks.kept + self._pool.harden(blocks.behind_window)
        for table in blocks.tables:
            held += table.blocks
        # The tail goes first, as it is of no use without the head.
        self._pool.free(sorted(held, key=_index, reverse=True))

    def uncache(self, block_hashes: list[bytes]) -> None:
        """For contents that have turned out bad. By hash, to reach the blocks that a window has freed."""
        self._pool.uncache(block_hashes)

    def reset(self) -> None:
        """The ranks' memory is new. No sequence may hold a block."""
        self._pool = BlockPool(self.num_blocks, self._groups)

    def _first_needed(self, spec: CacheSpec, num_full: int) -> int:
        """The oldest block that the token after `num_full` blocks reads."""
        return spec.first_needed(num_full * self._block_size) // self._block_size
