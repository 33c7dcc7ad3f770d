"""GLM-4.5 to 4.7. GLM-5 has latent attention, and is with DeepSeek."""

from dataclasses import replace

from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.llama import llama_like, read_attention, read_mlp, with_head_norms
from bulkhead.models.families.mixtures import read_deepseek_experts, with_prediction_layers
from bulkhead.models.layers.rope import read_rope


def glm4_moe(config: Config) -> Description:
    config.assume(
        num_key_value_heads=8, max_position_embeddings=131_072, rms_norm_eps=1e-5, partial_rotary_factor=0.5
    )
    attention = replace(read_attention(config), qkv_bias=config.flag("attention_bias", False))
    if config.flag("use_qk_norm", False):
        attention = with_head_norms(attention, config)
    rope = read_rope(config, attention.head_size, partial=True)
    dense, sparse = (
        llama_like(config, attention, mlp, rope) for mlp in (read_mlp(config), read_deepseek_experts(config))
    )
    first = config.size("first_k_dense_replace", 1, least=0)
    model = replace(sparse, layers=dense.layers[:first] + sparse.layers[first:])
    return with_prediction_layers(model, config, sparse.layers[0])


FAMILIES = {"glm4_moe": Family("Glm4Moe", glm4_moe)}
