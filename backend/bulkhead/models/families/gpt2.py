"""GPT-2 and OPT: learned positions, layer norms, biases everywhere and a plain MLP."""

from bulkhead.models.config import Config
from bulkhead.models.description import Description, Layer, Names
from bulkhead.models.families.llama import ACTIVATIONS, MOST_LAYERS, head_size

_GPT2_NAMES = Names(
    prefixes=("transformer.",),
    tokens="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    transposed=True,
    unused=r".*\.attn\.(masked_)?bias",
)


def gpt2(config: Config) -> Description:
    config.only("add_cross_attention", False)
    # This only asks for attention in float32, which the kernels always give.
    config.get("reorder_and_upcast_attn")
    hidden_key, heads_key = (
        config.spelling("n_embd", "hidden_size"),
        config.spelling("n_head", "num_attention_heads"),
    )
    size = head_size(config, hidden_key, heads_key)
    scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    depth = config.size(config.spelling("n_layer", "num_hidden_layers"), most=MOST_LAYERS)
    length = config.size(config.spelling("n_positions", "max_position_embeddings", "n_ctx"), 1024)
    return Description(
        names=_GPT2_NAMES,
        vocab_size=config.size("vocab_size", 50257),
        hidden_size=config.size(hidden_key),
        inner_size=config.size("n_inner", 4 * config.size(hidden_key)),
        heads=config.size(heads_key),
        kv_heads=config.size(heads_key),
        head_size=size,
        layers=tuple(Layer(scale=scale / (index + 1 if by_depth else 1)) for index in range(depth)),
        max_model_len=length,
        learned_positions=range(length),
        activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
        gated=False,
        tied=config.flag("tie_word_embeddings", True),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        layer_norm=True,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
    )


def opt(config: Config) -> Description:
    config.only("layer_norm_elementwise_affine", True)
    hidden, length = config.size("hidden_size"), config.size("max_position_embeddings", 2048)
    embedding_size = config.size("word_embed_proj_dim", hidden)
    size = head_size(config, "hidden_size", "num_attention_heads")
    norm_first, bias = config.flag("do_layer_norm_before", True), config.flag("enable_bias", True)
    final_norm = not config.flag("_remove_final_layer_norm", False) and norm_first
    return Description(
        names=Names(
            prefixes=("model.decoder.", "decoder."),
            positions="embed_positions",
            project_in="project_in" if embedding_size != hidden else None,
            project_out="project_out" if embedding_size != hidden else None,
            final_norm="final_layer_norm" if final_norm else None,
            attention_norm="self_attn_layer_norm",
            attention_out="self_attn.out_proj",
            mlp_norm="final_layer_norm",
            up=("fc1",),
            down="fc2",
            unused=r".*decoder\.version",
        ),
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        embedding_size=embedding_size,
        inner_size=config.size("ffn_dim"),
        heads=hidden // size,
        kv_heads=hidden // size,
        head_size=size,
        layers=(Layer(scale=size**-0.5),) * config.size("num_hidden_layers", most=MOST_LAYERS),
        max_model_len=length,
        learned_positions=range(2, length + 2),
        activation=config.choice("activation_function", ACTIVATIONS, "relu"),
        gated=False,
        tied=config.flag("tie_word_embeddings", True),
        qkv_bias=bias,
        attention_out_bias=bias,
        mlp_bias=bias,
        layer_norm=True,
        norm_eps=1e-5,
        norm_first=norm_first,
    )
