"""Follows a sample through its reasoning, so that a budget can end it and a grammar can wait for it.

The markers are found in the tokens' bytes, as the gateway finds them in the text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from bulkhead.chat_formats.reasoning import ReasoningFormat
from bulkhead.engine.inputs.tokenizer import Tokenizer

_PROMPT_TAIL_TOKENS = 64
_MAX_BLANK_TOKENS = 3


class Phase(Enum):
    START = auto()
    """The model may yet open its reasoning."""
    REASONING = auto()
    CLOSED = auto()
    """The reasoning is over, and the answer has not begun."""
    ANSWER = auto()


class _Marker:
    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.bytes = text.encode()
        self.next_token: dict[bytes, int] = {}
        """For each start of the marker at which one of its tokens ends."""
        written = b""
        for token in tokenizer.encode(text, add_special_tokens=False) if text else ():
            # SentencePiece puts a space first, which may be a token of its own.
            self.next_token[written] = token
            written = (written + tokenizer.piece(token)).lstrip()


class ReasoningTokens:
    """A model's markers in its vocabulary."""

    def __init__(self, markers: ReasoningFormat, tokenizer: Tokenizer) -> None:
        self.format, self.tokenizer = markers, tokenizer
        self.opener, self.closer, self.answer_opener = (
            _Marker(text, tokenizer) for text in (markers.opener, markers.closer, markers.answer_opener)
        )
        newlines = {token for text in ("\n", "\n\n", "\n\n\n") for token in tokenizer.encode(text, False)}
        self.newlines = sum(1 << token for token in newlines if set(tokenizer.piece(token)) == {10})

    def phase_after(self, prompt_ids: Sequence[int], prefill: str | None = None) -> Phase:
        """`prefill` is the start of the answer, if the prompt ends with one."""
        markers = self.format
        tail = self.tokenizer.decode(prompt_ids[-_PROMPT_TAIL_TOKENS:], skip_special_tokens=False).rstrip()
        if tail.endswith(markers.opener):
            return Phase.REASONING
        if prefill is not None:
            is_open = prefill.lstrip().startswith(markers.opener) and markers.closer not in prefill
            return Phase.REASONING if is_open else Phase.ANSWER
        # Harmony's closer is also how each turn begins.
        return Phase.ANSWER if tail.endswith(markers.closer) and not markers.answer_opener else Phase.START

    @cached_property
    def overshooting(self) -> dict[bytes, int]:
        """For a start of the closer, the tokens that would end it and go on into the answer."""
        closer, tokenizer = self.closer.bytes, self.tokenizer
        found: dict[bytes, int] = {}
        if self.format.closer not in tokenizer.added.values():
            for token in range(tokenizer.size):
                piece = tokenizer.piece(token).rstrip()
                for at in range(len(closer)) if closer[-1] in piece[:-1] else ():
                    if piece.startswith(closer[at:]) and piece != closer[at:]:
                        found[closer[:at]] = found.get(closer[:at], 0) | 1 << token
        return found


@dataclass(frozen=True, slots=True)
class ReasoningRules:
    tokens: ReasoningTokens
    phase: Phase
    """The one that the prompt ends in."""
    budget: int | None
    opens_answer: bool
    """The format's opener of an answer must be written before the grammar starts."""


class ReasoningTracker:
    def __init__(self, rules: ReasoningRules) -> None:
        self._rules, self._tokens = rules, rules.tokens
        self.phase = rules.phase
        self._seen = b""
        """All of this phase but its first blanks. Of reasoning, only the end."""
        self._count = 0

    @property
    def holds_grammar(self) -> bool:
        return self.phase is Phase.REASONING or (self._rules.opens_answer and self.phase is not Phase.ANSWER)

    def advance(self, token: int) -> None:
        tokens = self._tokens
        self._count += 1
        seen = self._seen + tokens.tokenizer.piece(token)
        if self.phase is Phase.REASONING:
            self._seen = seen[-len(tokens.closer.bytes) :]
            if tokens.closer.bytes in seen:
                self._enter(Phase.CLOSED)
            return
        self._seen = seen = seen.lstrip()
        if self.phase is Phase.START and seen.startswith(tokens.opener.bytes):
            self._enter(Phase.REASONING)
        elif seen and not any(each.bytes.startswith(seen) and each.bytes != seen for each in self._awaited()):
            self._enter(Phase.ANSWER)

    def marker_tokens(self) -> int:
        """Outside the reasoning: the tokens that may come next, whatever the grammar says."""
        following = {each.next_token[self._seen] for each in self._awaited() if self._seen in each.next_token}
        return sum(1 << token for token in following) | self.blank_tokens()

    def blank_tokens(self) -> int:
        """The line breaks that may stand around the reasoning, and are no part of the answer."""
        is_due = self.phase in (Phase.START, Phase.CLOSED) and not self._seen and not self._rules.opens_answer
        return self._tokens.newlines if is_due and self._count < _MAX_BLANK_TOKENS else 0

    def forced_token(self) -> int | None:
        """The closer's next token, once the budget is spent."""
        budget, following = self._rules.budget, self._tokens.closer.next_token
        if self.phase is not Phase.REASONING or budget is None or self._count < budget:
            return None
        return following[max(filter(self._seen.endswith, following), key=len)]

    def overshooting_tokens(self) -> int:
        banned = 0
        for start, tokens in self._tokens.overshooting.items():
            banned |= tokens if self._seen.endswith(start) else 0
        return banned

    def _awaited(self) -> list[_Marker]:
        awaited = [self._tokens.opener] if self.phase is Phase.START else []
        if self._rules.opens_answer and self.phase is not Phase.ANSWER:
            awaited.append(self._tokens.answer_opener)
        return awaited

    def _enter(self, phase: Phase) -> None:
        self.phase, self._seen, self._count = phase, b"", 0
