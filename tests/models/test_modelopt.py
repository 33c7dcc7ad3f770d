"""NVIDIA's ModelOpt describes a quantized checkpoint in `hf_quant_config.json`."""

import pytest
import torch

from bulkhead.errors import Unsupported
from tests.checkpoints import reference_model
from tests.models.editing import edit_weights
from tests.models.ranks import Ranks, assert_follows, prompts
from tests.vocabularies import write_json


def write_side_file(folder, algorithm, nested=True):
    found = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    write_json(folder / "hf_quant_config.json", {"quantization": found} if nested else found)


@pytest.mark.parametrize(
    ("algorithm", "nested", "section"),
    [
        ("FP8", True, None),
        ("NVFP4", False, None),
        ("FP8", True, {"quant_algo": "FP8"}),
        ("NVFP4", True, {"quant_method": "modelopt"}),
        ("MIXED_PRECISION", True, {"quant_method": "fp8"}),
    ],
)
def test_quantized_weights_are_refused_from_the_configuration(
    config_of, tmp_path, algorithm, nested, section
):
    write_side_file(tmp_path, algorithm, nested)
    with pytest.raises(Unsupported, match=rf"hf_quant_config\.json.*'{algorithm}'.*compressed-tensors"):
        config_of("llama", quantization_config=section)


def test_a_format_that_config_json_names_is_read_and_dummy_weights_need_none(config_of, tmp_path):
    write_side_file(tmp_path, "FP8")
    assert config_of("llama", quantization_config={"quant_method": "fp8"}).stored_scheme.encoding == "fp8"
    assert "not quantized" in config_of("llama", {"load_format": "dummy"}).notes[0]


def test_a_checkpoint_with_scales_only_for_its_kv_cache_is_served(variant, copy_of):
    folder = copy_of("llama")
    write_side_file(folder, None)
    edit_weights(
        folder, lambda tensors: tensors | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    )
    asked = prompts(9)
    for case in zip(asked, *Ranks(folder).greedy(asked, 3), strict=True):
        assert_follows(reference_model(variant("llama")), *case)
