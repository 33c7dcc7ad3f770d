"""The tokens of a request's later samples, which share one copy of the prompt."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Self


class ForkedTokens:
    """Reads as the list `prompt + output`, by slices with no step, and grows with `+=`."""

    __slots__ = ("_output", "_prompt")

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt
        self._output: list[int] = []

    def __len__(self) -> int:
        return len(self._prompt) + len(self._output)

    def __iter__(self) -> Iterator[int]:
        return chain(self._prompt, self._output)

    def __getitem__(self, span: slice) -> list[int]:
        start, stop, _ = span.indices(len(self))
        fork = len(self._prompt)
        return self._prompt[start:stop] + self._output[max(start - fork, 0) : max(stop - fork, 0)]

    def __iadd__(self, tokens: Iterable[int]) -> Self:
        self._output += tokens
        return self


Tokens = list[int] | ForkedTokens
