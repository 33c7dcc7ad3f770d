"""BERT and RoBERTa, of which XLM-RoBERTa and CamemBERT are other names: encoders with norms after."""

from dataclasses import replace

from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import ENCODER_ENDINGS, Family
from bulkhead.models.families.llama import ACTIVATIONS, MAX_LAYERS, head_size
from bulkhead.models.layers.blocks import PostNormBlock
from bulkhead.models.layers.encoder import EncoderAttention, EncoderEmbedding
from bulkhead.models.layers.head import LMHead
from bulkhead.models.layers.mlp import MLP
from bulkhead.models.layers.norm import LayerNorm
from bulkhead.models.layers.pooled import OUTSIDE, ClassificationHead, Dense


def _encoder(config: Config, prefix: str, padding_id: int | None) -> Description:
    config.only("is_decoder", False)
    config.get("tie_word_embeddings")
    config.only("position_embedding_type", "absolute")
    hidden, eps = config.size("hidden_size", 768), config.number("layer_norm_eps", 1e-12)
    heads, size = config.size("num_attention_heads"), head_size(config, "hidden_size", "num_attention_heads")
    block = PostNormBlock(
        attention=EncoderAttention(
            hidden_size=hidden,
            heads=heads,
            kv_heads=heads,
            head_size=size,
            scale=size**-0.5,
            qkv_modules=("attention.self.query", "attention.self.key", "attention.self.value"),
            out_module="attention.output.dense",
            qkv_bias=True,
            out_bias=True,
        ),
        attention_norm=LayerNorm("attention.output.LayerNorm", hidden, eps),
        mlp=MLP(
            hidden_size=hidden,
            inner_size=config.size("intermediate_size", 3072),
            activation=config.choice("hidden_act", ACTIVATIONS, "gelu"),
            gated=False,
            up_modules=("intermediate.dense",),
            down_module="output.dense",
            bias=True,
        ),
        mlp_norm=LayerNorm("output.LayerNorm", hidden, eps),
    )
    vocab_size, reserved = config.size("vocab_size"), 0 if padding_id is None else padding_id + 1
    positions = config.size("max_position_embeddings", 512, least=reserved + 1)
    return Description(
        embedding=EncoderEmbedding(
            vocab_size=vocab_size,
            size=hidden,
            module="embeddings.word_embeddings",
            norm=LayerNorm("embeddings.LayerNorm", hidden, eps),
            num_positions=positions,
            num_token_types=config.size("type_vocab_size", 2),
            padding_id=padding_id,
        ),
        layers=(block,) * config.size("num_hidden_layers", most=MAX_LAYERS),
        final_layers=(),
        head=LMHead(vocab_size=vocab_size, size=hidden),
        generates=False,
        hidden_size=hidden,
        max_model_len=positions - reserved,
        prefixes=(prefix,),
        layer_prefix="encoder.layer.{}.",
        unused=r"(.*\.)?(embeddings\.(position|token_type)_ids|pooler\..*)|(cls|lm_head|classifier)\..*",
    )


def bert(config: Config) -> Description:
    # Google's first checkpoints describe their pooler in these, and no code ever read them.
    for key in config:
        if key.startswith("pooler_") or key == "directionality":
            config.get(key)
    return _encoder(config, "bert.", None)


def roberta(config: Config) -> Description:
    return _encoder(config, "roberta.", config.size("pad_token_id", 1, least=0))


def _bert_head(config: Config, size: int, labels: int) -> ClassificationHead:
    pooler = Dense("pooler.dense", size, size, activation="tanh")
    return ClassificationHead("cls", (pooler, Dense(f"{OUTSIDE}classifier", size, labels)))


def _roberta_head(config: Config, size: int, labels: int) -> ClassificationHead:
    dense = Dense(f"{OUTSIDE}classifier.dense", size, size, activation="tanh")
    return ClassificationHead("cls", (dense, Dense(f"{OUTSIDE}classifier.out_proj", size, labels)))


_ROBERTA = Family("Roberta", roberta, endings=ENCODER_ENDINGS, classifier=_roberta_head)
FAMILIES = {
    "bert": Family("Bert", bert, endings=ENCODER_ENDINGS, classifier=_bert_head),
    "camembert": replace(_ROBERTA, stem="Camembert"),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, stem="(XLM)?Roberta"),
}
