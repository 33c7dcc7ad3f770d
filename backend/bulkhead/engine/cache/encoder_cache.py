"""The stub's record of the image tiles that the ranks hold, finished or not.

It follows what has been sent, not what has been answered. That is enough: commands run in order, and a fault
loses every tile anyway.
"""

from collections.abc import Container
from dataclasses import dataclass
from itertools import count

from bulkhead.ipc.vision import MAX_UNFINISHED_TILES


@dataclass(slots=True)
class CachedTile:
    key: int
    num_tokens: int
    blocks_left: int


class EncoderCache:
    def __init__(self, max_tokens: int, num_blocks: int) -> None:
        self._max_tokens, self._num_blocks = max_tokens, num_blocks
        self._tiles: dict[bytes, CachedTile] = {}
        """By digest, the least recently used first."""
        self._keys = count()
        self._freed: list[int] = []
        self._num_tokens = 0

    def find(self, digest: bytes) -> CachedTile | None:
        return self._tiles.get(digest)

    def blocks_left(self, digest: bytes) -> int:
        return tile.blocks_left if (tile := self._tiles.get(digest)) else self._num_blocks

    def use(self, digest: bytes) -> int:
        """The key of a finished tile that a step reads."""
        tile = self._tiles[digest] = self._tiles.pop(digest)
        return tile.key

    def evictions_for(self, num_tokens: int, pinned: Container[bytes]) -> list[bytes] | None:
        """What has to go before a new tile can begin. None if there is no room even then."""
        unfinished = [digest for digest, tile in self._tiles.items() if tile.blocks_left]
        victims = []
        if len(unfinished) >= MAX_UNFINISHED_TILES:
            victims = [digest for digest in unfinished if digest not in pinned][:1]
            if not victims:
                return None
        lacking = self._num_tokens + num_tokens - self._max_tokens
        lacking -= sum(self._tiles[digest].num_tokens for digest in victims)
        for digest, tile in self._tiles.items():
            if lacking <= 0:
                break
            if digest not in pinned and digest not in victims[:1]:
                victims.append(digest)
                lacking -= tile.num_tokens
        return victims if lacking <= 0 else None

    def add(self, digest: bytes, num_tokens: int) -> CachedTile:
        tile = self._tiles[digest] = CachedTile(next(self._keys), num_tokens, self._num_blocks)
        self._num_tokens += num_tokens
        return tile

    def evict(self, digest: bytes) -> None:
        if tile := self._tiles.pop(digest, None):
            self._num_tokens -= tile.num_tokens
            self._freed.append(tile.key)

    def take_freed(self) -> list[int]:
        """The keys that the ranks have yet to be told to forget."""
        freed, self._freed = self._freed, []
        return freed

    def reset(self) -> None:
        """The ranks are new."""
        self._tiles, self._freed, self._num_tokens = {}, [], 0
