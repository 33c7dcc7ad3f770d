"""Compiled grammars. Each is tried in the sandbox first, so compiling it here is known to be bounded."""

import threading
from functools import lru_cache

import msgspec
from llguidance import LLMatcher, LLTokenizer
from msgspec import structs

from bulkhead.engine.constraints.translation import LIMITS, translate
from bulkhead.engine.sandbox import Sandbox
from bulkhead.engine.text import Tokenizer
from bulkhead.errors import InvalidArgument, Unsupported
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
                self._vocabulary = _index(self._tokenizer)
            return self._vocabulary


def _index(tokenizer: Tokenizer) -> LLTokenizer:
    """The matcher gets an end token of its own, past the vocabulary: a model may have several, or none."""
    parts = msgspec.json.decode(tokenizer.files.backend.to_str(), type=dict[str, msgspec.Raw])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    end = {"id": tokenizer.size, "content": "<|end of the grammar|>", "special": True, **flags}
    added = [*msgspec.json.decode(parts["added_tokens"]), end]
    try:
        description = msgspec.json.encode({**parts, "added_tokens": added}).decode()
        return LLTokenizer(description, eos_token=tokenizer.size)
    except ValueError as error:
        raise Unsupported(
            f"structured_outputs needs a byte-level or byte-fallback tokenizer: {str(error)[:200]}"
        ) from None
