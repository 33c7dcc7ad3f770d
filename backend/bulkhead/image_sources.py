"""The forms in which a caller gives an image: a file's bytes, base64, a data URL, a PIL image or an array.

Nothing here reads a file's contents. That is left to the sandbox.
"""

import re
from collections.abc import Mapping
from typing import Any

from bulkhead import values
from bulkhead.errors import InvalidArgument, Unsupported

IMAGE_PARTS = ("image_url", "image", "image_pil")
"""The types of a message's parts that stand for an image."""

_DATA_URL = re.compile(rb"\s*data:[^,]{0,200}?(;base64)?,", re.IGNORECASE)
# Base64 has no dot, colon, backslash or tilde, and a JPEG's is the only one that begins with a slash.
# A file has control characters early on. A name may have any others before its extension.
_LOCATION = re.compile(rb"\s*(?:/(?!9j)|[\w /+-]*[.:\\~][^\0-\x1f]*$|[^\0-\x1f]*\.\w{3,4}$)")
_LOOKED_AT = 512
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data")


def split_prompt(prompt: Any) -> tuple[Any, list[Any]]:
    """A prompt in vLLM's form of a dict, as a plain prompt and its images. Any other prompt has none."""
    if not isinstance(prompt, Mapping):
        return prompt, []
    for key in prompt.keys() - _PROMPT_KEYS:
        raise values.unknown("key of a prompt", key, _PROMPT_KEYS)
    given = [prompt[key] for key in ("prompt_token_ids", "prompt") if prompt.get(key) is not None]
    if not given or isinstance(given[0], Mapping):
        raise InvalidArgument("a prompt that is a dict needs a prompt or prompt_token_ids")
    data = prompt.get("multi_modal_data") or {}
    if not isinstance(data, Mapping):
        raise values.wrong("multi_modal_data", 'a dict such as {"image": ...}', data)
    for kind in data.keys() - {"image"}:
        raise Unsupported(f"multi_modal_data has {values.show(kind)}; only images are served")
    images = data.get("image")
    return given[0], list(images) if isinstance(images, list | tuple) else [] if images is None else [images]


def source_of(part: Mapping[str, Any]) -> Any:
    """The image of a part in OpenAI's, vLLM's or transformers' form. None if it only marks a place."""
    source = next((part[key] for key in (*IMAGE_PARTS, "url", "path", "base64") if key in part), None)
    return source.get("url", source) if isinstance(source, Mapping) else source


def inline_data(what: str, source: str | bytes) -> bytes:
    """A file, or its base64."""
    data = source.encode(errors="replace") if isinstance(source, str) else source
    if header := _DATA_URL.match(data, 0, _LOOKED_AT):
        if not header[1]:
            raise InvalidArgument(f"{what} is a data URL without base64; write data:image/png;base64,...")
        data = data[header.end() :]
    elif _LOCATION.match(data[:_LOOKED_AT].rstrip()):
        raise not_inline(what)
    if not data:
        raise InvalidArgument(f"{what} is empty")
    return data


def is_text(data: bytes | bytearray | memoryview) -> bool:
    """Base64 or a data URL, and not a file. Each of the formats has a zero or a byte past ASCII early on."""
    start = bytes(data[:64])
    return start.isascii() and b"\0" not in start


def not_inline(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what} is a URL or a path, and the server fetches nothing; "
        "send the file itself, in base64 or as a data URL (data:image/png;base64,...)"
    )


def is_pil_image(source: object) -> bool:
    """Without an import of Pillow."""
    return hasattr(source, "getbands") and hasattr(source, "save")
