"""A request's JSON body. Each key is honoured, known to change no result, or refused."""

from collections.abc import Collection, Mapping
from typing import Any

from bulkhead import limits, values
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.gateway.catalog import Target
from bulkhead.gateway.refusals import Refusal
from bulkhead.sampling_params import SamplingParams

_SET_HERE = {"logprobs", "prompt_logprobs", "lora_name", "detokenize"}
_SAMPLING = {*SamplingParams.__struct_fields__, "best_of"} - _SET_HERE
GENERATION_KEYS = {*_SAMPLING, "stream", "stream_options", "response_format"}

_WITHOUT_EFFECT = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "reasoning_effort": (),
    "store": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
"""With the values that ask for nothing."""

Body = dict[str, Any]


def read_body(data: bytes, known: Collection[str]) -> Body:
    """The keys that are not null. `model` is always among them."""
    raw = limits.parse_json(data, "the body")
    if not isinstance(raw, dict):
        raise values.wrong("the body", "a JSON object", raw)
    body = {key: value for key, value in raw.items() if value is not None}
    for key, value in body.items():
        if key in _UNSUPPORTED:
            if value not in _UNSUPPORTED[key]:
                raise Refusal(400, "unsupported", f"{key} is not supported; remove it", key)
        elif key.startswith("guided_"):
            raise Refusal(
                400, "unsupported", f"{values.show(key)} is not supported; use structured_outputs", key[:60]
            )
        elif key not in known and key not in _WITHOUT_EFFECT and key != "model":
            reason = values.unknown("parameter", key, ["model", *known]).reason
            raise Refusal(400, "unknown_parameter", reason, key[:60])
    values.text(2 * limits.MAX_NAME_CHARS)("model", body.get("model"))
    return body


def read_object(key: str, value: object, *known: str) -> Body:
    if not isinstance(value, dict):
        raise values.wrong(key, "an object", value)
    found = {name: item for name, item in value.items() if item is not None}
    for name in found.keys() - known:
        raise values.unknown(f"key of {key}", name, known)
    return found


def flag(fields: Mapping[str, Any], key: str, default: bool = False) -> bool:
    return values.boolean(key, fields.get(key, default))


def read_prompts(key: str, value: object, most: int) -> list[str | list[int]]:
    """A text, a list of token ids, or a list of either."""
    alone = not (isinstance(value, list) and value and isinstance(value[0], str | list))
    prompts: Any = [value] if alone else value
    if len(prompts) > most:
        raise InvalidArgument(f"{key} has {len(prompts):,} entries and the limit is {most:,}; split it")
    forms = (
        "a string, a list of token ids, or a list of those" if alone else "a string or a list of token ids"
    )
    for index, prompt in enumerate(prompts):
        name = key if alone else f"{key}[{index}]"
        if isinstance(prompt, str):
            limits.utf8_size(prompt, name, limits.MAX_PROMPT_BYTES)
        elif not (isinstance(prompt, list) and set(map(type, prompt)) == {int}):
            raise values.wrong(name, forms, prompt)
    return list(prompts)


def read_sampling(body: Body, target: Target) -> Body:
    """The model checks these values itself, under the same names."""
    sampling = {key: value for key, value in body.items() if key in _SAMPLING}
    if sampling.get("stop") == "":
        del sampling["stop"]
    # OpenAI takes both: the first means the best token alone, and the second is its default.
    if sampling.get("top_p") == 0:
        sampling["top_p"] = 1e-9
    if sampling.get("best_of") == 1:
        del sampling["best_of"]
    if target.adapter is not None:
        sampling["lora_name"] = target.adapter
    return sampling


def read_answer_schema(body: Body) -> Body | None:
    """The JSON schema that `response_format` asks for."""
    given = read_object(
        "response_format", body.get("response_format", {"type": "text"}), "type", "json_schema"
    )
    kind = values.one_of("text", "json_object", "json_schema")("response_format.type", given.get("type"))
    if kind != "json_schema":
        if "json_schema" in given:
            raise InvalidArgument(f"response_format has a json_schema, so its type cannot be {kind}")
        return None if kind == "text" else {"type": "object"}
    key = "response_format.json_schema"
    schema = read_object(key, given.get("json_schema"), "name", "description", "schema", "strict").get(
        "schema"
    )
    if not isinstance(schema, dict):
        raise values.wrong(f"{key}.schema", "an object", schema)
    return schema


def constrain(sampling: Body, structure: Body, source: str) -> None:
    if "structured_outputs" in sampling:
        raise Unsupported(f"structured_outputs cannot be combined with {source}; remove one of them")
    sampling["structured_outputs"] = structure
