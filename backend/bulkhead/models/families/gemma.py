"""Gemma 2, and the text side of Gemma 3."""

from collections.abc import Callable
from dataclasses import replace

from bulkhead.models.config import Config
from bulkhead.models.description import Description, Names
from bulkhead.models.families.llama import (
    ACTIVATIONS,
    llama_like,
    sliding_layers,
    with_attention_bias,
    with_window,
)
from bulkhead.models.rope import Rope, read_rope

_NAMES = Names(
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    down_norm="post_feedforward_layernorm",
)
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


def _gemma(model: Description, config: Config, usual: Callable[[int], bool]) -> Description:
    model = with_window(
        with_attention_bias(model, config), config, config.limit("sliding_window", 4096), usual
    )
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return replace(
        model,
        names=_NAMES,
        layers=tuple(replace(layer, scale=scale) for layer in model.layers),
        activation=config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        norm_offset=1.0,
        overflows_float16=True,
        embedding_scale=model.hidden_size**0.5,
    )


def gemma2(config: Config) -> Description:
    config.assume(**_DEFAULTS | {"vocab_size": 256_000, "max_position_embeddings": 8192})
    return replace(
        _gemma(llama_like(config), config, lambda index: index % 2 == 0),
        attention_cap=config.limit("attn_logit_softcapping", 50),
        logit_cap=config.limit("final_logit_softcapping", 30),
    )


def gemma3_text(config: Config) -> Description:
    config.assume(**_DEFAULTS)
    config.only("attn_logit_softcapping", because="Gemma 3 does not cap its attention scores")
    by_kind = config.section("rope_parameters")
    for kind in set(by_kind) - {"full_attention", "sliding_attention"}:
        raise config.invalid("rope_parameters", f"keyed by the type of layer, without {kind[:60]!r}")

    def far(config: Config, size: int, length: int) -> Rope:
        full = by_kind.section("full_attention")
        scaling = config.section("rope_scaling") if "rope_scaling" in config else full
        return read_rope(config, size, length, full.number("rope_theta", 1e6), scaling=scaling)

    def usual(index: int) -> bool:
        return (index + 1) % period != 0

    period = config.size(config.spelling("sliding_window_pattern", "_sliding_window_pattern"), 6)
    model = _gemma(llama_like(config, far), config, usual)
    # Unlike other families', this length already counts the scaling.
    length = config.size("max_position_embeddings")
    near_scaling = by_kind.section("sliding_attention")
    near = read_rope(config, model.head_size, length, scaling=near_scaling, theta_key="rope_local_base_freq")
    pairs = zip(model.layers, sliding_layers(config, len(model.layers), usual), strict=True)
    return replace(
        model,
        names=replace(_NAMES, head_norms=("self_attn.q_norm", "self_attn.k_norm")),
        layers=tuple(replace(layer, rope=near) if slides else layer for layer, slides in pairs),
        max_model_len=length,
        logit_cap=config.limit("final_logit_softcapping"),
    )


def gemma3(config: Config) -> Description:
    """A checkpoint that also sees images. Its vision tower is left on disk."""
    model = gemma3_text(config)
    names = replace(
        model.names,
        prefixes=("model.language_model.", "language_model.model.", "language_model."),
        unused=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
    )
    return replace(model, names=names)
