"""Compiled grammars. Each is tried in the sandbox first, so compiling it here is known to be bounded."""

import threading
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from msgspec import structs

from bulkhead.engine.constraints.translation import LIMITS, translate
from bulkhead.engine.sandbox import Sandbox
from bulkhead.engine.text import Tokenizer
from bulkhead.errors import InvalidArgument
from bulkhead.sampling_params import StructuredOutputs

_REMEMBERED = 64


class Grammars:
    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox) -> None:
        self._tokenizer = tokenizer
        self._sandbox = sandbox
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._verdict = lru_cache(_REMEMBERED)(self._try)

    def matchers(self, structure: StructuredOutputs, count: int) -> list[LLMatcher]:
        kind, source = next(item for item in structs.asdict(structure).items() if item[1] is not None)
        grammar, refusal = self._verdict(kind, source)
        if refusal:
            raise InvalidArgument(refusal)
        matcher = LLMatcher(self._indexed(), grammar, log_level=0, limits=LIMITS)
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0][:200]
            raise InvalidArgument(f"structured_outputs.{kind} cannot be used: {reason!r}")
        return [matcher, *(matcher.deep_copy() for _ in range(count - 1))]

    def _try(self, kind: str, source: object) -> tuple[str, str]:
        """A refusal is remembered too: a client that repeats a costly grammar pays for it once."""
        try:
            return self._sandbox.call(f"structured_outputs.{kind}", translate, kind, source), ""
        except InvalidArgument as error:
            return "", error.reason

    def _indexed(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                # Two calls, since each holds the GIL.
                plain = LLTokenizer(TokenizerWrapper(_Pieces(self._tokenizer)), slices=[])
                self._vocabulary = plain.with_slices(LLTokenizer.general_slices())
            return self._vocabulary


class _Pieces:
    """The vocabulary as llguidance takes it, with the very bytes that a stream sends for each token.

    The matcher gets an end token of its own, past the vocabulary: a model may have several, or none.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id = None
        self.eos_token_id = tokenizer.size
        self.special_token_ids = [*tokenizer.special_ids, tokenizer.size]
        self.tokens = [*map(tokenizer.piece, range(tokenizer.size)), b"<|end of the grammar|>"]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
