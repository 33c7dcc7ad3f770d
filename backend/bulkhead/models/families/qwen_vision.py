"""The vision towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5. A picture of any shape is one tile."""

import math
from dataclasses import replace

from bulkhead import values
from bulkhead.errors import InvalidArgument
from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.llama import ACTIVATIONS, MAX_LAYERS, head_size
from bulkhead.models.layers.base import replace_within
from bulkhead.models.layers.blocks import PreNormBlock
from bulkhead.models.layers.mlp import MLP
from bulkhead.models.layers.norm import LayerNorm, NormLayer, RMSNorm
from bulkhead.models.layers.rope import Rope
from bulkhead.models.layers.vision.attention import AxialRope, PatchAttention
from bulkhead.models.layers.vision.embedding import PatchEmbedding, StretchedGridEmbedding
from bulkhead.models.layers.vision.tower import Tower
from bulkhead_kernels.operands import Activation

_EPS = 1e-6
_MAX_TILE_TOKENS = 16_384
"""What the published processors allow."""


def _two_layers(up: str, down: str, inputs: int, inner: int, outputs: int, activation: Activation) -> MLP:
    return MLP(
        hidden_size=inputs,
        inner_size=inner,
        output_size=outputs,
        activation=activation,
        gated=False,
        up_modules=(up,),
        down_module=down,
        bias=True,
    )


def _tower(whole: Config, config: Config, text: Description, norm: type[NormLayer], mlp: MLP) -> Tower:
    """What both have. Its embedding has no bias, and it lacks a merger."""
    if not all(rope.axes for rope in text.find(Rope)):
        raise InvalidArgument(
            f"{whole.label('mrope_section')} must share RoPE's frequencies among three axes"
        )
    if config.size("out_hidden_size", 3584) != text.hidden_size:
        raise config.invalid("out_hidden_size", "the text model's hidden_size")
    config.only(config.spelling("in_channels", "in_chans"), 3)
    width, heads, patch_size = config.size("hidden_size"), config.size("num_heads"), config.size("patch_size")
    if (size := head_size(config, "hidden_size", "num_heads")) % 4:
        raise config.invalid("num_heads", "such that a head's size is a multiple of 4")
    rope = config.section("rope_parameters")
    rope.only("rope_type", "axial", "default")
    block = PreNormBlock(
        attention_norm=norm("norm1", width, _EPS),
        attention=PatchAttention(
            hidden_size=width,
            heads=heads,
            kv_heads=heads,
            head_size=size,
            scale=size**-0.5,
            qkv_modules=("attn.qkv",),
            out_module="attn.proj",
            qkv_bias=True,
            out_bias=True,
        ),
        mlp_norm=norm("norm2", width, _EPS),
        mlp=mlp,
    )
    frames = config.size("temporal_patch_size", 2)
    return Tower(
        processor="qwen2_vl",
        image_token_id=whole.size("image_token_id", least=0),
        patch_size=patch_size,
        merge_size=config.size("spatial_merge_size", 2),
        max_tile_tokens=_MAX_TILE_TOKENS,
        width=width,
        embedding=(
            PatchEmbedding(
                module="patch_embed.proj", patch_size=patch_size, size=width, bias=False, frames=frames
            ),
        ),
        blocks=(block,) * config.size("depth", most=MAX_LAYERS),
        final_layers=(),
        merger=(),
        rope=AxialRope(size, rope.number("rope_theta", 10_000)),
        prefixes=("model.visual.", "visual."),
        layer_prefix="blocks.{}.",
    )


def qwen2_5_tower(whole: Config, text: Description) -> Tower:
    """All but a few of its blocks attend within windows."""
    whole.assume(image_token_id=151_655)
    config = whole.section("vision_config")
    config.assume(
        depth=32, hidden_size=3584, num_heads=16, patch_size=14, fullatt_block_indexes=[7, 15, 23, 31]
    )
    mlp = MLP(
        hidden_size=config.size("hidden_size"),
        inner_size=config.size("intermediate_size", 3420),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        bias=True,
    )
    tower = _tower(whole, config, text, RMSNorm, mlp)
    token_size, merged = tower.patch_size * tower.merge_size, tower.width * tower.merge_size**2
    unwindowed = config.several("fullatt_block_indexes", values.integer(0))
    return replace(
        tower,
        blocks=tuple(
            replace_within(block, PatchAttention, windowed=index not in unwindowed)
            for index, block in enumerate(tower.blocks)
        ),
        window=config.size("window_size", 112, least=token_size) // token_size,
        final_layers=(RMSNorm("merger.ln_q", tower.width, _EPS),),
        merger=(_two_layers("merger.mlp.0", "merger.mlp.2", merged, merged, text.hidden_size, "gelu"),),
    )


def _qwen3_tower(whole: Config, text: Description, deepstack: tuple[int, ...]) -> Tower:
    config = whole.section("vision_config")
    config.assume(depth=27, hidden_size=1152, num_heads=16, patch_size=16)
    width, inner = config.size("hidden_size"), config.size("intermediate_size", 4304)
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
    mlp = _two_layers("mlp.linear_fc1", "mlp.linear_fc2", width, inner, width, activation)
    tower = _tower(whole, config, text, LayerNorm, mlp)
    merged, side = width * tower.merge_size**2, math.isqrt(config.size("num_position_embeddings", 2304))

    def merger(module: str) -> MLP:
        up, down = f"{module}.linear_fc1", f"{module}.linear_fc2"
        return _two_layers(up, down, merged, merged, text.hidden_size, "gelu")

    # Results are taken in the order of the blocks, whatever that of the list.
    modules = {
        block: f"deepstack_merger_list.{deepstack.index(block)}"
        for block in range(len(tower.blocks))
        if block in deepstack
    }
    return replace(
        tower,
        embedding=(
            replace_within(tower.embedding[0], PatchEmbedding, bias=True),
            StretchedGridEmbedding("pos_embed", side, width),
        ),
        final_layers=(LayerNorm("merger.norm", width, _EPS),),
        merger=(merger("merger"),),
        deepstack={
            block: (LayerNorm(f"{module}.norm", merged, _EPS), merger(module))
            for block, module in modules.items()
        },
    )


def qwen3_vl_tower(whole: Config, text: Description) -> Tower:
    whole.assume(image_token_id=151_655)
    config = whole.section("vision_config")
    config.assume(deepstack_visual_indexes=[8, 16, 24])
    return _qwen3_tower(whole, text, config.several("deepstack_visual_indexes", values.integer(0)))


def qwen3_5_tower(whole: Config, text: Description) -> Tower:
    whole.assume(image_token_id=248_056)
    return _qwen3_tower(whole, text, ())
