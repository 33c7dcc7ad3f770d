"""The language model of Gemma 4."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.gemma_vision import gemma4_tower, gemma4_unified_tower
from bulkhead.models.families.llama import (
    ACTIVATIONS,
    MAX_LAYERS,
    read_attention,
    read_norm,
    sliding_layers,
    with_head_norms,
)
from bulkhead.models.families.mixtures import read_experts
from bulkhead.models.layers.attention import Attention
from bulkhead.models.layers.embedding import Embedding
from bulkhead.models.layers.gemma4_block import (
    DenseFeedForward,
    Gemma4Block,
    LearnedScalar,
    MixedFeedForward,
    RouterNorm,
)
from bulkhead.models.layers.head import LMHead
from bulkhead.models.layers.mlp import MLP
from bulkhead.models.layers.per_layer_inputs import PerLayerGate, PerLayerInputs
from bulkhead.models.layers.rope import Rope, read_rope
from bulkhead.models.layers.shared_attention import SharedCacheAttention, ValueNormAttention
from bulkhead.models.layers.weightless_norm import WeightlessRMSNorm
from bulkhead.models.loader.experts import ExpertModules
from bulkhead_kernels.operands import Activation

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "rms_norm_eps": 1e-6,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        _SLIDING: {"rope_theta": 1e4},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_UNIFIED = _DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_OTHER_MODALITIES = r"(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder)\..*"


def _activation(config: Config) -> Activation:
    return config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")


def _layer_types(config: Config) -> list[str]:
    count = config.size("num_hidden_layers", most=MAX_LAYERS)
    slides = sliding_layers(config, count, lambda index: (index + 1) % 6 != 0)
    # The last layer sees everything, whatever the file says.
    return [_SLIDING if each else _FULL for each in (*slides[:-1], False)]


def _head_shapes(config: Config, kinds: list[str]) -> list[tuple[int, int]]:
    """Each layer's KV heads and head size. Older files give the global layers', newer ones a list."""
    heads, usual = config.size("num_attention_heads"), read_attention(config)

    def shape(holder: Config, heads_key: str, size_key: str, size: int) -> tuple[int, int]:
        kv_heads = holder.size(heads_key, usual.kv_heads)
        if heads % kv_heads:
            raise holder.invalid(heads_key, "a divisor of num_attention_heads")
        return kv_heads, holder.size(size_key, size, most=4096)

    shapes = [(usual.kv_heads, usual.head_size)] * len(kinds)
    full = shape(config, "num_global_key_value_heads", "global_head_dim", 512)
    if "per_layer_config" not in config:
        full = full if config.flag("attention_k_eq_v", False) else (usual.kv_heads, full[1])
        return [full if kind == _FULL else each for kind, each in zip(kinds, shapes, strict=True)]
    listed, indices = config.section("per_layer_config"), {str(index): index for index in range(len(kinds))}
    for key in listed:
        if (index := indices.get(key.lstrip("0") or "0")) is None:
            raise config.invalid("per_layer_config", f"keyed by the numbers of layers, without {key[:60]!r}")
        changes = listed.section(key)
        shapes[index] = shape(changes, "num_key_value_heads", "head_dim", usual.head_size)
        for other in changes.unread():
            raise changes.unsupported(
                other, "only head_dim and num_key_value_heads may differ between layers"
            )
    if len(set(zip(kinds, shapes, strict=True))) > len(set(kinds)):
        raise config.invalid("per_layer_config", "the same for all layers of one type")
    return shapes


def _attention(config: Config, kind: str, shape: tuple[int, int], shared: bool) -> Attention:
    kv_heads, size = shape
    window = config.size("sliding_window")
    attention = read_attention(config, bias=config.flag("attention_bias", False))
    attention = replace(
        attention, kv_heads=kv_heads, head_size=size, scale=1.0, window=window if kind == _SLIDING else 0
    )
    if kind == _SLIDING and config.get("use_bidirectional_attention") == "vision":
        attention = replace(attention, sees_whole_images=True)
    attention, modules = with_head_norms(attention, config), attention.qkv_modules
    keys_as_values = config.flag("attention_k_eq_v", False) and kind == _FULL
    if shared:
        return attention.as_variant(
            SharedCacheAttention, qkv_modules=modules[:1], k_norm=None, cache_name=kind
        )
    return attention.as_variant(
        ValueNormAttention,
        qkv_modules=modules[:2] if keys_as_values else modules,
        v_norm=WeightlessRMSNorm("self_attn.v_norm", size, config.number("rms_norm_eps")),
        cache_name=kind,
    )


def _rope(config: Config, kind: str, head_size: int) -> Rope:
    by_kind = config.section("rope_parameters")
    if set(by_kind) - {_FULL, _SLIDING} or kind not in by_kind:
        raise config.invalid("rope_parameters", f"keyed by {_FULL} and {_SLIDING}")
    config.only("rope_scaling", because=f"set rope_parameters.{_FULL} instead")
    return read_rope(config, head_size, scaling=by_kind.section(kind))


def _feed_forward(config: Config, shared: bool) -> DenseFeedForward | MixedFeedForward:
    hidden, doubled = config.size("hidden_size"), config.flag("use_double_wide_mlp", False) and shared
    inner = config.size("intermediate_size") * (2 if doubled else 1)
    dense = DenseFeedForward(
        mlp_norm=read_norm(config, "pre_feedforward_layernorm"),
        mlp=MLP(hidden_size=hidden, inner_size=inner, activation=_activation(config)),
    )
    inner_key = config.spelling("moe_intermediate_size", "expert_intermediate_size")
    if not config.flag("enable_moe_block", False):
        for key in ("num_experts", "top_k_experts"):
            config.get(key)
        return dense
    return MixedFeedForward(
        dense=dense,
        post_dense_norm=replace(read_norm(config, "post_feedforward_layernorm_1"), buffer="dense"),
        router_norm=RouterNorm("router", hidden, config.number("rms_norm_eps"), buffer="routed"),
        experts_norm=read_norm(config, "pre_feedforward_layernorm_2"),
        experts=replace(
            read_experts(config, inner_key, activation=_activation(config)),
            modules=ExpertModules.under("experts"),
            router_module="router.proj",
            expert_scales="router.per_expert_scale",
        ),
        post_experts_norm=read_norm(config, "post_feedforward_layernorm_2"),
    )


def _block(config: Config, index: int, kind: str, shape: tuple[int, int], shared: bool) -> Gemma4Block:
    hidden = config.size("hidden_size")
    block = Gemma4Block(
        attention_norm=read_norm(config, "input_layernorm"),
        attention=_attention(config, kind, shape, shared),
        rope=_rope(config, kind, shape[1]),
        post_attention_norm=read_norm(config, "post_attention_layernorm"),
        feed_forward=_feed_forward(config, shared),
        post_feed_forward_norm=read_norm(config, "post_feedforward_layernorm"),
        scalar=LearnedScalar("layer_scalar", hidden),
    )
    if not (size := config.size("hidden_size_per_layer_input", least=0)):
        return block
    return replace(
        block,
        per_layer_gate=PerLayerGate(
            hidden_size=hidden, size=size, index=index, activation=_activation(config)
        ),
        post_per_layer_norm=read_norm(config, "post_per_layer_input_norm"),
    )


def _per_layer_inputs(config: Config, layers: int) -> PerLayerInputs | None:
    size = config.size("hidden_size_per_layer_input", least=0)
    vocab_size = config.size("vocab_size_per_layer_input", 262_144, least=1 if size else 0)
    if not size:
        return None
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps")
    pad = config.get("pad_token_id")
    return PerLayerInputs(
        hidden_size=hidden,
        vocab_size=vocab_size,
        layers=layers,
        size=size,
        eps=eps,
        pad_token_id=pad if isinstance(pad, int) else 0,
    )


def _first_shared_cache(config: Config, kinds: list[str], storing: int) -> int:
    """The first layer whose cache others read. Each reads that of the last storing layer of its type."""
    last_of = {kind: index for index, kind in enumerate(kinds[:storing])}
    if set(kinds) - set(last_of):
        raise config.invalid("num_kv_shared_layers", "such that a layer of each type has keys of its own")
    return min((last_of[kind] for kind in kinds[storing:]), default=len(kinds) - 1)


def _unused(sharing: range) -> str:
    """Published files have keys and values for layers that share them. Our cache needs no stored scales."""
    scales = r".*\.self_attn\.([kv]_proj\.)?[kv]_scale"
    shared = rf".*\blayers\.({'|'.join(map(str, sharing))})\.self_attn\.[kv]_(proj|norm)\..*"
    return "|".join([_OTHER_MODALITIES, scales, shared])


def gemma4_text(config: Config, defaults: Mapping[str, object] = _DEFAULTS) -> Description:
    # Here null is a value, which turns the unified models' default off.
    config.assume(**{**defaults, **dict.fromkeys({"use_bidirectional_attention"} & set(config))})
    # With "vision", only the tokens of an image see later ones.
    config.only("use_bidirectional_attention", "vision", False)
    kinds = _layer_types(config)
    count, vocab_size, hidden = len(kinds), config.size("vocab_size"), config.size("hidden_size")
    storing = count - config.size("num_kv_shared_layers", 0, least=0, most=count)
    return Description(
        embedding=Embedding(vocab_size=vocab_size, size=hidden, scale=hidden**0.5),
        per_layer_inputs=_per_layer_inputs(config, count),
        layers=tuple(
            _block(config, index, kinds[index], shape, shared=index >= storing)
            for index, shape in enumerate(_head_shapes(config, kinds))
        ),
        stage_starts=tuple(range(_first_shared_cache(config, kinds, storing) + 1)),
        final_layers=(read_norm(config, "norm"),),
        head=LMHead(
            vocab_size=vocab_size,
            size=hidden,
            tied=config.flag("tie_word_embeddings", True),
            soft_cap=config.limit("final_logit_softcapping"),
        ),
        hidden_size=hidden,
        max_model_len=config.size("max_position_embeddings"),
        overflows_float16=True,
        prefixes=("model.", "model.language_model."),
        other_spelling=("layers.{}.experts.", "layers.{}.moe.experts."),  # As some quantizers save them.
        unused=_unused(range(storing, count)),
    )


def gemma4(config: Config, defaults: Mapping[str, object] = _DEFAULTS) -> Description:
    """A checkpoint that also sees images. Its part for sound is left on disk."""
    return replace(gemma4_text(config, defaults), prefixes=("model.language_model.", "language_model."))


FAMILIES = {
    "gemma4": Family("Gemma4", gemma4, "text_config", gemma4_tower),
    "gemma4_text": Family("Gemma4", gemma4_text),
    "gemma4_unified": Family(
        "Gemma4Unified", partial(gemma4, defaults=_UNIFIED), "text_config", gemma4_unified_tower
    ),
    "gemma4_unified_text": Family("Gemma4Unified", partial(gemma4_text, defaults=_UNIFIED)),
}
