"""The pictures that people send, and those that are refused. Files go through the real sandbox."""

import base64
import io
import json
import random
import struct
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from bulkhead import limits
from bulkhead.engine.inputs.images.config import ProcessorConfig
from bulkhead.engine.inputs.images.preprocessor import ImagePreprocessor
from bulkhead.engine.inputs.images.processors import Qwen2VL
from bulkhead.engine.inputs.sandbox import NeedsNextTier
from bulkhead.errors import InvalidArgument
from bulkhead.ipc.vision import VisionSpec
from tests.pictures import base64_of, file_of, noise, shape

SIZE = (40, 24)
PICTURE = noise(SIZE)
PNG = file_of(PICTURE)


@pytest.fixture(scope="module")
def preprocessor():
    """It leaves a picture of up to 10,000 pixels as it is."""
    sizes = dict.fromkeys(
        ("image_token_id", "patch_size", "merge_size", "blocks", "width", "block_weights"), 1
    )
    spec = VisionSpec(processor="qwen2_vl", max_tile_tokens=10_000, feature_size=1, **sizes)
    config = ProcessorConfig(Qwen2VL(3, 1, 1, 10_000), 1, 1.0, (0, 0, 0), (1, 1, 1), None)
    with closing(ImagePreprocessor(spec, config, None, 8, 1)) as preprocessor:
        yield preprocessor


def tile_of(preprocessor, source, salt=None, tier=0):
    (packed,) = preprocessor.pack([source])
    return preprocessor.decode("the image", packed, salt, tier).tiles[0]


def pixels_of(preprocessor, source, tier=0):
    tile = tile_of(preprocessor, source, tier=tier).image
    return np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


FILES = {
    **{f"JPEG turned {way}": file_of(PICTURE, "JPEG", exif=turned(way)) for way in range(1, 9)},
    "progressive JPEG": file_of(PICTURE, "JPEG", progressive=True),
    "grey JPEG": file_of(noise(SIZE, mode="L"), "JPEG"),
    "CMYK JPEG": file_of(noise(SIZE, mode="CMYK"), "JPEG"),
    "MPO": file_of(PICTURE, "MPO", save_all=True, append_images=[noise(SIZE, 1)], exif=turned(6)),
    **{f"{mode} PNG": file_of(noise(SIZE, mode=mode)) for mode in ("RGBA", "LA", "L", "1")},
    "palette PNG": file_of(PICTURE.quantize(16), transparency=3),
    "WebP": file_of(PICTURE, "WEBP", exif=turned(8)),
    "WebP with alpha": file_of(noise(SIZE, mode="RGBA"), "WEBP", lossless=True),
    "animated GIF": file_of(PICTURE, "GIF", save_all=True, append_images=[noise(SIZE, 1)]),
    "BMP": file_of(PICTURE, "BMP"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_and_its_pil_image_give_what_transformers_sees(preprocessor, name):
    expected = convert_to_rgb(ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[name]))), return_numpy=True)
    for source in (FILES[name], base64_of(FILES[name]), Image.open(io.BytesIO(FILES[name]))):
        np.testing.assert_array_equal(pixels_of(preprocessor, source), expected)


def test_sixteen_bits_are_scaled_and_not_clipped(preprocessor):
    greys = np.arange(256, dtype=np.uint16).reshape(16, 16)
    np.testing.assert_array_equal(
        pixels_of(preprocessor, file_of(Image.fromarray(greys * 257)))[..., 1], greys
    )


def test_broken_metadata_does_not_spoil_a_picture(preprocessor):
    assert pixels_of(preprocessor, file_of(PICTURE, exif=b"Exif\0\0nonsense")).shape == (24, 40, 3)


def test_a_phones_photo_is_turned_upright_on_the_slower_threads(preprocessor):
    photo = shape("ellipse", "red", (4032, 3024))
    photo.paste("blue", (0, 0, 400, 3024))
    file = file_of(photo, "JPEG", exif=turned(6))
    with pytest.raises(NeedsNextTier):
        pixels_of(preprocessor, file)
    pixels = pixels_of(preprocessor, file, tier=1)
    assert pixels.shape == (115, 86, 3) and pixels[3, 43].argmax() == 2 and pixels[57, 43].argmax() == 0


def test_every_way_to_write_a_picture_gives_one_digest_and_no_other_picture_has_it(preprocessor):
    text = base64_of(PNG)
    same = [PNG, bytearray(PNG), text, text.encode(), f"data:image/jpeg;base64,{text}", text.rstrip("=")]
    same += [base64.encodebytes(PNG), base64.urlsafe_b64encode(PNG), PICTURE, np.array(PICTURE), FILES["BMP"]]
    (digest,) = {tile_of(preprocessor, source).digest for source in same}
    touched = PICTURE.copy()
    touched.putpixel((39, 23), (0, 0, 0))
    others = [
        tile_of(preprocessor, each)
        for each in (touched, Image.frombytes("RGB", SIZE[::-1], PICTURE.tobytes()))
    ]
    assert digest not in [tile.digest for tile in (*others, tile_of(preprocessor, PNG, salt="tenant"))]


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


REFUSED = {
    "fetches nothing": [
        *(
            "https://example.invalid/a.png",
            "http://localhost/a",
            "file:///a.png",
            "s3://bucket/key",
            "cat.jpg",
        ),
        *("/photos/cat", "~/cat", "C:\\cat", " ./été.png\n", b"photos/cat.png", Path("cat.png")),
        *("my photo (1).jpg", "фото.jpeg", "a,b.png"),
    ],
    "is empty": [b"", "data:image/png;base64,"],
    "without base64": ["data:image/svg+xml,<svg/>"],
    "not a JPEG, PNG": [b"\0\0\0\x18ftypheic", file_of(PICTURE, "TIFF"), file_of(PICTURE, "EPS"), "aGk="],
    "cannot be decoded": [PNG[:200], FILES["CMYK JPEG"][:900], np.zeros((3, 9, 9))],
    "not valid base64": ["iVBOR", str(base64.b64encode(PNG)), "data:image/png;base64,{base64_image}"],
    "pixels": [png_that_claims(9000, 9000), png_that_claims(60_000, 60_000), png_that_claims(70_000, 400)],
    "20,971,520 bytes": [PNG + bytes(limits.MAX_IMAGE_BYTES)],
    "crop it": [Image.new("RGB", (402, 2))],
    "must be a data URL": [7, {"uri": "a"}],
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_no_picture_is_refused_with_its_cause(preprocessor, words):
    for source in REFUSED[words]:
        with pytest.raises(InvalidArgument, match=f"the image .*{words}"):
            pixels_of(preprocessor, source)


def test_the_limits_on_bytes_count_the_file_and_not_its_base64(preprocessor):
    largest = base64_of(PNG.ljust(limits.MAX_IMAGE_BYTES, b"\0"))
    assert len(preprocessor.pack([largest] * 2)) == 2
    with pytest.raises(InvalidArgument, match="together are over the limit"):
        preprocessor.pack([largest, largest, PNG])


def test_a_damaged_file_gives_a_picture_or_a_refusal(preprocessor):
    chance, refused = random.Random(0), 0
    for _ in range(300):
        file = bytearray(chance.choice(list(FILES.values())))
        file[chance.randrange(min(len(file), 200))] = chance.randrange(256)
        try:
            pixels_of(preprocessor, file[: chance.choice([None, chance.randrange(1, len(file))])])
        except (InvalidArgument, NeedsNextTier):
            refused += 1
    assert 100 < refused < 290


def test_only_base64_takes_json_past_its_usual_limit():
    size = limits.MAX_JSON_BYTES
    photo = json.dumps({"url": "A" * size}).encode()
    assert len(limits.parse_json(photo, "it", images=True)["url"]) == size
    for data, images in ((photo, False), (b"[%s0]" % (b"0," * size), True), (b'"%s"' % (b"a " * size), True)):
        with pytest.raises(InvalidArgument, match="over the limit of 8,388,608"):
            limits.parse_json(data, "it", images=images)
