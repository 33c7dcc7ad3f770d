"""Llama, which most families vary, and its nearest relatives: Mistral and Phi-3."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from bulkhead import values
from bulkhead.models.config import Config
from bulkhead.models.description import Description, Layer, Names
from bulkhead.models.rope import SCALINGS, Rope, read_rope
from bulkhead_kernels.operands import Activation

MOST_LAYERS = 4096
ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def head_size(config: Config, hidden_key: str, heads_key: str) -> int:
    size, rest = divmod(config.size(hidden_key), config.size(heads_key))
    if rest:
        raise config.invalid(heads_key, f"a divisor of {hidden_key}")
    return size


def llama_like(config: Config, rope: Callable[[Config, int, int], Rope] = read_rope) -> Description:
    """RMS norms, RoPE, grouped queries and a gated MLP, with no biases."""
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", "a divisor of num_attention_heads")
    if "head_dim" in config:
        size = config.size("head_dim", most=4096)
    else:
        size = head_size(config, "hidden_size", "num_attention_heads")
    rotation = rope(config, size, config.size("max_position_embeddings", 2048))
    return Description(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        inner_size=config.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        layers=(Layer(scale=size**-0.5, rope=rotation),) * config.size("num_hidden_layers", most=MOST_LAYERS),
        max_model_len=rotation.reach,
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", False),
    )


def sliding_layers(config: Config, count: int, usual: Callable[[int], bool]) -> list[bool]:
    """Which layers have a window: those that `layer_types` names, or in older files the `usual` ones."""
    if "layer_types" not in config:
        return [usual(index) for index in range(count)]
    kinds = config.several("layer_types", values.one_of("full_attention", "sliding_attention"), count)
    return [kind == "sliding_attention" for kind in kinds]


def with_window(
    model: Description, config: Config, window: float, usual: Callable[[int], bool] = lambda index: True
) -> Description:
    sliding = sliding_layers(config, len(model.layers), usual)
    pairs = zip(model.layers, sliding, strict=True)
    return replace(
        model, layers=tuple(replace(layer, window=int(window) * slides) for layer, slides in pairs)
    )


def with_attention_bias(model: Description, config: Config) -> Description:
    bias = config.flag("attention_bias", False)
    return replace(model, qkv_bias=bias, attention_out_bias=bias)


def llama(config: Config) -> Description:
    return replace(with_attention_bias(llama_like(config), config), mlp_bias=config.flag("mlp_bias", False))


def mistral(config: Config) -> Description:
    config.assume(num_key_value_heads=8, max_position_embeddings=131_072)
    return with_window(llama_like(config), config, config.limit("sliding_window", 4096))


def phi3(config: Config) -> Description:
    config.assume(max_position_embeddings=4096, rms_norm_eps=1e-5)
    # Early files call LongRoPE by two other names.
    scalings = {"default": SCALINGS["default"]} | dict.fromkeys(
        ("longrope", "su", "yarn"), SCALINGS["longrope"]
    )
    model = llama_like(config, lambda *sizes: read_rope(*sizes, scalings=scalings, partial=True))
    return replace(
        with_window(model, config, config.limit("sliding_window")),
        names=Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)),
    )
