"""Logprobs as they are held until somebody reads them: 8 bytes each, where objects take about 200."""

import struct
from array import array
from collections.abc import Callable, Iterator
from itertools import count
from typing import Protocol, TypeVar

_CHOSEN = struct.Struct("<ifi")
Entry = TypeVar("Entry")


class Vocabulary(Protocol):
    def token_text(self, token: int) -> str: ...
    def piece(self, token: int) -> bytes: ...


class FlatLogprobs:
    """Each position is its token, logprob and rank, and then `top` pairs of a token and its logprob."""

    __slots__ = ("_data", "_width", "of_prompt", "top", "vocabulary")

    def __init__(self, top: int, vocabulary: Vocabulary | None, of_prompt: bool = False) -> None:
        """A prompt's are read with None in front, for its first token."""
        self.top, self.vocabulary, self.of_prompt = top, vocabulary, of_prompt
        self._width = _CHOSEN.size + 8 * top
        self._data = bytearray()

    def __len__(self) -> int:
        return len(self._data) // self._width

    def append(self, token: int, logprob: float, rank: int, top: bytes) -> None:
        self._data += _CHOSEN.pack(token, logprob, rank) + top

    def extend(self, later: "FlatLogprobs") -> None:
        self._data += later._data

    def positions(self, entry: Callable[[float, int, str | None], Entry]) -> Iterator[dict[int, Entry]]:
        """By token id: the token that stands there, then the likeliest others."""
        text = self.vocabulary.token_text if self.vocabulary else lambda token: None
        for start in range(0, len(self._data), self._width):
            token, logprob, rank = _CHOSEN.unpack_from(self._data, start)
            pairs = self._data[start + _CHOSEN.size : start + self._width]
            ids, logprobs = array("i", pairs)[::2], array("f", pairs)[1::2]
            others = dict(zip(ids, map(entry, logprobs, count(1), map(text, ids)), strict=True))
            others.pop(token, None)
            yield {token: entry(logprob, rank, text(token))} | others
