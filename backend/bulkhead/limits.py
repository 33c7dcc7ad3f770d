"""The stated limits on what a client may send, and a JSON parser that keeps to them."""

import json
import re
from itertools import compress
from typing import Any

from bulkhead.errors import InvalidArgument

MAX_PROMPT_BYTES = 8 << 20
MAX_PROMPT_TOKEN_IDS = 2 << 20
TEXT_CHARS_PER_TOKEN = 16
TEXT_CHARS_ANY_MODEL = 1 << 20
"""A text that is tokenized in one piece may have the greater of these."""
MAX_JSON_BYTES = 8 << 20
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 100_000
MAX_JSON_KEYS = 200_000
MAX_JSON_VALUES = 250_000
"""In a chat, which is written out again. Other JSON may hold long lists of token ids."""
MAX_MESSAGES = 10_000
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 1 << 26
DEFAULT_MAX_IMAGES = 32
MAX_IMAGES = 1024
"""The highest that `limit_mm_per_prompt` may set."""
MAX_REQUEST_IMAGE_BYTES = 40 << 20
MAX_REQUEST_TILE_BYTES = 256 << 20
"""Of a request's files, and of its pixels once they are resized for the model."""
MAX_JSON_WITH_IMAGES_BYTES = 64 << 20
MAX_REPEATED_QUERY_CHARS = 16 << 20
MAX_RESUME_BYTES = 16 << 20
MAX_RESUME_TOKENS = 2 << 20
MAX_N = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 256
MAX_LOGIT_BIASES = 16_384
MAX_ALLOWED_TOKEN_IDS = 1 << 18
MAX_LOGPROBS = 1024
MAX_NAME_CHARS = 256
MAX_SALT_CHARS = 1024
MAX_CHOICES = 10_000
MAX_GRAMMAR_BYTES = 256 << 10
MAX_GRAMMAR_STATES = 250_000
MAX_GRAMMAR_MEMORY_BYTES = 256 << 20
"""Of the automaton that each sample builds as it goes, and of those of a request's samples together."""
MAX_ANSWER_BYTES = 64 << 20
MAX_HELD_ANSWER_BYTES = 128 << 20
SANDBOX_CPU_S = 2
SANDBOX_BYTES = 1 << 30
IMAGE_CPU_S = 15
IMAGE_SANDBOX_BYTES = 2 << 30

_STRETCH = 4096
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def utf8_size(text: str, what: str, limit: int) -> int:
    """The size of `text` in bytes. Refuses more than `limit`, and text that UTF-8 cannot hold."""
    size = len(text)
    if size <= limit and not text.isascii():
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise InvalidArgument(
                f"{what} is not valid Unicode: character {error.start:,} is half of a surrogate pair"
            ) from None
    if size > limit:
        raise InvalidArgument(f"{what} is over the limit of {limit:,} bytes; shorten it")
    return size


def parse_json(text: str | bytes, what: str, *, images: bool = False) -> object:
    """Parse a client's JSON. `what` names it in errors. With `images`, base64 in bytes may make it longer."""
    if isinstance(text, bytes):
        if images:
            check_size_with_images(text, what)
        elif len(text) > MAX_JSON_BYTES:
            raise InvalidArgument(f"{what} is over the limit of {MAX_JSON_BYTES:,} bytes; shorten it")
        try:
            text = text.decode()
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"{what} is not valid UTF-8 at byte {error.start:,}") from None
    else:
        utf8_size(text, what, MAX_JSON_BYTES)
    containers = _count_containers(text)
    # The parser holds the GIL throughout, and lists, objects and keys are what makes it slow.
    if containers > MAX_JSON_CONTAINERS or text.count(":") > MAX_JSON_KEYS:
        bare = _STRING.sub("", text)
        if _count_containers(bare) > MAX_JSON_CONTAINERS:
            raise _too_many(what)
        if bare.count(":") > MAX_JSON_KEYS:
            raise InvalidArgument(f"{what} has more than {MAX_JSON_KEYS:,} keys; shorten it")
    try:
        value = json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"{what} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})"
        ) from None
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError:
        raise InvalidArgument(f"{what} holds a number with too many digits") from None
    if containers > MAX_JSON_DEPTH:
        check_nesting(value, what, MAX_JSON_BYTES)
    return value


def check_size_with_images(data: bytes, what: str) -> None:
    """A stretch with no quote, comma or blank is base64, or else is just as quick to parse or to refuse."""
    if len(data) <= MAX_JSON_BYTES:
        return
    if len(data) > MAX_JSON_WITH_IMAGES_BYTES:
        raise InvalidArgument(f"{what} is over the limit of {MAX_JSON_WITH_IMAGES_BYTES:,} bytes; shorten it")
    stretches = (data[at : at + _STRETCH] for at in range(0, len(data), _STRETCH))
    if sum(len(part) for part in stretches if b'"' in part or b"," in part or b" " in part) > MAX_JSON_BYTES:
        raise InvalidArgument(
            f"{what} is over the limit of {MAX_JSON_BYTES:,} bytes, apart from its images; shorten it"
        )


def check_nesting(value: object, what: str, max_values: int = MAX_JSON_VALUES) -> None:
    """Refuse lists and dicts that nest too deeply, are too many, hold too much, or contain themselves."""
    level: list[Any] = [value]
    containers = values = 0
    for _ in range(MAX_JSON_DEPTH + 1):
        # There may be millions, so no Python runs for each.
        kinds = {kind for kind in set(map(type, level)) if issubclass(kind, dict | list | tuple)}
        if not kinds:
            return
        parents = list(compress(level, map(kinds.__contains__, map(type, level))))
        containers += len(parents)
        values += sum(map(len, parents))
        if containers > MAX_JSON_CONTAINERS:
            raise _too_many(what)
        if values > max_values:
            raise InvalidArgument(f"{what} has more than {max_values:,} values; shorten it")
        level = []
        for parent in parents:
            level += parent.values() if isinstance(parent, dict) else parent
    raise _too_deep(what)


def _count_containers(text: str) -> int:
    return text.count("[") + text.count("{")


def _too_deep(what: str) -> InvalidArgument:
    return InvalidArgument(f"{what} is nested more than {MAX_JSON_DEPTH} levels deep; flatten it")


def _too_many(what: str) -> InvalidArgument:
    return InvalidArgument(f"{what} has more than {MAX_JSON_CONTAINERS:,} lists and objects; shorten it")
