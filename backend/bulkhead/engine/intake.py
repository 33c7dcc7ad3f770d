"""The last check of a request: against this model's vocabulary and length. What passes is trusted."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bulkhead import limits, values
from bulkhead.engine.chat.messages import serialize
from bulkhead.engine.chat.template import ChatTemplate
from bulkhead.engine.constraints.constraint import BadWords, Constraint
from bulkhead.engine.pooling import Pooling
from bulkhead.engine.sandbox import Sandbox
from bulkhead.engine.text import Tokenizer
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.files import path_text, read_object
from bulkhead.prompts import Chat, Prompt
from bulkhead.sampling_params import SamplingParams
from bulkhead.settings import Settings

if TYPE_CHECKING:
    from bulkhead.engine.constraints.grammars import Grammars

# Start and end tokens, and SentencePiece's leading space.
_ADDED_TOKENS = 4
# A text too long for the model still counts for the memory that it takes while it waits.
_BYTES_PER_WAITING_TOKEN = 16


@dataclass(frozen=True, slots=True)
class Prepared:
    prompt_ids: list[int]
    max_tokens: int
    """At least 1, and no more than the model's length leaves."""
    stop_ids: frozenset[int]
    constraints: list[Constraint]
    """None at all, or one for each sample."""


class Intake:
    """Safe to use from several threads."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        max_model_len: int,
    ) -> None:
        self._max_logprobs = settings.max_logprobs
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._sampled_size = min(vocab_size, tokenizer.size) if tokenizer else vocab_size
        self._length = max_model_len
        self._eos_ids = frozenset(token for token in _eos_ids(folder, tokenizer) if 0 <= token < vocab_size)
        self.pooling = Pooling.load(folder)
        # One each, so that a slow grammar delays no chat.
        self._chat_sandbox, self._grammar_sandbox = Sandbox(), Sandbox()
        self._template = ChatTemplate(tokenizer.files, self._chat_sandbox) if tokenizer else None
        self.tool_format = self._template.tool_format if self._template else None

    def measure(self, prompt: Prompt) -> int:
        """Refuse a prompt of the wrong type or size, and estimate its tokens from above. Never blocks."""
        if isinstance(prompt, Chat):
            size = len(serialize(prompt).encode())
        elif isinstance(prompt, str | bytes):
            size = limits.utf8_size(_text(prompt), "the prompt", limits.MAX_PROMPT_BYTES)
        elif isinstance(prompt, Sequence) or getattr(prompt, "ndim", None) == 1:
            if len(prompt) > limits.MAX_PROMPT_TOKEN_IDS:
                raise InvalidArgument(
                    f"the prompt has {len(prompt):,} ids; the limit is {limits.MAX_PROMPT_TOKEN_IDS:,}"
                )
            return len(prompt)
        else:
            raise values.wrong("the prompt", "a string, a list of token ids or a Chat", prompt)
        return max(min(size + _ADDED_TOKENS, self._length), size // _BYTES_PER_WAITING_TOKEN)

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Prepared:
        """Blocks, mostly without the GIL."""
        self._check(params)
        keep = params.truncate_prompt_tokens
        if keep == -1:
            wanted = params.max_tokens or self._length
            keep = self._length - (wanted if wanted < self._length else 1)
        ids = self._token_ids(prompt, keep, self._length - 1, "shorten it or set truncate_prompt_tokens")
        room = self._length - len(ids)
        stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._eos_ids)
        if params.min_tokens and params.allowed_token_ids and stop_ids.issuperset(params.allowed_token_ids):
            raise InvalidArgument("allowed_token_ids holds only stop tokens, which min_tokens forbids")
        return Prepared(
            ids, min(params.max_tokens or room, room), stop_ids, self._constraints(params, stop_ids)
        )

    def prepare_embedding(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str | bytes):
            prompt = _text(prompt).lower() if self.pooling.lowercase else _text(prompt)
            if (most := self.pooling.max_tokens) and most <= self._length:
                prompt = self._text_for("a text prompt").encode_at_most(prompt, most)
        return self._token_ids(prompt, None, self._length, "shorten it")

    def close(self) -> None:
        self._chat_sandbox.close()
        self._grammar_sandbox.close()

    def _check(self, params: SamplingParams) -> None:
        most = min(self._max_logprobs, self._sampled_size)
        for key, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count is not None and count > most:
                raise InvalidArgument(
                    f"{key} is {count:,} and this model allows {most:,} (max_logprobs); ask for fewer"
                )
        _check_ids("stop_token_ids", params.stop_token_ids, self._vocab_size)
        _check_ids("logit_bias", params.logit_bias or (), self._vocab_size)
        _check_ids("allowed_token_ids", params.allowed_token_ids or (), self._sampled_size)
        if params.stop:
            self._text_for("stop")

    def _text_for(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise Unsupported(
                f"{what} needs a tokenizer, and this model has none; set tokenizer in its settings"
            )
        return self._tokenizer

    def _token_ids(self, prompt: Prompt, keep: int | None, most: int, advice: str) -> list[int]:
        """At most `most` ids. With `keep`, the last so many, counting a start token, which stays."""
        start = 0
        if isinstance(prompt, Chat):
            tokenizer = self._text_for("a chat")
            assert self._template
            ids = tokenizer.encode(self._fit(self._template.render(prompt), keep, most, advice), False)
        elif isinstance(prompt, str | bytes):
            tokenizer = self._text_for("a text prompt")
            self.measure(prompt)
            ids = tokenizer.encode(self._fit(_text(prompt), keep, most, advice))
            start = tokenizer.start_tokens
        else:
            self.measure(prompt)
            ids = _integers(prompt)
        if keep is not None and len(ids) > keep:
            start = min(start, keep - 1)
            ids = ids[:start] + ids[start - keep :]
        if not ids:
            raise InvalidArgument("the prompt is empty; send at least one token")
        if len(ids) > most:
            raise self._too_long(f"{len(ids):,}", most, advice)
        _check_ids("the prompt", ids, self._vocab_size)
        return ids

    def _fit(self, text: str, keep: int | None, most: int, advice: str) -> str:
        """Spare the tokenizer what cannot fit even if every token were the longest there is."""
        longest = self._text_for("a text prompt").longest_token
        if len(text) <= (chars := (most + _ADDED_TOKENS) * longest):
            return text
        if keep is None or keep > most:
            raise self._too_long(f"over {len(text) // longest:,}", most, advice)
        return text[-chars:]

    def _too_long(self, count: str, most: int, advice: str) -> InvalidArgument:
        answer = ", the answer included" if most < self._length else ""
        return InvalidArgument(
            f"the prompt has {count} tokens and this model takes {self._length:,}{answer}; {advice}"
        )

    def _constraints(self, params: SamplingParams, stop_ids: frozenset[int]) -> list[Constraint]:
        if not (params.structured_outputs or params.bad_words):
            return []
        bad_words = None
        if params.bad_words:
            forms = [
                space + word.lstrip() for word in params.bad_words if word.strip() for space in ("", " ")
            ]
            forms += [word for word in params.bad_words if not word.strip()]
            bad_words = BadWords(self._text_for("bad_words").encode_each(forms, False))
        structure = params.structured_outputs
        matchers = self._grammars.matchers(structure, params.n) if structure else [None] * params.n
        return [Constraint(self._sampled_size, stop_ids, self._eos_ids, each, bad_words) for each in matchers]

    @cached_property
    def _grammars(self) -> "Grammars":
        from bulkhead.engine.constraints.grammars import Grammars

        return Grammars(self._text_for("structured_outputs"), self._grammar_sandbox)


def _text(prompt: str | bytes) -> str:
    try:
        return prompt if isinstance(prompt, str) else prompt.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"the prompt is not valid UTF-8 at byte {error.start:,}") from None


def _integers(prompt: Any) -> list[int]:
    ids = list(prompt.tolist() if hasattr(prompt, "tolist") else prompt)
    if set(map(type, ids)) <= {int}:
        return ids
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral):
            # The value is not shown, since it may be a prompt's text.
            raise InvalidArgument(f"the prompt's token ids must be whole numbers, not {type(token).__name__}")
    return list(map(int, ids))


def _check_ids(what: str, ids: Collection[int], size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < size:
        token = next(token for token in ids if not 0 <= token < size)
        raise InvalidArgument(
            f"{what} has the token id {values.show(token)}, outside the vocabulary (0 to {size - 1:,})"
        )


def _eos_ids(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    """As in vLLM: the tokenizer's end token, and those of generation_config.json or else config.json."""
    found = {tokenizer.eos_id} if tokenizer and tokenizer.eos_id is not None else set()
    for path in (folder / "generation_config.json", folder / "config.json"):
        config = read_object(path, optional=True)
        if isinstance(text_config := config.get("text_config"), dict):
            config = text_config | config
        if (listed := config.get("eos_token_id")) is not None:
            read = values.several(values.integer(-1), limits.MAX_STOP_TOKEN_IDS)
            return found | set(read(f"eos_token_id in {path_text(path)}", listed))
    return found
