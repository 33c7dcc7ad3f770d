"""Readers of the settings for images. Stored settings may hold any value here, so none is refused."""

import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

from bulkhead import values
from bulkhead.errors import InvalidArgument
from bulkhead.limits import MAX_IMAGES
from bulkhead.settings.overrides import read_overrides
from bulkhead.settings.vllm_keys import is_off

log = logging.getLogger("bulkhead")
Value = TypeVar("Value")

_OLDER_FORM = re.compile(r"(\w+) *= *(\w+)")
"""`image=4,video=0`, as vLLM's flag once took it."""


def _or_default(read: Callable[[str, Any], Value], default: Value) -> Callable[[str, object], Value]:
    def lenient(key: str, value: object) -> Value:
        try:
            return default if is_off(value) else read(key, value)
        except InvalidArgument as error:
            log.warning("The setting %s has no effect: %s", key, error.reason)
            return default

    return lenient


def _image_limit(key: str, value: object) -> dict[str, int] | None:
    """Limits on video and audio are dropped, since neither is served."""
    pairs = _OLDER_FORM.findall(value) if isinstance(value, str) else None
    count = values.mapping(key, dict(pairs) if pairs else value).get("image")
    if isinstance(count, dict):
        count = count.get("count")
    return None if count is None else {"image": min(values.integer(0)(f"{key}.image", count), MAX_IMAGES)}


read_image_limit = _or_default(_image_limit, None)
read_processor_kwargs = _or_default(read_overrides, None)
read_text_only = _or_default(values.boolean, False)
