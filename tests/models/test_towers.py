"""When a vision tower is loaded, and how. families/test_images.py compares the results with transformers."""

import shutil

import pytest
import torch

from bulkhead.models.footprint import measure
from bulkhead.models.parallel import Shard
from bulkhead.settings import Settings
from bulkhead_kernels.reference import ReferenceKernels
from tests.models.editing import edit_config, edit_weights, without
from tests.models.families import MODELS
from tests.models.quantized import _fp8
from tests.models.ranks import (
    Ranks,
    assert_matches,
    cpu_kernels,
    definition,
    model_loader,
    weight_bytes,
    zeros,
)
from tests.models.seeing import SeeingRanks, random_tiles

MODEL = MODELS["qwen3_vl"]
TILES = random_tiles(MODEL.tiles)
BIAS = "model.visual.blocks.1.attn.qkv.bias"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_vl")
    return folder, MODEL.write(folder)


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "copy")


def features(folder, ranks=1, kernels=None, **settings):
    return torch.cat(SeeingRanks(folder, ranks, kernels, **settings).encode(TILES))


def with_vision_config(**changes):
    return lambda folder: edit_config(folder, vision_config=MODEL.wrapper["vision_config"] | changes)


def with_weights(change):
    return lambda folder: edit_weights(folder, change)


@pytest.mark.parametrize(
    ("change", "ranks", "cause"),
    [
        (
            with_weights(lambda t: {k: v for k, v in t.items() if "visual" not in k}),
            1,
            "no weights whose names",
        ),
        (with_weights(lambda tensors: without(tensors, BIAS)), 2, f"{BIAS} is missing"),
        (with_weights(lambda t: t | {"model.visual.gate.weight": t[BIAS]}), 1, "gate.weight' is surplus"),
        (with_vision_config(intermediate_size=40), 1, "linear_fc1.weight has shape"),
        (with_vision_config(hidden_act="quick_gelu"), 1, "vision_config.hidden_act"),
        (with_vision_config(depth="deep"), 1, "vision_config.depth"),
        (lambda folder: None, 4, "only 3 attention heads"),
    ],
)
def test_a_tower_that_cannot_be_served_leaves_the_text_model_and_a_note(
    written, folder, change, ranks, cause
):
    change(folder)
    model = Ranks(folder, ranks, tensor_parallel_size=ranks)
    for loader, each in zip(model.loaders, model.models, strict=True):
        (note,) = loader.notes
        assert each.tower is None and note.startswith("only text is served") and cause in note
    assert_matches(model, written[1], count=2)


@pytest.mark.parametrize("settings", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}])
def test_a_setting_leaves_the_tower_on_disk(written, settings):
    folder, reference = written
    assert definition(folder, **settings).sizes.vision is None
    assert model_loader(folder, **settings).notes == ()
    with_tower, text_only = (
        measure(definition(folder, load_format="dummy", **each), Settings(model=""))
        for each in ({}, settings)
    )
    tower_bytes = sum(weight.nbytes for weight in reference.model.visual.parameters())
    assert with_tower.weight_bytes - text_only.weight_bytes == tower_bytes
    assert with_tower.image_bytes > text_only.image_bytes == 0


def test_only_the_first_stage_holds_the_tower(written):
    def extra_bytes(stage):
        shard = Shard(0, 1, stage, 2)
        text_only = model_loader(written[0], shard, language_model_only=True)
        return weight_bytes(model_loader(written[0], shard)) - weight_bytes(text_only)

    assert extra_bytes(0) > extra_bytes(1) == 0


def test_a_standby_lays_the_tower_out_without_the_files(folder):
    model = definition(folder)
    first = model.loader(Shard(0, 1), ReferenceKernels())
    (folder / "model.safetensors").unlink()
    standby = model.loader(Shard(0, 1), ReferenceKernels(), first.manifest())
    assert standby.lay_out(zeros).tower and weight_bytes(standby) == weight_bytes(first)


@pytest.mark.skipif(not cpu_kernels().int16_is_faster, reason="this processor has no AVX2")
def test_the_default_int16_errs_less_than_float16(written):
    exact, default = features(written[0]), features(written[0], dtype="auto")
    halved = features(written[0], 1, ReferenceKernels(torch.float16), dtype="float16")
    assert 0 < (default - exact).norm() < (halved - exact).norm() / 2
    assert torch.equal(features(written[0], quantization="int16"), default)


def test_int8_at_load_leaves_the_tower_alone(written):
    assert torch.equal(features(written[0], quantization="int8"), features(written[0]))


def test_a_tower_that_is_stored_quantized_is_read_so(folder, tmp_path):
    twin, plain = shutil.copytree(folder, tmp_path / "twin"), {}

    def quantized(tensors):
        for name in [name for name in tensors if ".blocks." in name and tensors[name].ndim == 2]:
            plain[name], packed = _fp8(name, tensors[name], {})
            tensors |= {name.removesuffix("weight") + kind: tensor for kind, tensor in packed.items()}
        return tensors

    edit_config(edit_weights(folder, quantized), quantization_config={"quant_method": "fp8"})
    edit_weights(twin, lambda tensors: tensors | plain)
    assert weight_bytes(model_loader(folder)) < weight_bytes(model_loader(twin))
    torch.testing.assert_close(features(folder, 2), features(twin), atol=1e-4, rtol=1e-4)


def test_dummy_weights_give_the_same_features_on_one_rank_and_two(written):
    one, two = (features(written[0], ranks, load_format="dummy") for ranks in (1, 2))
    assert one.std(0).min() > 0
    torch.testing.assert_close(one, two, atol=1e-4, rtol=1e-4)


def test_16_bit_buffers_as_on_a_gpu_stay_near(written):
    found, expected = (
        features(written[0], 2, ReferenceKernels(torch.float16), dtype="float16"),
        features(written[0]),
    )
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [({}, 512), ({"max_model_len": 300}, 300), ({"mm_processor_kwargs": {"max_pixels": 200 * 16}}, 400)],
)
def test_the_largest_tile_follows_the_settings(written, settings, tokens):
    assert definition(written[0], **settings).sizes.vision.max_tile_tokens == tokens
