"""MiniMax-M2: sigmoid routing, and norms over all heads of the queries and of the keys."""

from dataclasses import replace

from bulkhead import values
from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.llama import llama_like, read_attention, read_norm
from bulkhead.models.families.mixtures import read_experts, with_prediction_layers
from bulkhead.models.layers.rope import read_rope
from bulkhead.models.layers.wide_norm_attention import WideNormAttention
from bulkhead.models.loader.experts import ExpertModules
from bulkhead_kernels.interface.experts import Routing

# Published files spell out what the architecture fixes.
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "use_routing_bias": True,
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
}
_WITHOUT_EFFECT = """use_mtp mtp_transformer_layers mlp_intermediate_size shared_moe_mode
    layernorm_full_attention_beta layernorm_linear_attention_beta layernorm_mlp_beta""".split()  # noqa: SIM905


def minimax_m2(config: Config) -> Description:
    config.assume(head_dim=128, num_key_value_heads=8, max_position_embeddings=196_608)
    for key, value in _FIXED.items():
        config.only(key, value)
    config.only("sliding_window")
    if set(config.several("attn_type_list", values.integer(0))) - {1}:
        raise config.unsupported("attn_type_list", "every layer must have full attention, which is 1")
    for key in _WITHOUT_EFFECT:
        config.get(key)

    plain = read_attention(config)
    attention = plain.as_variant(
        WideNormAttention,
        q_norm=read_norm(config, "self_attn.q_norm", plain.heads * plain.head_size),
        k_norm=read_norm(config, "self_attn.k_norm", plain.kv_heads * plain.head_size),
    )
    experts = replace(
        read_experts(config, "intermediate_size"),
        routing=Routing("sigmoid"),
        router_module="block_sparse_moe.gate",
        correction="block_sparse_moe.e_score_correction_bias",
        modules=ExpertModules.under("block_sparse_moe.experts", ("w1", "w3"), "w2"),
    )
    # Half an element more, so that rounding down gives the same number back.
    config.assume(partial_rotary_factor=(config.size("rotary_dim", plain.head_size) + 0.5) / plain.head_size)
    rope = read_rope(config, plain.head_size, theta=5e6, partial=True)
    return with_prediction_layers(llama_like(config, attention, experts, rope), config)


FAMILIES = {"minimax_m2": Family("MiniMaxM2", minimax_m2)}
