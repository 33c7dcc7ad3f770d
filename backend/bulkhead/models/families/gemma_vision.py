"""The vision towers of Gemma 3 and 4."""

import math
from dataclasses import replace

from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.llama import ACTIVATIONS, MAX_LAYERS
from bulkhead.models.families.siglip import siglip
from bulkhead.models.layers.attention import Attention
from bulkhead.models.layers.blocks import SandwichNormBlock
from bulkhead.models.layers.linear import Linear
from bulkhead.models.layers.norm import LayerNorm, RMSNorm
from bulkhead.models.layers.vision.attention import AxialRope
from bulkhead.models.layers.vision.clipped import ClippedAttention, ClippedMLP
from bulkhead.models.layers.vision.gemma import (
    AveragePool,
    AxisEmbedding,
    ChannelsLast,
    ParameterProjection,
    Standardize,
)
from bulkhead.models.layers.vision.tower import Layers, Tower
from bulkhead.models.layers.weightless_norm import WeightlessRMSNorm

_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
_MOST_TOKENS = 1120
"""The largest `max_soft_tokens` that Gemma 4's processor takes."""
_LAYER_NORM_EPS = 1e-5


def _stored_under(*modules: str) -> tuple[str, ...]:
    return tuple(f"{prefix}{module}." for prefix in ("model.", "") for module in modules)


def gemma3_tower(whole: Config, text: Description) -> Tower:
    config = whole.section("vision_config")
    config.assume(**_SIGLIP, image_size=224, patch_size=16)
    side, tokens = (
        config.size("image_size") // config.size("patch_size"),
        whole.size("mm_tokens_per_image", 256),
    )
    if math.isqrt(tokens) ** 2 != tokens or not side or side % math.isqrt(tokens):
        raise whole.invalid("mm_tokens_per_image", f"the square of a divisor of {side}")
    image_token_id = whole.size(whole.spelling("image_token_index", "image_token_id"), 262_144, least=0)
    tower = siglip(config, "gemma3", image_token_id, side // math.isqrt(tokens))
    return replace(
        tower,
        bidirectional=True,
        merger=(
            AveragePool(tower.width),
            RMSNorm("mm_soft_emb_norm", tower.width, config.number("layer_norm_eps", 1e-6), offset=1.0),
            ParameterProjection("mm_input_projection_weight", tower.width, text.hidden_size),
        ),
        prefixes=_stored_under("vision_tower.vision_model", "vision_tower"),
        merger_prefixes=_stored_under("multi_modal_projector"),
    )


def _projection(width: int, eps: float, text: Description) -> Layers:
    return (
        WeightlessRMSNorm("embedding_pre_projection_norm", width, eps, buffer="embedded"),
        Linear(("embedding_projection",), width, (text.hidden_size,)),
    )


def gemma4_tower(whole: Config, text: Description) -> Tower:
    config = whole.section("vision_config")
    config.assume(**_SIGLIP | {"num_hidden_layers": 16}, num_key_value_heads=12, head_dim=64)
    width, heads, size = map(config.size, ("hidden_size", "num_attention_heads", "head_dim"))
    if heads % config.size("num_key_value_heads"):
        raise config.invalid("num_key_value_heads", "a divisor of num_attention_heads")
    if size % 4:
        raise config.invalid("head_dim", "a multiple of 4")
    eps, clipped = config.number("rms_norm_eps", 1e-6), config.flag("use_clipped_linears", False)
    patch_size, merge = config.size("patch_size", 16), config.size("pooling_kernel_size", 3)
    places, rope = config.size("position_embedding_size", 10_240), config.section("rope_parameters")
    rope.only("rope_type", "default", "axial")
    block = SandwichNormBlock(
        attention_norm=RMSNorm("input_layernorm", width, eps),
        attention=ClippedAttention(
            hidden_size=width,
            heads=heads,
            kv_heads=config.size("num_key_value_heads"),
            head_size=size,
            eps=eps,
            clipped=clipped,
        ),
        post_attention_norm=RMSNorm("post_attention_layernorm", width, eps),
        mlp_norm=RMSNorm("pre_feedforward_layernorm", width, eps),
        mlp=ClippedMLP(
            hidden_size=width,
            inner_size=config.size("intermediate_size"),
            activation=config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
            clipped=clipped,
        ),
        post_mlp_norm=RMSNorm("post_feedforward_layernorm", width, eps),
    )
    return Tower(
        processor="gemma4",
        image_token_id=whole.size("image_token_id", 258_880, least=0),
        patch_size=patch_size,
        merge_size=merge,
        max_tile_tokens=min(_MOST_TOKENS, places // merge),
        width=width,
        bidirectional=any(layer.sees_whole_images for layer in text.find(Attention)),
        embedding=(
            ChannelsLast(centered=True),
            Linear(("patch_embedder.input_proj",), 3 * patch_size**2, (width,)),
            AxisEmbedding("patch_embedder.position_embedding_table", places, width, axes_first=True),
        ),
        blocks=(block,) * config.size("num_hidden_layers", most=MAX_LAYERS),
        final_layers=(Standardize(width, config.flag("standardize", False)),),
        merger=(AveragePool(width), *_projection(width, eps, text)),
        rope=AxialRope(size, rope.number("rope_theta", 100.0)),
        prefixes=_stored_under("vision_tower"),
        merger_prefixes=_stored_under("embed_vision"),
        layer_prefix="encoder.layers.{}.",
    )


def gemma4_unified_tower(whole: Config, text: Description) -> Tower:
    """It has no attention. A token is one large patch, and the only block adds its position."""
    config = whole.section("vision_config")
    patch_size = config.size("patch_size", 16) * config.size("pooling_kernel_size", 3)
    pixels, width = 3 * patch_size**2, config.size("mm_embed_dim", 3840)
    places = config.size("mm_posemb_size", _MOST_TOKENS)
    return Tower(
        processor="gemma4",
        image_token_id=whole.size("image_token_id", 258_880, least=0),
        patch_size=patch_size,
        merge_size=1,
        max_tile_tokens=min(_MOST_TOKENS, places),
        width=width,
        bidirectional=any(layer.sees_whole_images for layer in text.find(Attention)),
        embedding=(
            ChannelsLast(centered=False),
            LayerNorm("patch_ln1", pixels, _LAYER_NORM_EPS),
            Linear(("patch_dense",), pixels, (width,), bias=True),
            LayerNorm("patch_ln2", width, _LAYER_NORM_EPS),
        ),
        blocks=(AxisEmbedding("pos_embedding", places, width, axes_first=False),),
        final_layers=(LayerNorm("pos_norm", width, _LAYER_NORM_EPS),),
        merger=_projection(width, config.number("rms_norm_eps", 1e-6), text),
        prefixes=_stored_under("vision_embedder"),
        merger_prefixes=_stored_under("embed_vision"),
        layer_prefix="",
    )
