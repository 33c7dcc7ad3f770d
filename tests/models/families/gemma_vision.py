"""Gemma 3 and 4 with their towers."""

import torch
from transformers.models.gemma4 import image_processing_pil_gemma4

from tests.checkpoints import FAMILIES
from tests.models.families import gemma4
from tests.models.families.random_model import RandomModel
from tests.models.families.vision import IMAGE_TOKEN
from tests.models.seeing import normalized


def gemma3_inputs(model, tokens, tiles):
    pixels = torch.stack([normalized(tile).permute(2, 0, 1) for tile in tiles])
    return {"pixel_values": pixels, "token_type_ids": (tokens == IMAGE_TOKEN).int()}


def gemma4_inputs(model, tokens, tiles):
    config, types = model.config.vision_config, (tokens == IMAGE_TOKEN).int()
    is_unified = model.config.model_type == "gemma4_unified"
    side, patches, places = config.patch_size * (config.pooling_kernel_size if is_unified else 1), [], []
    for tile in tiles:
        planes = normalized(tile).permute(2, 0, 1).numpy()
        patches.append(torch.from_numpy(image_processing_pil_gemma4.convert_image_to_patches(planes, side)))
        places.append(torch.cartesian_prod(*(torch.arange(n // side) for n in tile.shape[:2])).flip(1))
    pad = torch.nn.utils.rnn.pad_sequence
    inputs = {"pixel_values": pad(patches, True), "image_position_ids": pad(places, True, -1)}
    if is_unified:
        # Its `forward` alone would let global layers see ahead too. These are the masks of its `generate`.
        states = torch.zeros(*tokens.shape, 1)
        masks = model.create_masks_for_generate(model.config, states, None, None, None, types)
        return inputs | {"attention_mask": masks}
    return inputs | {"mm_token_type_ids": types}


def adjust(model):
    gemma4.adjust(model)
    for name, tensor in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            tensor.copy_((1 + torch.rand(())) * (-1 if name.endswith("min") else 1))
        elif name.endswith(("std_bias", "std_scale")):
            tensor.copy_(1 + torch.randn(tensor.shape))


def _gemma4(model_type, text, vision, **fields):
    """Its tiles have 3 by 5 tokens, which is more than a window, 4 by 1, and 2 by 3."""
    return RandomModel(
        model_type,
        text | {"pad_token_id": 5},
        {
            "vision_config": vision | {"patch_size": 2, "pooling_kernel_size": 2},
            "image_token_id": IMAGE_TOKEN,
        },
        adjust=adjust,
        tiles=((12, 20), (16, 4), (8, 12)),
        image_inputs=gemma4_inputs,
        processor={"max_soft_tokens": 15, "do_normalize": True},
        **fields,
    )


_SIZES = {"hidden_size": 36, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 3}
_TOWER = _SIZES | {"num_key_value_heads": 3, "head_dim": 12, "position_embedding_size": 64}
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
_PER_LAYER = {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 301}
MODELS = {
    "gemma3-vision": RandomModel(
        "gemma3",
        FAMILIES["gemma3_text"],
        {
            "vision_config": _SIZES | {"image_size": 16, "patch_size": 2, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": IMAGE_TOKEN,
        },
        tiles=((16, 16),) * 3,
        image_inputs=gemma3_inputs,
        processor={},
    ),
    "gemma4-vision": _gemma4("gemma4", gemma4.sizes("sf", **_BIDIRECTIONAL), _TOWER | {"standardize": True}),
    "gemma4-vision-edge": _gemma4(
        "gemma4", gemma4.sizes("sf", **_PER_LAYER), _TOWER | {"use_clipped_linears": True}
    ),
    "gemma4-vision-unified": _gemma4(
        "gemma4_unified",
        gemma4.sizes("sf"),
        {"mm_embed_dim": 36, "output_proj_dims": 36, "mm_posemb_size": 32},
    ),
}
