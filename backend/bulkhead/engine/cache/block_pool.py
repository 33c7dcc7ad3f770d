"""The KV cache's blocks: who uses each, and which hold a prefix that another sequence could reuse.

Page 0 of each pool is scratch and is never handed out. Only full blocks of committed tokens are cached,
and a block leaves the prefix cache when its pages are reassigned, so nothing ever writes to a cached block.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from operator import mul
from typing import NamedTuple

from bulkhead.ipc.cache_groups import CacheGroup


@dataclass(slots=True, eq=False)
class KVCacheBlock:
    group: int
    pages: tuple[int, ...]
    """Those of the first pool, then those of the next."""
    index: int = 0
    """Its place in a block table."""
    ref_count: int = 0
    hash: bytes | None = None
    soft_ref_count: int = 0
    version: int = 0
    """Grows whenever it leaves the prefix cache, which ends its soft references."""
    drafted: bool = False
    """A draft model has filled its layers of the block. It does so late, or never."""


class SoftRef(NamedTuple):
    """A running sequence's reference to a cached block behind its window.

    The block counts as free, but is evicted only when no other is left. So a prefix stays cached for at
    least as long as it would without a window.
    """

    block: KVCacheBlock
    version: int


class BlockPool:
    def __init__(self, num_blocks: int, groups: list[CacheGroup]) -> None:
        """There is memory for `num_blocks` blocks of every group, which they may divide in any way."""
        self._pages_by_pool: list[tuple[int, ...]] = list(zip(*(g.pages for g in groups), strict=True))
        loose = [array("i", range(num_blocks * sum(pages), 0, -1)) for pages in self._pages_by_pool]
        self._sources = [list(zip(loose, group.pages, strict=True)) for group in groups]
        """By group: each pool's pages that are in no block, and how many of them a block takes."""
        self._blank: list[list[KVCacheBlock]] = [[] for _ in groups]
        """By group. Reused newest first, so that a lightly loaded cache touches little memory."""
        self._num_unused = [num_blocks] * len(groups)
        """`num_blocks` less those in use, by group. One group may go below zero at the others' expense."""
        self._evictable: OrderedDict[KVCacheBlock, None] = OrderedDict()
        """Cached but unused, the next to be evicted first."""
        self._softly_held: OrderedDict[KVCacheBlock, None] = OrderedDict()
        """The same for blocks with only soft references."""
        self._cached: list[dict[bytes, KVCacheBlock]] = [{} for _ in groups]

    @property
    def num_free(self) -> int:
        """How many more blocks of every group there is room for."""
        return min(
            sum(map(mul, self._num_unused, pages)) // sum(pages) for pages in self._pages_by_pool or [(1,)]
        )

    def has_room(self, counts: list[int]) -> bool:
        """Whether each group can put so many more blocks to use."""
        for pages in self._pages_by_pool:
            if sum(map(mul, counts, pages)) > sum(map(mul, self._num_unused, pages)):
                return False
        return True

    def allocate(self, group: int, indices: range) -> list[KVCacheBlock]:
        """There must be room."""
        blocks, blank = [], self._blank[group]
        for index in indices:
            block = blank.pop() if blank else self._make_block(group)
            block.index, block.ref_count, block.drafted = index, 1, False
            blocks.append(block)
        self._num_unused[group] -= len(blocks)
        return blocks

    def find(self, group: int, hashes: Iterable[bytes]) -> list[KVCacheBlock]:
        """The cached blocks, up to the first that is missing."""
        found, cached = [], self._cached[group]
        for block_hash in hashes:
            if (block := cached.get(block_hash)) is None:
                break
            found.append(block)
        return found

    def share(self, blocks: list[KVCacheBlock]) -> None:
        for block in blocks:
            if not block.ref_count:
                del self._eviction_queue(block)[block]
                self._num_unused[block.group] -= 1
            block.ref_count += 1

    def free(self, blocks: Iterable[KVCacheBlock]) -> None:
        """Those that are cached will be evicted in this order."""
        for block in blocks:
            block.ref_count -= 1
            if block.ref_count:
                continue
            self._num_unused[block.group] += 1
            if block.hash is None:
                self._blank[block.group].append(block)
            else:
                self._eviction_queue(block)[block] = None

    def soften(self, blocks: list[KVCacheBlock]) -> list[SoftRef]:
        """Free the blocks, but keep soft references to those that are cached."""
        refs = [SoftRef(block, block.version) for block in blocks if block.hash is not None]
        for ref in refs:
            ref.block.soft_ref_count += 1
        self.free(blocks)
        return refs

    def harden(self, refs: list[SoftRef]) -> list[KVCacheBlock]:
        """Turn back into full references those whose blocks have not been evicted."""
        blocks = [block for block, version in refs if block.version == version]
        self.share(blocks)
        for block in blocks:
            block.soft_ref_count -= 1
        return blocks

    def cache(self, block: KVCacheBlock, block_hash: bytes) -> None:
        if self._cached[block.group].setdefault(block_hash, block) is block:
            block.hash = block_hash

    def uncache(self, hashes: list[bytes]) -> None:
        for cached in self._cached:
            for block in filter(None, map(cached.get, hashes)):
                if not block.ref_count:
                    del self._eviction_queue(block)[block]
                    self._blank[block.group].append(block)
                self._forget(block)

    def _eviction_queue(self, block: KVCacheBlock) -> OrderedDict[KVCacheBlock, None]:
        return self._softly_held if block.soft_ref_count else self._evictable

    def _make_block(self, group: int) -> KVCacheBlock:
        """From loose pages, then from other groups' blank blocks, and only then by eviction."""
        for loose, count in self._sources[group]:
            while len(loose) < count:
                if blank := next(filter(None, self._blank), None):
                    block = blank.pop()
                else:
                    block, _ = (self._evictable or self._softly_held).popitem(last=False)
                    self._forget(block)
                if block.group == group:
                    return block
                self._break_up(block)
        return KVCacheBlock(
            group, tuple([loose.pop() for loose, count in self._sources[group] for _ in range(count)])
        )

    def _break_up(self, block: KVCacheBlock) -> None:
        pages = iter(block.pages)
        for loose, count in self._sources[block.group]:
            loose.extend(islice(pages, count))

    def _forget(self, block: KVCacheBlock) -> None:
        assert block.hash is not None
        del self._cached[block.group][block.hash]
        block.hash, block.soft_ref_count = None, 0
        block.version += 1
