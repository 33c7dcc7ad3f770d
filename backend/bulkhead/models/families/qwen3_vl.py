"""The text side of Qwen2.5-VL, and of Qwen3-VL, dense and mixture. `qwen_vision.py` has their towers."""

from dataclasses import replace

from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.llama import llama_like, read_attention, read_mlp, with_window
from bulkhead.models.families.mixtures import qwen3_moe
from bulkhead.models.families.qwen import qwen3_attention, qwen_window
from bulkhead.models.families.qwen_vision import qwen2_5_tower, qwen3_vl_tower
from bulkhead.models.layers.rope import MRope, read_rope

_MROPE = MRope((24, 20, 20), interleaved=True)


def _text_side(model: Description) -> Description:
    return replace(
        model, prefixes=("model.language_model.", "language_model."), unused=r"(model\.)?visual\..*"
    )


def qwen2_5_vl(config: Config) -> Description:
    config.assume(max_position_embeddings=32_768, num_key_value_heads=8, rms_norm_eps=1e-5)
    attention = replace(read_attention(config), qkv_bias=True)
    rope = read_rope(config, attention.head_size, theta=1e6, mrope=MRope((16, 24, 24), interleaved=False))
    model = _text_side(llama_like(config, attention, read_mlp(config), rope))
    full_layers = config.size("max_window_layers", 80, least=0)
    model = with_window(model, config, qwen_window(config), lambda index: index >= full_layers)
    # The published checkpoints have the last.
    return replace(model, prefixes=(*model.prefixes, "model."))


def qwen3_vl(config: Config) -> Description:
    config.assume(head_dim=128, max_position_embeddings=128_000)
    attention = qwen3_attention(config)
    rope = read_rope(config, attention.head_size, theta=5e5, mrope=_MROPE)
    return _text_side(llama_like(config, attention, read_mlp(config), rope))


def qwen3_vl_moe(config: Config) -> Description:
    config.assume(max_position_embeddings=128_000, norm_topk_prob=True)
    config.only("norm_topk_prob", True)
    rope = read_rope(config, qwen3_attention(config).head_size, theta=5e5, mrope=_MROPE)
    return _text_side(qwen3_moe(config, rope))


FAMILIES = {
    "qwen2_5_vl": Family("Qwen2_5_VL", qwen2_5_vl, "text_config", qwen2_5_tower, flat_too=True),
    "qwen3_vl": Family("Qwen3VL", qwen3_vl, "text_config", qwen3_vl_tower),
    "qwen3_vl_moe": Family("Qwen3VLMoe", qwen3_vl_moe, "text_config", qwen3_vl_tower),
}
