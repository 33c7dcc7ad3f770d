"""A caller's images as text, in which tensors and JSON carry them."""

import base64
import io
import os
from typing import Any

from bulkhead import values
from bulkhead.image_sources import IMAGE_PARTS, is_pil_image, is_text, not_inline, source_of

_MAX_PNG_BYTES = 8 << 20
"""A phone's photo takes about as much as a PNG as the server allows for a file."""


def as_text(image: Any) -> str:
    if isinstance(image, str):
        return image
    if isinstance(image, os.PathLike):
        raise not_inline("an image")
    if is_pil_image(image):
        image = _file_of(image)
    if not isinstance(image, bytes | bytearray | memoryview):
        raise values.wrong("an image", "a data URL, base64, a file's bytes or a PIL image", image)
    if is_text(image):
        return bytes(image).decode(errors="replace")
    return base64.b64encode(image).decode()


def with_images_as_text(messages: Any) -> Any:
    """Whatever has another shape is left for the server to refuse."""
    if not isinstance(messages, list | tuple):
        return messages
    return [
        message | {"content": list(map(_part, message["content"]))}
        if isinstance(message, dict) and isinstance(message.get("content"), list | tuple)
        else message
        for message in messages
    ]


def _part(part: Any) -> Any:
    source = source_of(part) if isinstance(part, dict) and part.get("type") in IMAGE_PARTS else None
    if isinstance(source, str | dict | list | int | float | None):
        return part
    return {"type": "image_url", "image_url": {"url": as_text(source)}}


def _file_of(image: Any) -> bytes:
    """A PNG, which loses nothing, unless the picture is large and a JPEG can hold it."""
    exif = image.getexif()
    if image.mode not in ("RGB", "RGBA", "L", "LA", "P", "I;16"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=exif)
    if file.tell() > _MAX_PNG_BYTES and image.mode in ("RGB", "L") and not image.has_transparency_data:
        image.save(file := io.BytesIO(), "JPEG", quality=95, exif=exif)
    return file.getvalue()
