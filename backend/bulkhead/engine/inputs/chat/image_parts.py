"""Takes the images out of a chat, so that a template sees only their places."""

from dataclasses import replace
from typing import Any

from bulkhead import limits
from bulkhead.errors import InvalidArgument
from bulkhead.image_sources import IMAGE_PARTS, source_of
from bulkhead.prompts import Chat

IMAGE_MARK = {"type": "image"}


def take_images(chat: Chat, beside: list[Any]) -> tuple[Chat, list[Any]]:
    """A part with no data takes the next of the images that came `beside` the chat."""
    if not isinstance(chat.messages, list | tuple) or len(chat.messages) > limits.MAX_MESSAGES:
        return chat, beside
    messages, sources = list(chat.messages), []
    for at, message in enumerate(messages):
        parts = message.get("content") if isinstance(message, dict) else None
        if isinstance(parts, list) and len(parts) <= limits.MAX_JSON_VALUES and any(map(_is_image, parts)):
            sources += [source_of(part) for part in parts if _is_image(part)]
            messages[at] = message | {"content": [IMAGE_MARK if _is_image(part) else part for part in parts]}
    if not sources:
        return chat, beside
    if (num_empty := sum(source is None for source in sources)) != len(beside):
        raise InvalidArgument(
            f"the messages have {num_empty:,} image part(s) with no data, and {len(beside):,} image(s) came "
            'beside them; a part with data is {"type": "image_url", "image_url": {"url": "data:..."}}'
        )
    others = iter(beside)
    return replace(chat, messages=messages), [next(others) if each is None else each for each in sources]


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS
