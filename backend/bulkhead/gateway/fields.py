"""A request's JSON body. Each key is honoured, known to change no result, or refused."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from bulkhead import limits, values
from bulkhead.client.cards import ModelCard
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.gateway.api_errors import ApiError
from bulkhead.gateway.catalog import ServedModel
from bulkhead.sampling_params import SamplingParams
from bulkhead.tool_calls import SOURCE_KEY

_SET_BY_GATEWAY = {"logprobs", "prompt_logprobs", "lora_name", "detokenize"}
SAMPLING_KEYS = {*SamplingParams.__struct_fields__, "best_of"} - _SET_BY_GATEWAY
GENERATION_KEYS = {*SAMPLING_KEYS, "stream", "stream_options", "response_format", "return_token_ids"}

_IGNORED = {
    "guided_decoding_backend",
    "include_reasoning",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "return_mm_kwargs",
    "return_token_offsets",
    "safety_identifier",
    "service_tier",
    "session_id",
    "stream_interval",
    "user",
}

NoOpValues = Mapping[str, tuple[object, ...]]
"""Keys that are not supported, each with the values that are accepted because they have no effect."""

_OPENAI_NO_OP_VALUES: NoOpValues = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"], []),
    "moderation": (),
    "reasoning_effort": ("none",),
    "store": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_VLLM_NO_OP_VALUES: NoOpValues = {
    "add_generation_prompt": (True,),
    "cache_salt": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "detokenize": (True,),
    "documents": ([],),
    "early_stopping": (False,),
    "echo": (False,),
    "ec_transfer_params": ({},),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": (),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "priority": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "routed_experts_prompt_start": (0,),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}

_NAMES_IN_OTHER_APIS = {
    "input": ("messages", "prompt"),
    "instructions": ("system",),
    "max_completion_tokens": ("max_output_tokens", "max_tokens"),
    "max_output_tokens": ("max_tokens",),
    "max_tokens": ("max_output_tokens",),
    "messages": ("input", "prompt"),
    "prompt": ("messages", "input"),
    "reasoning": ("reasoning_effort", "output_config.effort"),
    "reasoning_effort": ("reasoning.effort", "output_config.effort"),
    "response_format": ("text.format", "output_config.format"),
    "stop": ("stop_sequences",),
    "stop_sequences": ("stop",),
    "system": ("instructions",),
}
"""The nearest spelling would mislead someone who mixes the APIs up: for `max_tokens` it is `min_tokens`."""

Body = dict[str, Any]

read_format_type = values.one_of("text", "json_object", "json_schema")


def read_body(
    data: bytes, known: Collection[str], route_no_ops: NoOpValues, model: str | None = None
) -> Body:
    """The keys that are not null. `model` is always among them. `known` has the route's keys.

    `model` is for a body that names none.
    """
    try:
        limits.check_size_with_images(data, "the body")
    except InvalidArgument as error:
        raise ApiError(413, "too_large", error.reason) from None
    raw = limits.parse_json(data, "the body", images=True)
    if not isinstance(raw, dict):
        raise values.wrong("the body", "a JSON object", raw)
    body = {key: value for key, value in raw.items() if value is not None}
    no_ops = {**_OPENAI_NO_OP_VALUES, **_VLLM_NO_OP_VALUES, **route_no_ops}
    for key, value in body.items():
        if not (key in known or key in _IGNORED or key == "model" or value in no_ops.get(key, ())):
            raise _refusal(key, known, no_ops)
    values.text(2 * limits.MAX_NAME_CHARS)("model", body.setdefault("model", model))
    return body


def _refusal(key: str, known: Collection[str], no_ops: NoOpValues) -> ApiError:
    for name in _NAMES_IN_OTHER_APIS.get(key, ()):
        if name.partition(".")[0] in known:
            reason = f"unknown parameter {key!r}; this route calls it {name!r}"
            return ApiError(400, "unknown_parameter", reason, key)
    if key in no_ops:
        other = f", or set it to {json.dumps(no_ops[key][0])}" if no_ops[key] else ""
        return ApiError(400, "unsupported", f"{key} is not supported; remove it{other}", key)
    if key.startswith("guided_"):
        reason = f"{values.show(key)} is not supported; use structured_outputs"
        return ApiError(400, "unsupported", reason, key[:60])
    return ApiError(
        400, "unknown_parameter", values.unknown("parameter", key, ["model", *known]).reason, key[:60]
    )


def as_object(key: str, value: object) -> Body:
    """Its keys that are not null, whichever they are."""
    if not isinstance(value, dict):
        raise values.wrong(key, "an object", value)
    return {name: item for name, item in value.items() if item is not None}


def read_objects(key: str, value: object, wanted: str = "a list") -> list[tuple[str, Body]]:
    """The objects of a list, each with its name for errors."""
    if not isinstance(value, list):
        raise values.wrong(key, wanted, value)
    return [(name := f"{key}[{at}]", as_object(name, each)) for at, each in enumerate(value)]


def read_text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise values.wrong(key, "a string", value)
    return value


def read_object(key: str, value: object, *known: str) -> Body:
    found = as_object(key, value)
    for name in found.keys() - known:
        raise values.unknown(f"key of {key}", name, known)
    return found


def flag(fields: Mapping[str, Any], key: str, default: bool = False) -> bool:
    return values.boolean(key, fields.get(key, default))


def read_prompts(key: str, value: object, limit: int) -> list[str | list[int]]:
    """A text, a list of token ids, or a list of either."""
    single = not (isinstance(value, list) and value and isinstance(value[0], str | list))
    prompts: Any = [value] if single else value
    if len(prompts) > limit:
        raise InvalidArgument(f"{key} has {len(prompts):,} entries and the limit is {limit:,}; split it")
    forms = (
        "a string, a list of token ids, or a list of those" if single else "a string or a list of token ids"
    )
    for index, prompt in enumerate(prompts):
        name = key if single else f"{key}[{index}]"
        if isinstance(prompt, str):
            limits.utf8_size(prompt, name, limits.MAX_PROMPT_BYTES)
        elif not (isinstance(prompt, list) and set(map(type, prompt)) == {int}):
            raise values.wrong(name, forms, prompt)
    return list(prompts)


def read_sampling(body: Body, target: ServedModel) -> Body:
    """The model checks these values itself, under the same names."""
    sampling = {key: value for key, value in body.items() if key in SAMPLING_KEYS}
    if sampling.get("stop") == "":
        del sampling["stop"]
    # OpenAI accepts both: top_p 0 means only the likeliest token, and best_of 1 is its default.
    if sampling.get("top_p") == 0:
        sampling["top_p"] = 1e-9
    if sampling.get("best_of") == 1:
        del sampling["best_of"]
    if target.adapter is not None:
        sampling["lora_name"] = target.adapter
    return sampling


def with_defaults(sampling: Body, card: ModelCard, max_tokens: int | None) -> Body:
    """`max_tokens` is the route's default, where None is as many as fit."""
    defaults = card.sampling_defaults
    found = defaults.values | {"max_tokens": max_tokens} | sampling
    if limit := defaults.max_tokens_limit:
        asked = limit if found["max_tokens"] is None else found["max_tokens"]
        found["max_tokens"] = min(values.integer(1, values.INT64_MAX)("max_tokens", asked), limit)
    return found


def read_answer_schema(body: Body) -> Body | None:
    """The JSON schema that `response_format` asks for."""
    given = read_object(
        "response_format", body.get("response_format", {"type": "text"}), "type", "json_schema"
    )
    kind = read_format_type("response_format.type", given.get("type"))
    key = "response_format.json_schema"
    if kind == "json_schema":
        given = read_object(key, given.get("json_schema"), "name", "description", "schema", "strict")
    elif "json_schema" in given:
        raise InvalidArgument(f"response_format has a json_schema, so its type cannot be {kind}")
    return schema_for(kind, key, given)


def schema_for(kind: str, key: str, given: Body) -> Body | None:
    """`given` is the object at `key`, with a `json_schema` format's `schema` and `strict`."""
    if kind != "json_schema":
        return None if kind == "text" else label_schema({"type": "object"}, "the answer", strict=True)
    if not isinstance(schema := given.get("schema"), dict):
        raise values.wrong(f"{key}.schema", "an object", schema)
    return label_schema(schema, "the answer", flag(given, "strict"))


def label_schema(schema: Body, source: str, strict: bool) -> Body:
    """Name the schema's source for error messages, and say whether to skip unenforceable keywords."""
    if not isinstance(options := schema.get("x-guidance", {}), dict):
        raise values.wrong(f"x-guidance in the schema of {source}", "an object", options)
    # The model finds a schema in a grammar by its first key.
    label = {SOURCE_KEY: source}
    return label | schema | label | {"x-guidance": {"lenient": not strict} | options}


def constrain(sampling: Body, structure: Body, source: str) -> str:
    """Returns `source`: the key of the body that errors about `structured_outputs` should name."""
    if "structured_outputs" in sampling:
        raise Unsupported(f"structured_outputs cannot be combined with {source}; remove one of them")
    sampling["structured_outputs"] = structure
    return source
