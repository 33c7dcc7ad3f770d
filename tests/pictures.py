"""Pictures drawn for tests, and the forms in which clients send them."""

import base64
import io
import random

from PIL import Image, ImageDraw, ImageFont


def shape(kind, colour, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    getattr(ImageDraw.Draw(image), kind)((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image


def sign(text, size=(400, 200)):
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[1] // 3)
    ImageDraw.Draw(image).text((size[0] // 2, size[1] // 2), text, "black", font, "mm")
    return image


def noise(size, seed=0, mode="RGB"):
    """Any slip in a resize or a crop changes it."""
    return Image.frombytes(mode, size, random.Random(seed).randbytes(len(Image.new(mode, size).tobytes())))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def part_of(image):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64_of(image)}"}}


def question(text, *images):
    return [{"role": "user", "content": [*map(part_of, images), {"type": "text", "text": text}]}]


def with_images(prompt, *images):
    return {"prompt": prompt, "multi_modal_data": {"image": list(images)}}
