"""One sample's rules, as a mask for each of its tokens. A set of tokens is an int with a bit for each."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from bulkhead.errors import InvalidArgument

if TYPE_CHECKING:
    from llguidance import LLMatcher


def token_set(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))


class BadWords:
    """The last token of each word is banned after the tokens before it. A request's samples share this."""

    def __init__(self, words: Iterable[list[int]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in filter(None, words):
            self._endings.setdefault(tuple(word[:-1]), []).append(word[-1])
        self._always = token_set(self._endings.pop((), ()))
        self._lengths = set(map(len, self._endings))

    def banned_after(self, tokens: list[int]) -> int:
        starts = (tuple(tokens[-length:]) for length in self._lengths)
        return self._always | token_set(token for start in starts for token in self._endings.get(start, ()))


class Constraint:
    """Used by one thread at a time, and advanced on committed tokens only."""

    def __init__(
        self,
        size: int,
        stop_ids: frozenset[int],
        eos_ids: frozenset[int],
        matcher: "LLMatcher | None",
        bad_words: BadWords | None,
    ) -> None:
        self.finished = False
        """The grammar is complete and nothing can follow."""
        self._size = size
        self._stop_ids = stop_ids
        self._eos_ids = eos_ids
        self._matcher = matcher
        self._bad_words = bad_words
        self._tokens: list[int] = []

    def advance(self, token: int | None) -> bytes:
        """Take the sample's next token (None before the first), and give a bit for each that may follow."""
        allowed = (1 << self._size) - 1
        if self._matcher:
            allowed &= self._follow(self._matcher, token)
        if self._bad_words and not self.finished:
            if token is not None:
                self._tokens.append(token)
            allowed &= ~self._bad_words.banned_after(self._tokens)
        if not allowed and not self.finished:
            raise InvalidArgument("structured_outputs and bad_words leave no token to choose; loosen them")
        return allowed.to_bytes((self._size + 7) // 8, "little")

    def _follow(self, matcher: "LLMatcher", token: int | None) -> int:
        stops = token_set(self._stop_ids)
        if self.finished or (token in self._stop_ids and matcher.is_accepting()):
            self.finished = True
            return stops
        if token is not None:
            matcher.consume_token(token)
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0][:200]
            raise InvalidArgument(
                f"structured_outputs cannot be followed any further: {reason!r}; simplify it"
            )
        # The matcher's own end token lies past the vocabulary: the request says what ends a sample.
        allowed &= ((1 << self._size) - 1) & ~token_set(self._eos_ids)
        if not matcher.is_accepting():
            return allowed
        self.finished = not allowed
        return allowed | stops
