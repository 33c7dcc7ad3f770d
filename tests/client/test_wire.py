import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image

from bulkhead import Chat, limits
from bulkhead.client import Request
from bulkhead.errors import InvalidArgument
from tests.pictures import base64_of, file_of, noise, with_images


def test_json_is_sent_compactly_and_half_a_surrogate_pair_reaches_the_model_to_be_refused():
    content = "隔壁😀" * 1000 + "\\\ud800"
    message = Request(Chat([{"role": "user", "content": content}])).message("llm")
    sent = message.raw_input_contents[0][4:]
    assert json.loads(sent.decode())["messages"][0]["content"] == content
    assert len(sent) < 10_100


def sent_image(image):
    return base64.b64decode(Request(with_images("", image)).message("llm").raw_input_contents[0][4:])


def test_a_pil_image_loses_nothing_unless_it_is_too_large_for_that():
    small = noise((9, 7), mode="RGBA")
    assert Image.open(io.BytesIO(sent_image(small))).tobytes() == small.tobytes()
    assert sent_image(file_of(small)) == sent_image(base64_of(small).encode()) == file_of(small)
    photo = noise((2700, 2700))
    photo.getexif()[0x0112] = 6
    file = sent_image(photo)
    assert len(file) < limits.MAX_IMAGE_BYTES and Image.open(io.BytesIO(file)).getexif()[0x0112] == 6


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (with_images("<image>", Path("cat.png")), "fetches nothing"),
        (
            Chat([{"role": "user", "content": [{"type": "image", "image": Path("cat.png")}]}]),
            "fetches nothing",
        ),
        (Chat([{"role": "user", "content": b"Hello"}]), "of type bytes"),
    ],
)
def test_a_path_is_refused_and_only_an_image_becomes_base64(prompt, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Request(prompt).message("llm")
