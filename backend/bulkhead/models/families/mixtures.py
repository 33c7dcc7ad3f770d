"""Mixtures of experts: Mixtral and Qwen3-MoE."""

from dataclasses import replace
from functools import partial

from bulkhead import values
from bulkhead.models.config import Config
from bulkhead.models.description import Description, Experts, Names
from bulkhead.models.families.llama import llama_like, with_attention_bias, with_window
from bulkhead.models.families.qwen import QWEN3_NAMES, qwen_window
from bulkhead.models.rope import read_rope

_MIXTRAL_NAMES = Names(
    router="block_sparse_moe.gate",
    expert_up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    expert_down="block_sparse_moe.experts.{}.w2",
)


def _experts(config: Config, inner_key: str, renormalize: bool) -> Experts:
    count = config.size(config.spelling("num_local_experts", "num_experts"), most=4096)
    top_k = config.size("num_experts_per_tok", most=count)
    return Experts(count=count, top_k=top_k, inner_size=config.size(inner_key), renormalize=renormalize)


def mixtral(config: Config) -> Description:
    config.assume(num_key_value_heads=8, max_position_embeddings=131_072, rms_norm_eps=1e-5)
    model = llama_like(config, partial(read_rope, theta=1e6))
    model = with_window(model, config, config.limit("sliding_window"))
    experts = _experts(config, "intermediate_size", renormalize=True)
    layers = tuple(replace(layer, experts=experts) for layer in model.layers)
    return replace(model, names=_MIXTRAL_NAMES, layers=layers)


def qwen3_moe(config: Config) -> Description:
    config.assume(num_key_value_heads=4, max_position_embeddings=32_768)
    model = with_window(with_attention_bias(llama_like(config), config), config, qwen_window(config))
    experts = _experts(config, "moe_intermediate_size", config.flag("norm_topk_prob", False))
    step = config.size("decoder_sparse_step", 1)
    dense = config.several("mlp_only_layers", values.integer(0))
    layers = tuple(
        layer if index in dense or (index + 1) % step else replace(layer, experts=experts)
        for index, layer in enumerate(model.layers)
    )
    # Published files carry this key of the dense Qwen models, and the mixture has no use for it.
    config.get("max_window_layers")
    return replace(model, names=QWEN3_NAMES, layers=layers)
