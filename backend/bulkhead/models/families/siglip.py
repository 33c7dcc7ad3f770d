"""SigLIP, the vision tower of SmolVLM and of Gemma 3."""

from bulkhead.ipc.vision import Processor
from bulkhead.models.config import Config
from bulkhead.models.families.llama import ACTIVATIONS, MAX_LAYERS, head_size
from bulkhead.models.layers.blocks import PreNormBlock
from bulkhead.models.layers.mlp import MLP
from bulkhead.models.layers.norm import LayerNorm
from bulkhead.models.layers.vision.attention import PatchAttention
from bulkhead.models.layers.vision.embedding import GridEmbedding, PatchEmbedding
from bulkhead.models.layers.vision.tower import Tower


def siglip(config: Config, processor: Processor, image_token_id: int, merge_size: int) -> Tower:
    """From `vision_config`, whose sizes the caller has given defaults. It adds the merger and prefixes."""
    config.only("num_channels", 3)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    size, eps = head_size(config, "hidden_size", "num_attention_heads"), config.number("layer_norm_eps", 1e-6)
    tile_size, patch_size = config.size("image_size", most=4096), config.size("patch_size")
    side = tile_size // patch_size
    if not side or side % merge_size:
        raise config.invalid("image_size", f"room for a multiple of {merge_size} patches")
    block = PreNormBlock(
        attention_norm=LayerNorm("layer_norm1", width, eps),
        attention=PatchAttention(
            hidden_size=width,
            heads=heads,
            kv_heads=heads,
            head_size=size,
            scale=size**-0.5,
            out_module="self_attn.out_proj",
            qkv_bias=True,
            out_bias=True,
        ),
        mlp_norm=LayerNorm("layer_norm2", width, eps),
        mlp=MLP(
            hidden_size=width,
            inner_size=config.size("intermediate_size"),
            activation=config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
            gated=False,
            up_modules=("mlp.fc1",),
            down_module="mlp.fc2",
            bias=True,
        ),
    )
    return Tower(
        processor=processor,
        image_token_id=image_token_id,
        patch_size=patch_size,
        merge_size=merge_size,
        tile_size=tile_size,
        max_tile_tokens=(side // merge_size) ** 2,
        width=width,
        embedding=(
            PatchEmbedding(module="embeddings.patch_embedding", patch_size=patch_size, size=width),
            GridEmbedding("embeddings.position_embedding", side, width),
        ),
        blocks=(block,) * config.size("num_hidden_layers", most=MAX_LAYERS),
        final_layers=(LayerNorm("post_layernorm", width, eps),),
        merger=(),
        prefixes=(),
        layer_prefix="encoder.layers.{}.",
        unused=r".*\.(position_ids|head\..*)",
    )
