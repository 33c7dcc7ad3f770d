"""Readers of the values that only sampling parameters have. The general ones are in `bulkhead.values`."""

import json
import math
from typing import Any

from bulkhead import limits, values
from bulkhead.errors import InvalidArgument
from bulkhead.values import INT32_MAX, INT64_MAX, Reader, boolean, integer, number, several, text

any_number = number(-math.inf, math.inf)
_token_id = integer(0)
_grammar_text = text(limits.MAX_GRAMMAR_BYTES)


def temperature(key: str, value: object) -> float:
    # As in vLLM, a tiny temperature is raised to one that cannot overflow the logits.
    found = number(0, 1e6)(key, value)
    return max(found, 0.01) if found else 0.0


def top_p(key: str, value: object) -> float:
    # Any top_p this small keeps the likeliest token alone, and a smaller one is zero in float32.
    return max(number(0, 1, above=True)(key, value), 1e-9)


def seed(key: str, value: object) -> int | None:
    found = integer(-INT64_MAX - 1, INT64_MAX)(key, value)
    return None if found == -1 else found


def count(low: int) -> Reader:
    """Clients write a huge count to mean "no limit"."""
    read = integer(low, INT64_MAX)
    return lambda key, value: max(0, min(read(key, value), INT32_MAX))


def budget(key: str, value: object) -> int | None:
    """As in vLLM, -1 is no limit."""
    tokens: int = values.integer(-1, values.INT64_MAX)(key, value)
    return None if tokens < 0 else tokens


def logprobs(key: str, value: object) -> int | None:
    if isinstance(value, bool):
        return 1 if value else None
    return integer(0, limits.MAX_LOGPROBS)(key, value)


def truncation(key: str, value: object) -> int:
    if not (found := integer(-1)(key, value)):
        raise values.wrong(key, "at least 1, or -1 for as many as fit", value)
    return found


def logit_bias(key: str, value: object) -> dict[int, float] | None:
    raw = values.mapping(key, value)
    if len(raw) > limits.MAX_LOGIT_BIASES:
        raise InvalidArgument(f"{key} has {len(raw):,} entries and the limit is {limits.MAX_LOGIT_BIASES:,}")
    token, bias = f"each key of {key}", f"each value of {key}"
    return {_token_id(token, k): max(-100.0, min(100.0, any_number(bias, v))) for k, v in raw.items()} or None


def token_ids(max_length: int) -> Reader:
    read_each = several(_token_id, max_length)

    def read(key: str, value: Any) -> tuple[int, ...]:
        # A call for each id would keep Triton's one `execute` thread from other requests.
        plain = (
            isinstance(value, list | tuple)
            and 0 < len(value) <= max_length
            and set(map(type, value)) == {int}
        )
        return tuple(value) if plain and 0 <= min(value) <= max(value) <= INT32_MAX else read_each(key, value)

    return values.or_json_list(read)


def not_empty(read: Reader) -> Reader:
    def checked(key: str, value: object) -> Any:
        if not (found := read(key, value)):
            raise InvalidArgument(f"{key} is empty, which would allow nothing; fill it or leave it out")
        return found

    return checked


def lora_name(key: str, value: object) -> str | None:
    return None if value == "" else text(limits.MAX_NAME_CHARS)(key, value)


def true_or_unset(key: str, value: object) -> bool | None:
    return boolean(key, value) or None


def grammar(key: str, value: object) -> str:
    source = _grammar_text(key, value)
    limits.utf8_size(source, key, limits.MAX_GRAMMAR_BYTES)
    return source


def schema(key: str, value: object) -> str:
    parsed = values.mapping(key, grammar(key, value) if isinstance(value, str) else value)
    limits.check_nesting(parsed, key)
    try:
        return grammar(key, json.dumps(parsed, ensure_ascii=False, allow_nan=False, separators=(",", ":")))
    except InvalidArgument:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{key} is not JSON: {str(error)[:200]}") from None


def choices(key: str, value: object) -> tuple[str, ...]:
    found = not_empty(values.or_json_list(several(_grammar_text, limits.MAX_CHOICES)))(key, value)
    if sum(len(choice.encode()) for choice in found) > limits.MAX_GRAMMAR_BYTES:
        raise InvalidArgument(f"{key} is over the limit of {limits.MAX_GRAMMAR_BYTES:,} bytes; shorten it")
    return tuple(found)
