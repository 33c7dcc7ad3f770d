"""The image tiles of a prompt, and where their tokens lie in it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from bulkhead.ipc.vision import Tile, rope_shift


@dataclass(frozen=True, slots=True)
class PromptTile:
    start: int
    rows: int
    columns: int
    digest: bytes
    """Of its size and its pixels."""
    image: Tile

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.num_tokens


class PromptTiles:
    """In the prompt's order. A request's samples share one, which keeps the pixels for a recovery."""

    def __init__(self, tiles: Iterable[PromptTile]) -> None:
        self._tiles = list(tiles)
        self._starts = [tile.start for tile in self._tiles]
        self._ends = [tile.end for tile in self._tiles]
        self._shifts = [0, *accumulate(rope_shift(tile.rows, tile.columns) for tile in self._tiles)]

    def __iter__(self) -> Iterator[PromptTile]:
        return iter(self._tiles)

    def __len__(self) -> int:
        return len(self._tiles)

    def overlapping(self, start: int, end: int) -> list[PromptTile]:
        return self._tiles[bisect_right(self._ends, start) : bisect_left(self._starts, end)]

    def rope_shift_at(self, position: int) -> int:
        return self._shifts[bisect_right(self._ends, position)]

    def identity(self, start: int, end: int) -> bytes:
        """What tells these positions from the same tokens with other pictures, or with none."""
        return b"".join(tile.digest + tile.start.to_bytes(4) for tile in self.overlapping(start, end))
