"""From a file to tiles, with Pillow. Files are read in the sandbox only. Errors lack their subject."""

import base64
import binascii
import contextlib
import io
import string
import warnings
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec
from PIL import Image, ImageOps, UnidentifiedImageError

from bulkhead.engine.inputs.images.processors import AnyProcessor
from bulkhead.errors import InvalidArgument
from bulkhead.image_sources import is_text
from bulkhead.limits import MAX_IMAGE_PIXELS

# Pillow reads dozens more, some by running other programs. A phone's MPO is opened as a JPEG.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_UNKNOWN = "is not a JPEG, PNG, WebP, GIF or BMP file"
_BASE64 = f"{string.ascii_letters}{string.digits}+/-_={string.whitespace}".encode()
_MAX_SIDE = 65_535
_WHITE = (255, 255, 255)


def make_tiles(
    data: bytes, size: list[int] | None, processor: dict[str, Any], max_pixels: int
) -> tuple[list[str], list[tuple[int, int, bytes, bytes]]] | None:
    """The texts around the tiles, and each one's height, width, pixels and digest. None past `max_pixels`."""
    with _explaining_failure():
        image = Image.frombytes("RGB", (size[0], size[1]), data) if size else _open(data)
        if image.width * image.height > max_pixels:
            return None
        image = _upright_rgb(image)
    texts, tiles = msgspec.convert(processor, AnyProcessor).split(image)
    packed = []
    for tile in tiles:
        pixels = tile.tobytes()
        digest = blake2b(pixels, digest_size=20, person=b"%dx%d" % tile.size).digest()
        packed.append((tile.height, tile.width, pixels, digest))
    return texts, packed


def copy_as_rgb(source: Any) -> Image.Image:
    """Of a caller's own PIL image or array."""
    with _explaining_failure():
        image = source if isinstance(source, Image.Image) else Image.fromarray(source)
        _check_size(image)
        return _upright_rgb(image.copy())


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InvalidArgument(f"{_UNKNOWN}, or its header is broken") from None
    except Image.DecompressionBombError:
        raise InvalidArgument(f"is over the limit of {MAX_IMAGE_PIXELS:,} pixels; shrink it") from None
    except (InvalidArgument, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise many kinds.
        raise InvalidArgument(f"cannot be decoded: {error}") from None


def _open(data: bytes) -> Image.Image:
    """Only the header is read."""
    if is_text(data):
        # The decoder would skip such a character, and blame the file.
        if stray := data.translate(None, _BASE64)[:1]:
            raise InvalidArgument(f"{_UNKNOWN}, and not valid base64, which has no {chr(stray[0])!a}")
        try:
            data = base64.b64decode(data + b"==", b"-_")
        except binascii.Error:
            raise InvalidArgument("is not valid base64") from None
    with warnings.catch_warnings(action="ignore"):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(image)
    return image


def _check_size(image: Image.Image) -> None:
    width, height = image.size
    if not 0 < width * height <= MAX_IMAGE_PIXELS or max(width, height) > _MAX_SIDE:
        raise InvalidArgument(
            f"has {width:,} by {height:,} pixels; the limit is {MAX_IMAGE_PIXELS:,} in all, "
            f"and from 1 to {_MAX_SIDE:,} a side"
        )


def _upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it, on white. The image itself may be changed."""
    image.load()
    # Cameras and editors write broken metadata into sound pictures.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips, which leaves nearly everything white.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        image.info.clear()
    if "A" in image.getbands() or image.info.get("transparency") is not None:
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, _WHITE)
        image.paste(overlay, mask=overlay)
    return image if image.mode == "RGB" else image.convert("RGB")
