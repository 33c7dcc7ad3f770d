"""Each family's tiles and token ids are those of transformers' processor."""

import json
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers
from msgspec import structs

from bulkhead import SamplingParams
from bulkhead.engine.inputs.images.config import read_processor
from bulkhead.engine.inputs.images.loading import load_image_preprocessor
from bulkhead.engine.inputs.preprocessor import InputPreprocessor
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.ipc.vision import VisionSpec
from bulkhead.settings import parse_settings
from tests.pictures import file_of, noise, with_images

SIZES = [(97, 61), (61, 97), (64, 64), (5, 3), (333, 40), (41, 700), (1, 150), (250, 251)]
IMAGE_TOKEN = "<image>"
NAMED = {"image_token": IMAGE_TOKEN, "boi_token": "<boi>", "eoi_token": "<eoi>"}
SPEC = {"image_token_id": 258, "max_tile_tokens": 4096, "blocks": 1, "width": 1, "block_weights": 1}
SPECS = {
    name: VisionSpec(
        processor=name, feature_size=1, patch_size=patch, merge_size=merge, tile_size=tile, **SPEC
    )
    for name, patch, merge, tile in [
        ("idefics3", 8, 2, 32),
        ("qwen2_vl", 14, 2, 0),
        ("gemma3", 8, 2, 32),
        ("gemma4", 4, 3, 0),
    ]
}
_TILES = {"max_image_size": {"longest_edge": 32}}
_SQUARE = {"size": {"height": 32, "width": 32}}
_CROPS = {
    "pan_and_scan_min_crop_size": 30,
    "pan_and_scan_max_num_crops": 3,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
CASES = [
    ("idefics3", _TILES | {"size": {"longest_edge": 128}}, {}),
    ("idefics3", _TILES | {"size": {"longest_edge": 128}}, {"size": {"longest_edge": 75}}),
    ("idefics3", _TILES | {"size": {"longest_edge": 32}, "image_mean": [0.1, 0.2, 0.3]}, {}),
    ("idefics3", _TILES | {"size": {"longest_edge": 128}}, {"do_image_splitting": False}),
    ("qwen2_vl", {}, {}),
    ("qwen2_vl", {"resample": 2}, {"size": {"shortest_edge": 5000, "longest_edge": 9000}}),
    ("gemma3", _SQUARE, {}),
    ("gemma3", _SQUARE, {"do_pan_and_scan": True, **_CROPS}),
    ("gemma4", {"patch_size": 4}, {}),
    ("gemma4", {"patch_size": 4}, {"max_soft_tokens": 70}),
]
CLASSES = {"idefics3": "Idefics3", "qwen2_vl": "Qwen2VL", "gemma3": "Gemma3", "gemma4": "Gemma4"}


@pytest.fixture(scope="module")
def their_tokenizer():
    """It merges line ends, as real ones do, so an image's text cannot be tokenized apart from the prompt."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    model = tokenizers.models.BPE({text: at for at, text in enumerate(alphabet)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.add_special_tokens([*NAMED.values(), "<fake_token_around_image>", "<global-img>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=NAMED)


def open_preprocessor(folder, spec, kwargs=None, step_tokens=512, **settings):
    settings = parse_settings({"model": str(folder), "mm_processor_kwargs": kwargs, **settings})
    tokenizer = Tokenizer.load(folder)
    inspected = SimpleNamespace(model=SimpleNamespace(vision=spec), device="cpu", max_step_tokens=step_tokens)
    images = load_image_preprocessor(settings, folder, tokenizer, inspected, SimpleNamespace(tower=True))
    return closing(InputPreprocessor(settings, folder, tokenizer, 300, 8192, images))


def prepare(preprocessor, prompt, **params):
    prompt, files, _ = preprocessor.take_images(prompt)
    images = [preprocessor.images.decode("the image", file, None, 0) for file in files]
    return preprocessor.prepare_prompt(
        preprocessor.pack(prompt)[0], SamplingParams(**params), [], images=images
    )


def their_ids(name, processor, tokenizer, text, images, kwargs):
    if name == "idefics3":
        whole = transformers.Idefics3Processor(processor, tokenizer, image_seq_len=4)
    elif name == "gemma3":
        whole = transformers.Gemma3Processor(processor, tokenizer, image_seq_length=4)
    else:
        # These two cannot be made without a processor for videos, which needs torchvision.
        kind = transformers.Gemma4Processor if name == "gemma4" else transformers.Qwen3VLProcessor
        whole, made = SimpleNamespace(image_processor=processor, **NAMED), processor(images, **kwargs)
        first, *others = text.split(IMAGE_TOKEN)
        texts = [kind.replace_image_token(whole, made, at) + other for at, other in enumerate(others)]
        return tokenizer(first + "".join(texts))["input_ids"]
    return list(whole(images=[images], text=text, **kwargs)["input_ids"][0])


def their_pixels(name, made):
    """[height, width, 3] for each tile of one image."""
    pixels = np.array(made["pixel_values"])
    if name == "qwen2_vl":
        _, rows, columns = made["image_grid_thw"][0]
        patches = pixels.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[:, :, :, :, :, 0]
        return [patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * 14, columns * 14, 3)]
    if name == "gemma4":
        columns, rows = np.max(made["image_position_ids"][0], 0) + 1
        patches = pixels[0, : rows * columns].reshape(rows, columns, 4, 4, 3)
        return [patches.transpose(0, 2, 1, 3, 4).reshape(rows * 4, columns * 4, 3)]
    return list(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))


@pytest.mark.parametrize(("name", "stored", "kwargs"), CASES)
def test_pixels_and_ids_equal_transformers(tmp_path, their_tokenizer, name, stored, kwargs):
    processor = getattr(transformers, f"{CLASSES[name]}ImageProcessorPil")(**stored)
    processor.save_pretrained(tmp_path), their_tokenizer.save_pretrained(tmp_path)
    images = [noise(size) for size in SIZES]
    text = "user\n" + ("<boi>" if name == "gemma3" else IMAGE_TOKEN).join(["", "", "\n", *"abcdef"])
    with open_preprocessor(tmp_path, SPECS[name], kwargs) as preprocessor:
        inputs = prepare(preprocessor, with_images(text, *map(file_of, images)))
        again = prepare(preprocessor, with_images(inputs.prompt_ids, *images))
    assert inputs.prompt_ids == their_ids(name, processor, their_tokenizer, text, images, kwargs)
    assert again.prompt_ids == inputs.prompt_ids and list(again.tiles) == list(inputs.tiles)
    places = [at for at, token in enumerate(inputs.prompt_ids) if token == SPEC["image_token_id"]]
    assert [at for tile in inputs.tiles for at in range(tile.start, tile.end)] == places
    expected = [tile for image in images for tile in their_pixels(name, processor([image], **kwargs))]
    for tile, theirs in zip((tile.image for tile in inputs.tiles), expected, strict=True):
        pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
        np.testing.assert_allclose((pixels * tile.rescale - tile.mean) / tile.std, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "stored", "kwargs", "device", "max_pixels"),
    [
        ("preprocessor_config.json", {"max_pixels": 12845056}, {}, "cuda", 4096 * 28**2),
        ("preprocessor_config.json", {"max_pixels": 12845056}, {}, "cpu", 1280 * 28**2),
        ("preprocessor_config.json", {"size": {"max_pixels": 9000}}, {}, "cpu", 9000),
        ("preprocessor_config.json", {"max_pixels": 9000}, {"size": {"longest_edge": 8000}}, "cpu", 8000),
        ("processor_config.json", {"image_processor": {"size": {"longest_edge": 9000}}}, {}, "cpu", 9000),
        ("processor_config.json", {}, {"max_pixels": "2000000"}, "cpu", 2_000_000),
    ],
)
def test_qwens_limit_on_pixels_is_found_in_each_spelling(tmp_path, file, stored, kwargs, device, max_pixels):
    (tmp_path / file).write_text(json.dumps(stored))
    assert read_processor(tmp_path, SPECS["qwen2_vl"], kwargs, {}, device).processor.max_pixels == max_pixels


@pytest.fixture(scope="module")
def folder(tmp_path_factory, their_tokenizer):
    their_tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture(scope="module")
def gemma(folder):
    with open_preprocessor(folder, SPECS["gemma3"], limit_mm_per_prompt={"image": 2}) as preprocessor:
        yield preprocessor


@pytest.mark.parametrize(
    ("prompt", "count", "words"),
    [
        ("look", 1, "has 1 image.s. and its prompt has 0 placeholder.s.; write <boi>"),
        ("<boi><boi>", 1, "its prompt has 2 placeholder"),
        ([1, 259], 2, "has 2 image.s. and its prompt has 1 placeholder"),
        ("<boi><image>", 1, "<image> outside an image"),
        ([258, 258, 1, 258, 258], 1, "do not fit its images' sizes"),
        ("<boi>" * 3, 3, "allows 2 .limit_mm_per_prompt"),
        ("<boi>" + "a" * 8185, 1, "has 8,193 tokens.*fewer images"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(gemma, prompt, count, words):
    with pytest.raises(InvalidArgument, match=words):
        prepare(gemma, with_images(prompt, *[noise((9, 9))] * count))


def test_truncation_counts_an_images_tokens_and_never_cuts_them(gemma):
    prompt = with_images("abcdefgh<boi>ij", noise((9, 9)))
    whole, short = prepare(gemma, prompt), prepare(gemma, prompt, truncate_prompt_tokens=11)
    assert short.prompt_ids == whole.prompt_ids[-11:] and [tile.start for tile in short.tiles] == [3]
    with pytest.raises(InvalidArgument, match="would cut an image"):
        prepare(gemma, prompt, truncate_prompt_tokens=7)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"language_model_only": True}, "only text, by its setting"),
        ({"kwargs": {"size": {"height": "tall"}}}, "cannot be used .size.height must be"),
        ({"kwargs": {"size": {"height": 64}}}, "takes tiles of 32"),
        ({"step_tokens": 3}, "raise max_num_batched_tokens"),
    ],
)
def test_settings_that_rule_images_out_say_so_and_leave_text_alone(folder, options, words):
    with open_preprocessor(folder, structs.replace(SPECS["gemma3"], bidirectional=True), **options) as each:
        assert len(prepare(each, "abc").prompt_ids) == 3
        with pytest.raises(Unsupported, match=words):
            prepare(each, with_images("<boi>", noise((9, 9))))
