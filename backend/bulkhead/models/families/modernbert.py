"""ModernBERT: an encoder with norms before, RoPE, a gated MLP, and local attention in most layers."""

from dataclasses import replace

from bulkhead import values
from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import ENCODER_ENDINGS, Family
from bulkhead.models.families.llama import ACTIVATIONS, MAX_LAYERS, head_size
from bulkhead.models.layers.blocks import PreNormBlock
from bulkhead.models.layers.encoder import BiaslessLayerNorm, EncoderAttention, EncoderEmbedding, NoNorm
from bulkhead.models.layers.head import LMHead
from bulkhead.models.layers.mlp import MLP
from bulkhead.models.layers.norm import LayerNorm, NormLayer
from bulkhead.models.layers.pooled import OUTSIDE, ClassificationHead, Dense
from bulkhead.models.layers.rope import Rope, read_rope

# Published files have these, for a head that is not in use or for no code at all.
_UNUSED_KEYS = """classifier_activation classifier_bias classifier_pooling decoder_bias layer_norm_eps
    deterministic_flash_attn initializer_cutoff_factor position_embedding_type reference_compile
    repad_logits_with_grad sparse_prediction sparse_pred_ignore_index tie_word_embeddings"""


def _norm(config: Config, module: str) -> NormLayer:
    kind = LayerNorm if config.flag("norm_bias", False) else BiaslessLayerNorm
    return kind(module, config.size("hidden_size"), config.number("norm_eps", 1e-5))


def _rope(config: Config, size: int, layer_type: str, theta_key: str, theta: float) -> Rope:
    own = config.section("rope_parameters").section(layer_type)
    scaling = config.section("rope_scaling") if "rope_scaling" in config else own
    return read_rope(config, size, own.number("rope_theta", theta), scaling=scaling, theta_key=theta_key)


def _local_layers(config: Config) -> list[bool]:
    count, every = (
        config.size("num_hidden_layers", most=MAX_LAYERS),
        config.size("global_attn_every_n_layers", 3),
    )
    if "layer_types" not in config:
        return [index % every > 0 for index in range(count)]
    kinds = config.several("layer_types", values.one_of("full_attention", "sliding_attention"), count)
    return [kind == "sliding_attention" for kind in kinds]


def modernbert(config: Config) -> Description:
    config.assume(max_position_embeddings=8192)
    for key in _UNUSED_KEYS.split():
        config.get(key)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    size, bias = head_size(config, "hidden_size", "num_attention_heads"), config.flag("attention_bias", False)
    attention = EncoderAttention(
        hidden_size=hidden,
        heads=heads,
        kv_heads=heads,
        head_size=size,
        scale=size**-0.5,
        qkv_modules=("attn.Wqkv",),
        out_module="attn.Wo",
        qkv_bias=bias,
        out_bias=bias,
    )
    full = PreNormBlock(
        attention_norm=_norm(config, "attn_norm"),
        attention=attention,
        rope=_rope(config, size, "full_attention", "global_rope_theta", 160_000.0),
        mlp_norm=_norm(config, "mlp_norm"),
        mlp=MLP(
            hidden_size=hidden,
            inner_size=config.size("intermediate_size"),
            activation=config.choice("hidden_activation", ACTIVATIONS, "gelu"),
            up_modules=("mlp.Wi",),
            down_module="mlp.Wo",
            bias=config.flag("mlp_bias", False),
        ),
    )
    local = replace(
        full,
        attention=replace(attention, reach=config.size("local_attention", 128) // 2),
        rope=_rope(config, size, "sliding_attention", "local_rope_theta", 10_000.0),
    )
    first, *others = [local if is_local else full for is_local in _local_layers(config)]
    vocab_size = config.size("vocab_size")
    return Description(
        embedding=EncoderEmbedding(
            vocab_size=vocab_size,
            size=hidden,
            module="embeddings.tok_embeddings",
            norm=replace(_norm(config, "embeddings.norm"), buffer="residual"),
        ),
        layers=(replace(first, attention_norm=NoNorm("", hidden, 0)), *others),
        final_layers=(_norm(config, "final_norm"),),
        head=LMHead(vocab_size=vocab_size, size=hidden),
        generates=False,
        hidden_size=hidden,
        max_model_len=config.size("max_position_embeddings"),
        unused=r"(head|decoder|classifier)\..*",
    )


def _head(config: Config, size: int, labels: int) -> ClassificationHead:
    dense = Dense(
        f"{OUTSIDE}head.dense",
        size,
        size,
        config.flag("classifier_bias", False),
        config.choice("classifier_activation", ACTIVATIONS, "gelu"),
        norm=_norm(config, f"{OUTSIDE}head.norm"),
    )
    takes_mean = config.choice("classifier_pooling", {"cls": False, "mean": True}, "cls")
    layers = (dense, Dense(f"{OUTSIDE}classifier", size, labels))
    return ClassificationHead("mean" if takes_mean else "cls", layers)


FAMILIES = {"modernbert": Family("ModernBert", modernbert, endings=ENCODER_ENDINGS, classifier=_head)}
