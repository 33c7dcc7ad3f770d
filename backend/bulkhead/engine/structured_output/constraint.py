"""One sample's rules, as a mask for each of its tokens. A set of tokens is an int with a bit for each."""

import sys
import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bulkhead.engine.structured_output.reasoning import Phase, ReasoningRules, ReasoningTracker
from bulkhead.errors import InvalidArgument

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from bulkhead.engine.structured_output.grammars import Grammar

_BYTES_PER_BAD_WORD = 500


def token_set(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))


def next_tokens(matcher: "LLMatcher") -> tuple[int, bool]:
    """The tokens that may come next, and whether the text is complete."""
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:200]
        raise InvalidArgument(f"structured_outputs cannot be followed any further: {reason!r}; simplify it")
    return allowed, matcher.is_accepting()


class BadWords:
    """The last token of each word is banned after the tokens before it."""

    def __init__(self, words: Iterable[list[int]]) -> None:
        self._endings: dict[bytes, list[int]] = {}
        self._lengths: dict[int, set[int]] = {}
        """Of the words' starts, by the last token of a start."""
        self.nbytes = 0
        for *start, last in filter(None, words):
            self._endings.setdefault(key := array("i", start).tobytes(), []).append(last)
            self.nbytes += len(key) + _BYTES_PER_BAD_WORD
            if start:
                self._lengths.setdefault(start[-1], set()).add(len(start))
        self._always = token_set(self._endings.pop(b"", ()))
        self.nbytes += sys.getsizeof(self._always)

    def banned_after(self, tokens: "array[int]") -> int:
        lengths = self._lengths.get(tokens[-1], ()) if tokens else ()
        starts = (tokens[-length:].tobytes() for length in lengths if length <= len(tokens))
        return self._always | token_set(token for start in starts for token in self._endings.get(start, ()))


@dataclass(slots=True)
class Rules:
    """What a request's samples share."""

    size: int
    stop_ids: frozenset[int]
    eos_ids: frozenset[int]
    grammar: "Grammar | None"
    bad_words: BadWords | None
    reasoning: ReasoningRules | None = None
    first: tuple[bytes, bool] | None = None
    """The mask that every sample starts with, and whether it is finished by then."""

    @property
    def nbytes(self) -> int:
        return self.size // 8 + sum(part.nbytes for part in (self.grammar, self.bad_words) if part)


class Constraint:
    """Used by one thread at a time, and advanced on committed tokens only."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.finished = False
        """The grammar is complete and nothing can follow."""
        self.cost_s = 0.0
        """The CPU time that the next mask is likely to take."""
        # A matcher can take many megabytes, so a sample has none until it has a token.
        self._matcher: LLMatcher | None = None
        self._tokens = array("i")
        self._tracker: ReasoningTracker | None = None
        self._for_answer: int | None = None
        """What the grammar allows while a marker may come instead. None if it has taken no token."""

    def advance(self, token: int | None) -> bytes:
        """Take the sample's next token (None before the first), and give a bit for each that may follow."""
        rules = self.rules
        if token is None:
            rules.first = rules.first or (self._mask(None), self.finished)
            mask, self.finished = rules.first
            self.cost_s = rules.grammar.start_cost_s if rules.grammar else 0.0
            return mask
        if rules.grammar and not self._matcher:
            self._matcher = rules.grammar.matcher()
        started = time.thread_time()
        mask = self._mask(token)
        self.cost_s = time.thread_time() - started
        return mask

    def _mask(self, token: int | None) -> bytes:
        rules = self.rules
        allowed = (1 << rules.size) - 1
        if rules.reasoning:
            allowed &= self._follow_reasoning(rules.reasoning, token)
        elif rules.grammar:
            allowed &= self._follow(rules.grammar, token)
        if rules.bad_words and not self.finished:
            if token is not None:
                self._tokens.append(token)
            if not self._tracker or self._tracker.forced_token() is None:
                allowed &= ~rules.bad_words.banned_after(self._tokens)
        if not allowed and not self.finished:
            raise InvalidArgument("structured_outputs and bad_words leave no token to choose; loosen them")
        return allowed.to_bytes((rules.size + 7) // 8, "little")

    def _follow_reasoning(self, reasoning: ReasoningRules, token: int | None) -> int:
        grammar, tracker = self.rules.grammar, self._tracker or ReasoningTracker(reasoning)
        self._tracker, phase = tracker, tracker.phase
        if grammar and phase is Phase.ANSWER:
            return self._follow(grammar, token)
        unseen_by_grammar = -1 if tracker.holds_grammar else tracker.blank_tokens()
        if token is not None and phase is not Phase.ANSWER:
            tracker.advance(token)
        if (forced := tracker.forced_token()) is not None:
            return 1 << forced
        if not grammar:
            return -1
        if tracker.phase is Phase.REASONING:
            # An end here would leave the grammar unmet.
            return ~(token_set(self.rules.eos_ids) | tracker.overshooting_tokens())
        if tracker.holds_grammar:
            return tracker.marker_tokens()
        if phase is Phase.REASONING and self._for_answer is not None:
            # It has taken the opener's first tokens, which might have been the answer's.
            self._matcher, self._for_answer = grammar.matcher(), None
        allowed = self._follow(grammar, None) if self._for_answer is None else self._for_answer
        if token is not None and not unseen_by_grammar >> token & 1:
            allowed = self._for_answer = self._follow(grammar, token) if allowed >> token & 1 else 0
        return allowed | tracker.marker_tokens()

    def _follow(self, grammar: "Grammar", token: int | None) -> int:
        rules, matcher = self.rules, self._matcher
        if token is None or matcher is None:
            allowed, complete = grammar.first
        elif self.finished or (token in rules.stop_ids and matcher.is_accepting()):
            allowed, complete = 0, True
        else:
            matcher.consume_token(token)
            allowed, complete = next_tokens(matcher)
        # The matcher's own end token lies past the vocabulary: the request says what ends a sample.
        allowed &= ((1 << rules.size) - 1) & ~token_set(rules.eos_ids)
        if not complete:
            return allowed
        self.finished = not allowed
        return allowed | token_set(rules.stop_ids)
