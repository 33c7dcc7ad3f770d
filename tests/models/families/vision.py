"""Models that take images. One with `tiles` and `image_inputs`, in any table, joins test_images.py."""

import json

import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.checkpoints import FAMILIES
from tests.models.editing import ABSENT, edit_config
from tests.models.families.random_model import RandomModel
from tests.models.seeing import MEAN, STD, normalized

IMAGE_TOKEN = 260


def square_inputs(model, tokens, tiles):
    """For towers whose tiles all have one size."""
    return {"pixel_values": torch.stack([normalized(tile).permute(2, 0, 1) for tile in tiles])[None]}


def qwen_inputs(model, tokens, tiles):
    config = model.config.vision_config
    processor = Qwen2VLImageProcessorPil(
        do_resize=False,
        patch_size=config.patch_size,
        merge_size=config.spatial_merge_size,
        image_mean=MEAN,
        image_std=STD,
    )
    inputs = processor(tiles, input_data_format="channels_last", return_tensors="pt")
    return {**inputs, "mm_token_type_ids": (tokens == IMAGE_TOKEN).int()}


def as_qwen2_5_publishes(folder):
    """All at the top level, with the older name for its RoPE."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text["rope_parameters"]
    older = {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    older |= {"rope_theta": rope["rope_theta"]}
    kept = {key: value for key, value in text.items() if key not in ("model_type", "rope_parameters")}
    edit_config(folder, text_config=ABSENT, **kept | older)


_SIGLIP = {"hidden_size": 36, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 3}
# Two pixels of each side fill no patch, as six do in the larger SmolVLM.
_SMOLVLM = {"vision_config": _SIGLIP | {"image_size": 29, "patch_size": 3}, "scale_factor": 3}
_IDEFICS3 = {"vision_config": _SIGLIP | {"image_size": 16, "patch_size": 2}, "scale_factor": 2}

_QWEN = {"depth": 3, "hidden_size": 36, "intermediate_size": 44, "num_heads": 3, "out_hidden_size": 72}
_QWEN |= {"patch_size": 2}
# Windows of two tokens a side, which no tile's sides all fill.
_QWEN2_5 = _QWEN | {"window_size": 8, "fullatt_block_indexes": [1]}
QWEN3_5 = _QWEN | {"num_position_embeddings": 25}
_QWEN3 = QWEN3_5 | {"deepstack_visual_indexes": [0, 1]}
_INTERLEAVED = {"rope_theta": 300.0, "mrope_section": [4, 3, 3], "mrope_interleaved": True}
_SECTIONED = {"rope_theta": 300.0, "mrope_section": [1, 2, 3]}


def qwen_vision(config, **wrapper):
    """The fields of a `RandomModel`. Its tiles have 3 by 5 tokens, 4 by 1, and 2 by 3."""
    return {
        "wrapper": {"vision_config": config, "image_token_id": IMAGE_TOKEN} | wrapper,
        "tiles": ((12, 20), (16, 4), (8, 12)),
        "image_inputs": qwen_inputs,
        "processor": {"min_pixels": 1},
    }


def _smolvlm(model_type, wrapper, **fields):
    side = wrapper["vision_config"]["image_size"]
    return RandomModel(
        model_type,
        FAMILIES["llama"] | {"model_type": "llama"},
        wrapper | {"image_token_id": IMAGE_TOKEN},
        tiles=((side, side),) * 3,
        image_inputs=square_inputs,
        processor={"do_resize": False, "do_image_splitting": False},
        **fields,
    )


MODELS = {
    "idefics3": _smolvlm("idefics3", _IDEFICS3),
    "smolvlm": _smolvlm("smolvlm", _SMOLVLM),
    "qwen2_5_vl": RandomModel(
        "qwen2_5_vl",
        FAMILIES["qwen2"] | {"rope_parameters": _SECTIONED},
        publish=as_qwen2_5_publishes,
        **qwen_vision(_QWEN2_5),
    ),
    "qwen3_vl": RandomModel(
        "qwen3_vl",
        FAMILIES["qwen3"] | {"rope_parameters": _INTERLEAVED},
        **qwen_vision(_QWEN3, tie_word_embeddings=True),
    ),
    "qwen3_vl_moe": RandomModel(
        "qwen3_vl_moe",
        FAMILIES["qwen3_moe"] | {"rope_parameters": _INTERLEAVED, "mlp_only_layers": [0]},
        main=True,
        **qwen_vision(_QWEN3),
    ),
}
