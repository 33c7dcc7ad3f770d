"""Qwen2 and 2.5, which share a `model_type`, and Qwen3."""

from dataclasses import replace

from bulkhead.models.config import Config
from bulkhead.models.description import Description, Names
from bulkhead.models.families.llama import llama_like, with_attention_bias, with_window

QWEN3_NAMES = Names(head_norms=("self_attn.q_norm", "self_attn.k_norm"))


def qwen_window(config: Config) -> float:
    return config.limit("sliding_window", 4096) * config.flag("use_sliding_window", False)


def _qwen(config: Config) -> Description:
    config.assume(max_position_embeddings=32_768)
    full_layers = config.size("max_window_layers", 28, least=0)
    return with_window(llama_like(config), config, qwen_window(config), lambda index: index >= full_layers)


def qwen2(config: Config) -> Description:
    return replace(_qwen(config), qkv_bias=True)


def qwen3(config: Config) -> Description:
    config.assume(head_dim=128)
    return replace(with_attention_bias(_qwen(config), config), names=QWEN3_NAMES)
