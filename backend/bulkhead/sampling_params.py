"""How a request wants its tokens chosen. Names and meanings are vLLM's.

Each field declares its type, its reader and its default.
"""

from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, Self, get_args

from msgspec import Struct, structs

from bulkhead import limits, values
from bulkhead import sampling_readers as readers
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.values import INT64_MAX, Reader, boolean, integer, is_null, number, several, text


def _readers_of(cls: type[Struct]) -> dict[str, Reader]:
    return {field.name: get_args(field.type)[1] for field in structs.fields(cls)}


class StructuredOutputs(Struct, frozen=True, kw_only=True):
    """Exactly one field is set. A schema is held as JSON text, which the caller cannot change later."""

    json: Annotated[str | dict[str, Any] | None, readers.schema] = None
    json_object: Annotated[bool | None, readers.true_or_unset] = None
    regex: Annotated[str | None, readers.grammar] = None
    choice: Annotated[tuple[str, ...] | None, readers.choices] = None
    grammar: Annotated[str | None, readers.grammar] = None

    def __post_init__(self) -> None:
        for key, read in _STRUCTURE_READERS.items():
            if (value := getattr(self, key)) is not None:
                structs.force_setattr(self, key, read(f"structured_outputs.{key}", value))
        given = [key for key in _STRUCTURE_READERS if getattr(self, key) is not None]
        if len(given) != 1:
            raise InvalidArgument(
                f"structured_outputs needs exactly one of {', '.join(_STRUCTURE_READERS)}, "
                f"and has {' and '.join(given) or 'none'}"
            )


_STRUCTURE_READERS = _readers_of(StructuredOutputs)
# vLLM's own class serializes these too. The first two choose among libraries, which changes no rule.
_STRUCTURE_HINTS = ("backend", "disable_fallback", "_backend", "_backend_was_auto")
_STRUCTURE_OPTIONS = (
    "disable_any_whitespace",
    "disable_additional_properties",
    "whitespace_pattern",
    "structural_tag",
)


def _read_structure(key: str, value: object) -> StructuredOutputs:
    if isinstance(value, StructuredOutputs):
        return value
    raw = values.mapping(key, value)
    for name, option in raw.items():
        if name in _STRUCTURE_OPTIONS:
            if option is not None and option is not False:
                raise Unsupported(f"{key}.{name} is not supported; remove it")
        elif name not in _STRUCTURE_READERS and name not in _STRUCTURE_HINTS:
            raise values.unknown(f"key of {key}", name, _STRUCTURE_READERS)
    return StructuredOutputs(**{name: raw[name] for name in _STRUCTURE_READERS if name in raw})


class SamplingParams(Struct, frozen=True, kw_only=True):
    """Checked on construction, and safe to hand to a rank. `None` stands for a key's default."""

    n: Annotated[int, integer(1, limits.MAX_N)] = 1
    temperature: Annotated[float, readers.temperature] = 1.0
    top_p: Annotated[float, readers.top_p] = 1.0
    top_k: Annotated[int, readers.count(-1)] = 0
    min_p: Annotated[float, number(0, 1)] = 0.0
    presence_penalty: Annotated[float, number(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, number(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, number(1e-6, 1e6)] = 1.0
    seed: Annotated[int | None, readers.seed] = None
    max_tokens: Annotated[int | None, readers.count(1)] = 16
    """`None` is as many as the model's length leaves."""
    min_tokens: Annotated[int, integer(0)] = 0
    stop: Annotated[tuple[str, ...], several(text(limits.MAX_STOP_CHARS), limits.MAX_STOP_STRINGS)] = ()
    stop_token_ids: Annotated[tuple[int, ...], readers.token_ids(limits.MAX_STOP_TOKEN_IDS)] = ()
    include_stop_str_in_output: Annotated[bool, boolean] = False
    ignore_eos: Annotated[bool, boolean] = False
    bad_words: Annotated[tuple[str, ...], several(text(limits.MAX_BAD_WORD_CHARS), limits.MAX_BAD_WORDS)] = ()
    logit_bias: Annotated[dict[int, float] | None, readers.logit_bias] = None
    allowed_token_ids: Annotated[
        tuple[int, ...] | None, readers.not_empty(readers.token_ids(limits.MAX_ALLOWED_TOKEN_IDS))
    ] = None
    logprobs: Annotated[int | None, readers.logprobs] = None
    prompt_logprobs: Annotated[int | None, readers.logprobs] = None
    detokenize: Annotated[bool, boolean] = True
    skip_special_tokens: Annotated[bool, boolean] = True
    spaces_between_special_tokens: Annotated[bool, boolean] = True
    truncate_prompt_tokens: Annotated[int | None, readers.truncation] = None
    lora_name: Annotated[str | None, readers.lora_name] = None
    structured_outputs: Annotated[StructuredOutputs | None, _read_structure] = None
    structured_outputs_after_reasoning: Annotated[bool | None, boolean] = None
    """`None` is true if the model has a `reasoning_parser`, or the request a budget."""
    thinking_token_budget: Annotated[int | None, readers.budget] = None
    priority: Annotated[int, integer(-INT64_MAX - 1, INT64_MAX)] = 0
    cache_salt: Annotated[str | None, text(limits.MAX_SALT_CHARS)] = None
    timeout_s: Annotated[float | None, number(0, 1e9, above=True)] = None

    def __post_init__(self) -> None:
        for key, default in _DEFAULTS.items():
            value = getattr(self, key)
            if value is default:
                continue
            if value is None or (key not in _TEXT_KEYS and is_null(value)):
                value = None if key in _OPTIONAL_KEYS else default
            else:
                value = _READERS[key](key, value)
            structs.force_setattr(self, key, value)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidArgument(
                f"min_tokens is {self.min_tokens:,} and max_tokens only {self.max_tokens:,}; raise max_tokens"
            )
        if self.stop and not self.detokenize:
            raise InvalidArgument("stop strings need the text; set detokenize to true or use stop_token_ids")

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read the `sampling_parameters` input. Blank or `null` means the defaults."""
        raw = limits.parse_json(text, "sampling_parameters") if text.strip() else None
        return cls.from_mapping({} if raw is None else values.mapping("sampling_parameters", raw))

    @classmethod
    def from_mapping(cls, raw: Mapping[str, Any]) -> Self:
        keys = {key: value for key, value in raw.items() if key in _DEFAULTS}
        if not is_null(older := raw.get("guided_decoding")):
            if not is_null(keys.get("structured_outputs")):
                raise InvalidArgument("guided_decoding is the older name of structured_outputs; give one")
            keys["structured_outputs"] = older
        params = cls(**keys)
        for key, value in raw.items():
            if key not in _DEFAULTS and key != "guided_decoding":
                _check_unsupported(key, value, params.n)
        return params


def _keys_that_hold(kind: type) -> frozenset[str]:
    types = {field.name: get_args(field.type)[0] for field in structs.fields(SamplingParams)}
    return frozenset(key for key, declared in types.items() if kind in get_args(declared))


_DEFAULTS = {field.name: field.default for field in structs.fields(SamplingParams)}
_READERS = _readers_of(SamplingParams)
_OPTIONAL_KEYS = _keys_that_hold(NoneType)
# For these the string "none" means itself.
_TEXT_KEYS = _keys_that_hold(str)


def _check_unsupported(key: str, value: object, n: int) -> None:
    """Other keys of vLLM's pass only with the value that makes them do nothing."""
    neutral: dict[str, object] = {"best_of": n, "length_penalty": 1, "use_beam_search": False}
    neutral |= {"early_stopping": False, "logits_processors": [], "extra_args": {}}
    if key not in neutral:
        raise values.unknown("sampling parameter", key, _DEFAULTS)
    if is_null(value):
        return
    if isinstance(neutral[key], int):
        value = boolean(key, value) if neutral[key] is False else readers.any_number(key, value)
    if value != neutral[key]:
        raise Unsupported(f"the sampling parameter {key} is not supported; remove it")
