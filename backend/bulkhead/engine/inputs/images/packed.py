"""Images as the queue holds them: within the limits on bytes, undecoded, and out of the caller's reach."""

import os
from typing import Any, NamedTuple

from bulkhead import limits
from bulkhead.errors import InvalidArgument
from bulkhead.image_sources import inline_data, is_pil_image, not_inline
from bulkhead.values import wrong

_BASE64_STARTS = (b"/9j", b"iVBO", b"UklG", b"R0lG", b"Qk")


class PackedImage(NamedTuple):
    data: bytes
    """A file or its base64, unless there is a `size`."""
    size: tuple[int, int] | None = None
    """The width and height of RGB pixels that a program in this process gave."""


def image_name(index: int, count: int) -> str:
    return "the image" if count == 1 else f"image {index + 1} of {count}"


def pack_images(sources: list[Any]) -> list[PackedImage]:
    images, total = [], 0
    for index, source in enumerate(sources):
        what = image_name(index, len(sources))
        images.append(image := _pack(what, source))
        if image.size:
            continue
        size = len(image.data)
        if image.data.startswith(_BASE64_STARTS):
            size = size * 3 // 4 - image.data[-2:].count(b"=")
        if size > limits.MAX_IMAGE_BYTES:
            raise InvalidArgument(f"{what} is over the limit of {limits.MAX_IMAGE_BYTES:,} bytes; shrink it")
        if (total := total + size) > limits.MAX_REQUEST_IMAGE_BYTES:
            raise InvalidArgument(
                f"the images together are over the limit of {limits.MAX_REQUEST_IMAGE_BYTES:,} bytes; "
                "send fewer or smaller ones"
            )
    return images


def _pack(what: str, source: Any) -> PackedImage:
    if isinstance(source, str | bytes | bytearray | memoryview):
        return PackedImage(inline_data(what, source if isinstance(source, str) else bytes(source)))
    if isinstance(source, os.PathLike):
        raise not_inline(what)
    if not (is_pil_image(source) or hasattr(source, "__array_interface__")):
        raise wrong(what, "a data URL, base64, a file's bytes or a PIL image", source)
    # Pillow is imported only by those who bring its images.
    from bulkhead.engine.inputs.images.decoding import copy_as_rgb

    try:
        image = copy_as_rgb(source)
    except InvalidArgument as error:
        raise InvalidArgument(f"{what} {error.reason}") from None
    return PackedImage(image.tobytes(), image.size)
