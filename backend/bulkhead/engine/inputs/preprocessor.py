"""Tokenizes a prompt, and checks a request against the model's vocabulary and length.

What passes is trusted from here on. The `prepare_` methods block, mostly without the GIL.
"""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from bulkhead import limits, values
from bulkhead.chat_formats.reasoning import REASONING_FORMATS
from bulkhead.chat_formats.traits import ChatTraits
from bulkhead.engine.core.prompt_tiles import PromptTiles
from bulkhead.engine.executors import LAST_TIER, TIER_BYTES, TIER_CPU_S
from bulkhead.engine.inputs.chat.image_parts import take_images
from bulkhead.engine.inputs.chat.template import ChatTemplate
from bulkhead.engine.inputs.images.loading import TEXT_ONLY
from bulkhead.engine.inputs.images.packed import PackedImage
from bulkhead.engine.inputs.images.preprocessor import DecodedImage, ImagePreprocessor
from bulkhead.engine.inputs.packed_prompts import (
    PackedPair,
    PackedPrompt,
    SerializedChat,
    as_text,
    pack,
    size_of,
)
from bulkhead.engine.inputs.sandbox import NeedsNextTier, Sandbox
from bulkhead.engine.inputs.text_cutter import ADDED_TOKENS, TextCutter, too_long
from bulkhead.engine.inputs.tokenization import Tokenization
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.engine.structured_output.constraint import BadWords, Constraint, Rules
from bulkhead.engine.structured_output.reasoning import Phase, ReasoningRules, ReasoningTokens
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.files import path_text, read_object
from bulkhead.image_sources import split_prompt
from bulkhead.ipc.pooling import PoolingSpec
from bulkhead.outputs import SampleOutput
from bulkhead.prompts import Chat, Prompt, TextPair
from bulkhead.sampling_params import SamplingParams
from bulkhead.settings import Settings

if TYPE_CHECKING:
    from bulkhead.engine.structured_output.grammars import Grammars

# A text too long for the model still counts for the memory that it takes while it waits.
_BYTES_PER_WAITING_TOKEN = 16
# How much longer than its tier's inputs a rendered chat may be, and still be tokenized there.
_RENDERED_GROWTH = 4


@dataclass(frozen=True, slots=True)
class ProcessedInputs:
    prompt_ids: list[int]
    max_tokens: int
    """At least 1, and no more than the model's length leaves."""
    stop_ids: frozenset[int]
    constraints: list[Constraint]
    """None at all, or one for each sample."""
    pooled_positions: range = range(0)
    """For an embedding or a classification, the positions whose final states are pooled."""
    second_text: int = 0
    """As in `Sequence`."""
    tiles: PromptTiles | None = field(default=None, kw_only=True)
    starts_in_reasoning: bool = field(default=False, kw_only=True)

    @property
    def size(self) -> int:
        """The bytes that its constraints hold until it runs."""
        return self.constraints[0].rules.nbytes if self.constraints else 0


class InputPreprocessor:
    """Safe to use from several threads."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        max_model_len: int,
        images: ImagePreprocessor | str = TEXT_ONLY,
    ) -> None:
        """`images` may be the reason that the model takes none."""
        self.images: ImagePreprocessor | None = None if isinstance(images, str) else images
        self._why_no_images = images if isinstance(images, str) else ""
        self._max_logprobs = settings.max_logprobs
        self.tokenizer = tokenizer
        self._vocab_size = vocab_size
        self.sampled_vocab_size = min(vocab_size, tokenizer.size) if tokenizer else vocab_size
        self.max_model_len = max_model_len
        eos_ids = _eos_ids(folder, tokenizer, settings.hf_overrides or {})
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < vocab_size)
        self.pooling = PoolingSpec()
        # Lists of ids point into this one, so that an id takes 8 bytes and not 40.
        self._ids = list(range(vocab_size))
        # One for each kind of work and tier, so that none takes the warm process of another.
        self._chat_sandboxes, self._grammar_sandboxes = (
            [Sandbox(cpu_s, final=tier == LAST_TIER) for tier, cpu_s in enumerate(TIER_CPU_S)]
            for _ in range(2)
        )
        self._template = ChatTemplate(tokenizer, self._chat_sandboxes[-1], settings) if tokenizer else None
        self.chat_templates = self._template.templates if self._template else {}
        self.tool_format = self._template.tool_format if self._template else None
        self.chat_traits = self._template.traits if self._template else ChatTraits(shows_tools=False)
        markers = REASONING_FORMATS.get(self.chat_traits.reasoning_format or "")
        self._reasoning = ReasoningTokens(markers, tokenizer) if markers and tokenizer else None

    def take_images(self, prompt: Prompt | TextPair) -> tuple[Prompt | TextPair, list[PackedImage], int]:
        """The prompt without its images, the images, and an estimate of their tokens from above."""
        prompt, sources = split_prompt(prompt)
        if isinstance(prompt, Chat):
            prompt, sources = take_images(prompt, sources)
        if not sources:
            return prompt, [], 0
        if not self.images:
            raise Unsupported(f"{self._why_no_images}; remove the image")
        return (
            prompt,
            self.images.pack(sources),
            min(len(sources) * self.images.max_tokens, self.max_model_len),
        )

    def pack(self, prompt: Prompt | TextPair) -> tuple[PackedPrompt, int]:
        """Refuse a prompt of the wrong type or size, or give it with an estimate of its tokens from above."""
        packed = pack(prompt)
        size = size_of(packed)
        if isinstance(packed, array):
            return packed, size
        return packed, max(min(size + ADDED_TOKENS, self.max_model_len), size // _BYTES_PER_WAITING_TOKEN)

    def prepare_constraints(self, params: SamplingParams, tier: int = LAST_TIER) -> list[Constraint]:
        if not (params.structured_outputs or params.bad_words):
            return []
        bad_words = None
        if params.bad_words:
            spellings = [
                space + word.lstrip() for word in params.bad_words if word.strip() for space in ("", " ")
            ]
            spellings += [word for word in params.bad_words if not word.strip()]
            bad_words = BadWords(self.tokenizer_for("bad_words").encode_each(spellings, False))
        structure = params.structured_outputs
        grammar = self._grammars.compile(structure, tier) if structure else None
        rules = Rules(self.sampled_vocab_size, self._stop_ids(params), self.eos_ids, grammar, bad_words)
        return [Constraint(rules) for _ in range(params.n)]

    def prepare_prompt(
        self,
        prompt: PackedPrompt,
        params: SamplingParams,
        constraints: list[Constraint],
        tier: int = LAST_TIER,
        images: Sequence[DecodedImage] = (),
    ) -> ProcessedInputs:
        self._check(params)
        keep = self.kept_tokens(params)
        advice = "shorten it or set truncate_prompt_tokens"
        ids, tiles = self.token_ids(prompt, keep, self.max_model_len - 1, advice, tier, images), None
        if self.images and images:
            ids, tiles = self.images.expand(ids, images, truncated=keep is not None)
            if len(ids) >= self.max_model_len:
                raise too_long(
                    f"{len(ids):,}",
                    self.max_model_len - 1,
                    self.max_model_len,
                    "shorten it or send fewer images",
                )
        room, stop_ids = self.max_model_len - len(ids), self._stop_ids(params)
        if params.min_tokens and params.allowed_token_ids and stop_ids.issuperset(params.allowed_token_ids):
            raise InvalidArgument("allowed_token_ids holds only stop tokens, which min_tokens forbids")
        phase = Phase.ANSWER
        if self._reasoning:
            phase = self._reasoning.phase_after(
                ids, prompt.prefill() if isinstance(prompt, SerializedChat) else None
            )
            constraints = self._with_reasoning(self._reasoning, phase, params, constraints)
        return ProcessedInputs(
            ids,
            min(params.max_tokens or room, room),
            stop_ids,
            constraints,
            tiles=tiles,
            starts_in_reasoning=phase is Phase.REASONING,
        )

    def kept_tokens(self, params: SamplingParams) -> int | None:
        """What a prompt is truncated to."""
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        wanted = params.max_tokens or self.max_model_len
        return self.max_model_len - (wanted if wanted < self.max_model_len else 1)

    def prepare_tokenization(
        self, prompt: PackedPrompt, options: Tokenization, tier: int, images: Sequence[DecodedImage] = ()
    ) -> SampleOutput:
        """A prompt may be longer than the model takes, since that is what a client wants to find out."""
        tokenizer = self.tokenizer_for("tokenize")
        if isinstance(prompt, array):
            _check_ids("the prompt", prompt, max(self._vocab_size, tokenizer.size))
            return options.decoded(tokenizer, prompt.tolist())
        text = self._render(prompt, tier) if isinstance(prompt, SerializedChat) else as_text(prompt)
        if len(text) > self.cutter.most_chars:
            raise InvalidArgument(
                f"the prompt is over the limit of {self.cutter.most_chars:,} characters; split it"
            )
        special = options.add_special_tokens
        if special is None:
            special = not isinstance(prompt, SerializedChat)
        ids = tokenizer.encode(self._mark_images(text, images), special)
        if self.images and images:
            ids, _ = self.images.expand(ids, images, truncated=False)
        return options.encoded(tokenizer, ids)

    def compact(self, params: SamplingParams) -> SamplingParams:
        """Checked parameters with the same meaning, in less memory."""
        if not params.allowed_token_ids:
            return params
        allowed = self._shared(sorted(set(params.allowed_token_ids)))
        return structs.replace(params, allowed_token_ids=tuple(allowed))

    def close(self) -> None:
        for sandbox in (*self._chat_sandboxes, *self._grammar_sandboxes):
            sandbox.close()
        if self.images:
            self.images.close()

    def _with_reasoning(
        self, tokens: ReasoningTokens, phase: Phase, params: SamplingParams, constraints: list[Constraint]
    ) -> list[Constraint]:
        """Constraints that also enforce the budget, and whose grammar waits for the answer."""
        budget, waits = params.thinking_token_budget, params.structured_outputs_after_reasoning
        if waits is None:
            waits = self.chat_traits.separates_reasoning or budget is not None
        grammar = constraints[0].rules.grammar if constraints else None
        if phase is Phase.ANSWER or not (waits if grammar else budget is not None):
            return constraints
        plain = Rules(self.sampled_vocab_size, self._stop_ids(params), self.eos_ids, None, None)
        rules = constraints[0].rules if constraints else plain
        # A grammar for calls writes the header of each message itself.
        header = tokens.answer_opener.next_token.get(b"")
        opens_answer = bool(grammar and header is not None and not grammar.first[0] >> header & 1)
        rules.reasoning = ReasoningRules(tokens, phase, budget, opens_answer)
        return constraints or [Constraint(rules) for _ in range(params.n)]

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        _check_ids("stop_token_ids", params.stop_token_ids, self._vocab_size)
        return frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self.eos_ids)

    def _shared(self, ids: Collection[int]) -> list[int]:
        return list(map(self._ids.__getitem__, ids))

    def _check(self, params: SamplingParams) -> None:
        most = min(self._max_logprobs, self.sampled_vocab_size)
        for key, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count is not None and count > most:
                raise InvalidArgument(
                    f"{key} is {count:,} and this model allows {most:,} (max_logprobs); ask for fewer"
                )
        _check_ids("logit_bias", params.logit_bias or (), self._vocab_size)
        _check_ids("allowed_token_ids", params.allowed_token_ids or (), self.sampled_vocab_size)
        if params.stop:
            self.tokenizer_for("stop")

    def tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise Unsupported(
                f"{what} needs a tokenizer, and this model has none; set tokenizer in its settings"
            )
        return self.tokenizer

    def token_ids(
        self,
        prompt: PackedPrompt,
        keep: int | None,
        most: int,
        advice: str,
        tier: int,
        images: Sequence[DecodedImage] = (),
    ) -> list[int]:
        """At most `most` ids. With `keep`, the last so many, counting a start token, which stays.

        Each tile of an image has one id here, and counts toward `keep` with all that it will have.
        """
        start = 0
        if keep is not None:
            keep = max(keep - sum(image.num_tokens - len(image.tiles) for image in images), 1)
        if isinstance(prompt, SerializedChat):
            tokenizer = self.tokenizer_for("a chat")
            text = self._mark_images(self._render(prompt, tier), images)
            ids = array("i", tokenizer.encode(self.cutter.fit(text, keep, most, advice), False))
        elif isinstance(prompt, str | bytes | PackedPair):
            tokenizer = self.tokenizer_for("a text prompt")
            text = self._mark_images(as_text(prompt), images)
            ids = array("i", tokenizer.encode(self.cutter.fit(text, keep, most, advice)))
            start = tokenizer.start_tokens
        else:
            ids = self.images.mark_ids(prompt, images) if self.images and images else prompt
        if keep is not None and len(ids) > keep:
            start = min(start, keep - 1)
            ids = ids[:start] + ids[start - keep :]
        if not ids:
            raise InvalidArgument("the prompt is empty; send at least one token")
        if len(ids) > most:
            raise too_long(f"{len(ids):,}", most, self.max_model_len, advice)
        _check_ids("the prompt", ids, self._vocab_size)
        return self._shared(ids)

    def _mark_images(self, text: str, images: Sequence[DecodedImage]) -> str:
        return self.images.mark_text(text, images) if self.images and images else text

    def _render(self, chat: SerializedChat, tier: int) -> str:
        assert self._template
        text = self._template.render_serialized(
            chat.json.decode(), chat.has_tools, self._chat_sandboxes[tier], chat.local_time
        )
        if tier < LAST_TIER and len(text) > _RENDERED_GROWTH * TIER_BYTES[tier]:
            raise NeedsNextTier
        return text

    @cached_property
    def cutter(self) -> TextCutter:
        return TextCutter(self.tokenizer_for("a text prompt"), self.max_model_len)

    @cached_property
    def _grammars(self) -> "Grammars":
        from bulkhead.engine.structured_output.grammars import Grammars

        return Grammars(self.tokenizer_for("structured_outputs"), self._grammar_sandboxes)


def _check_ids(what: str, ids: Collection[int], size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < size:
        token = next(token for token in ids if not 0 <= token < size)
        raise InvalidArgument(
            f"{what} has the token id {values.show(token)}, outside the vocabulary (0 to {size - 1:,})"
        )


def _eos_ids(folder: Path, tokenizer: Tokenizer | None, overrides: dict[str, Any]) -> set[int]:
    """The tokenizer's end token, and those of the first of three sources that lists any."""
    found = {tokenizer.eos_id} if tokenizer and tokenizer.eos_id is not None else set()
    for path in (None, folder / "generation_config.json", folder / "config.json"):
        config = read_object(path, optional=True) if path else overrides
        if isinstance(text_config := config.get("text_config"), dict):
            config = text_config | config
        if (listed := config.get("eos_token_id")) is not None:
            read = values.several(values.integer(-1), limits.MAX_STOP_TOKEN_IDS)
            return found | set(read(f"eos_token_id in {path_text(path or 'hf_overrides')}", listed))
    return found
