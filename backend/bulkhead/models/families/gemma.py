"""Gemma 2, and the language model of Gemma 3."""

from collections.abc import Callable
from dataclasses import replace

from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.gemma_vision import gemma3_tower
from bulkhead.models.families.llama import (
    ACTIVATIONS,
    read_attention,
    read_mlp,
    read_norm,
    sliding_layers,
    stack_of,
    with_head_norms,
    with_window,
)
from bulkhead.models.layers.attention import Attention
from bulkhead.models.layers.base import replace_within
from bulkhead.models.layers.blocks import Block, SandwichNormBlock
from bulkhead.models.layers.norm import RMSNorm
from bulkhead.models.layers.rope import Rope, read_rope

# The files of the larger Gemma 3 models leave out whatever has its default value.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


def _read_attention(config: Config) -> Attention:
    attention = read_attention(config, bias=config.flag("attention_bias", False))
    return replace(attention, scale=config.number("query_pre_attn_scalar", 256) ** -0.5)


def _gemma(
    config: Config, attention: Attention, rope: Rope, slides: Callable[[int], bool], logit_cap: float
) -> Description:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    block = SandwichNormBlock(
        attention_norm=read_norm(config, "input_layernorm"),
        attention=attention,
        rope=rope,
        post_attention_norm=read_norm(config, "post_attention_layernorm"),
        mlp_norm=read_norm(config, "pre_feedforward_layernorm"),
        mlp=replace(read_mlp(config), activation=activation),
        post_mlp_norm=read_norm(config, "post_feedforward_layernorm"),
    )
    # Every norm's weight is stored less one.
    model = stack_of(replace_within(block, RMSNorm, offset=1.0), config)
    return replace(
        with_window(model, config, config.limit("sliding_window", 4096), slides),
        embedding=replace(model.embedding, scale=model.hidden_size**0.5),
        final_layers=(replace(read_norm(config, "norm"), offset=1.0),),
        head=replace(model.head, soft_cap=logit_cap),
        overflows_float16=True,
    )


def gemma2(config: Config) -> Description:
    config.assume(**_DEFAULTS | {"vocab_size": 256_000, "max_position_embeddings": 8192})
    attention = replace(_read_attention(config), soft_cap=config.limit("attn_logit_softcapping", 50))
    rope, logit_cap = read_rope(config, attention.head_size), config.limit("final_logit_softcapping", 30)
    return _gemma(config, attention, rope, lambda index: index % 2 == 0, logit_cap)


def _read_gemma3_ropes(config: Config, head_size: int) -> tuple[Rope, Rope]:
    """Of the layers that see everything, and of those with a window."""
    by_kind = config.section("rope_parameters")
    for kind in set(by_kind) - {"full_attention", "sliding_attention"}:
        raise config.invalid("rope_parameters", f"keyed by the type of layer, without {kind[:60]!r}")
    full, sliding = by_kind.section("full_attention"), by_kind.section("sliding_attention")
    scaling = config.section("rope_scaling") if "rope_scaling" in config else full
    return (
        read_rope(config, head_size, full.number("rope_theta", 1e6), scaling=scaling),
        read_rope(config, head_size, scaling=sliding, theta_key="rope_local_base_freq"),
    )


def gemma3_text(config: Config) -> Description:
    config.assume(**_DEFAULTS)
    config.only("attn_logit_softcapping", because="Gemma 3 does not cap its attention scores")
    attention = replace(with_head_norms(_read_attention(config), config), sees_whole_images=True)
    global_rope, local_rope = _read_gemma3_ropes(config, attention.head_size)
    period = config.size(config.spelling("sliding_window_pattern", "_sliding_window_pattern"), 6)

    def usual(index: int) -> bool:
        return (index + 1) % period != 0

    model = _gemma(config, attention, global_rope, usual, config.limit("final_logit_softcapping"))
    layers = tuple(
        replace_within(layer, Block, rope=local_rope) if slides else layer
        for layer, slides in zip(model.layers, sliding_layers(config, len(model.layers), usual), strict=True)
    )
    # Unlike other families', this length already counts the scaling.
    return replace(model, layers=layers, max_model_len=config.size("max_position_embeddings"))


def gemma3(config: Config) -> Description:
    """A checkpoint that also sees images."""
    return replace(
        gemma3_text(config),
        prefixes=("model.language_model.", "language_model.model.", "language_model."),
        unused=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
    )


FAMILIES = {
    "gemma2": Family("Gemma2", gemma2),
    "gemma3": Family("Gemma3", gemma3, "text_config", gemma3_tower),
    "gemma3_text": Family("Gemma3", gemma3_text),
}
