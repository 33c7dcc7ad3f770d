"""Models with latent attention: DeepSeek V2 to V3.2, Kimi K2 and K2.5, GLM-4.7-Flash and GLM-5."""

import math
from dataclasses import replace

from bulkhead import values
from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.llama import read_mlp, read_norm, stack_of
from bulkhead.models.families.mixtures import read_deepseek_experts, with_prediction_layers
from bulkhead.models.layers.base import replace_within
from bulkhead.models.layers.blocks import PreNormBlock
from bulkhead.models.layers.indexer import Indexer, SharedSelection
from bulkhead.models.layers.latent_attention import LatentAttention
from bulkhead.models.layers.rope import read_rope

_V3 = {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_GLM = {"max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "qk_nope_head_dim": 192, "v_head_dim": 256}
_WITHOUT_EFFECT = ("head_dim", "qk_head_dim", "num_mtp_layers", "index_share_for_mtp_iteration")
"""Sizes that follow from others, and options of multi-token prediction."""


def _softmax_gain(config: Config) -> float:
    """These models apply YaRN's correction to the whole of each score, and not only to its rotated part."""
    scaling = config.section(config.spelling("rope_scaling", "rope_parameters"))
    weight = scaling.limit("mscale_all_dim")
    return (1 + 0.1 * weight * math.log(max(scaling.number("factor"), 1))) ** 2 if weight else 1.0


def _read_attention(config: Config, usual_query_rank: int) -> LatentAttention:
    heads = config.size("num_attention_heads")
    config.only("num_key_value_heads", heads, because="latent attention has a key for each head")
    key_size, rope_size = config.size("qk_nope_head_dim", 128), config.size("qk_rope_head_dim", 64, most=256)
    if rope_size % 2:
        raise config.invalid("qk_rope_head_dim", "even")
    has_query_latent = config.limit("q_lora_rank", usual_query_rank)
    return LatentAttention(
        hidden_size=config.size("hidden_size"),
        heads=heads,
        query_rank=config.size("q_lora_rank", usual_query_rank) if has_query_latent else 0,
        latent_size=config.size("kv_lora_rank", 512, most=512),
        key_size=key_size,
        rope_size=rope_size,
        value_size=config.size("v_head_dim", 128),
        scale=(key_size + rope_size) ** -0.5 * _softmax_gain(config),
        interleaved=config.flag("rope_interleave", True),
        bias=config.flag("attention_bias", False),
    )


def _has_experts(config: Config, count: int) -> list[bool]:
    first, step = config.size("first_k_dense_replace", 0, least=0), config.size("moe_layer_freq", 1)
    if "mlp_layer_types" in config:
        kinds = config.several("mlp_layer_types", values.one_of("dense", "sparse"), count)
        return [kind == "sparse" for kind in kinds]
    return [index >= first and index % step == 0 for index in range(count)]


def _latent_model(config: Config, usual_query_rank: int = 1536) -> Description:
    attention = _read_attention(config, usual_query_rank)
    config.only("mlp_bias", False)
    config.only("moe_router_dtype", "float32")
    dense = PreNormBlock(
        attention_norm=read_norm(config, "input_layernorm"),
        attention=attention,
        rope=read_rope(config, attention.rope_size),
        mlp_norm=read_norm(config, "post_attention_layernorm"),
        mlp=read_mlp(config),
    )
    model, sparse = stack_of(dense, config), replace(dense, mlp=read_deepseek_experts(config))
    count = len(model.layers)
    for key in _WITHOUT_EFFECT:
        config.get(key)
    layers = tuple(sparse if has_experts else dense for has_experts in _has_experts(config, count))
    return with_prediction_layers(replace(model, layers=layers), config, sparse)


def _has_indexer(config: Config, count: int) -> list[bool]:
    """The other layers take the selection of the layer before. Of the three spellings the first counts."""
    step, offset = config.size("index_topk_freq", 1), config.size("index_skip_topk_offset", 2, least=0)
    pattern, key = config.get("index_topk_pattern"), config.spelling("indexer_types", "index_topk_pattern")
    if key not in config:
        key, found = (
            "index_skip_topk_offset",
            [max(index - offset + 1, 0) % step == 0 for index in range(count)],
        )
    elif key == "index_topk_pattern" and isinstance(pattern, str):
        if len(pattern) != count or set(pattern) - {"F", "S"}:
            raise config.invalid(key, f"an F or an S for each of {count} layers")
        found = [letter == "F" for letter in pattern]
    else:
        found = [kind == "full" for kind in config.several(key, values.one_of("full", "shared"), count)]
    if not found[0]:
        raise config.invalid(key, "such that the first layer has an indexer")
    return found


def _with_indexers(model: Description, config: Config) -> Description:
    attention, count = next(model.find(LatentAttention)), len(model.layers)
    if not attention.query_rank:
        raise config.invalid("q_lora_rank", "above 0, since the indexer projects that latent")
    if "layer_types" in config:
        config.several("layer_types", values.one_of("indexed_attention", "deepseek_sparse_attention"), count)
    indexer = Indexer(
        hidden_size=attention.hidden_size,
        query_rank=attention.query_rank,
        heads=config.size("index_n_heads", most=128),
        head_size=config.size("index_head_dim", 128, least=attention.rope_size, most=256),
        top_k=config.size("index_topk", 2048, most=4096),
        interleaved=config.flag("indexer_rope_interleave", False),
    )
    indexed = _has_indexer(config, count)
    layers = tuple(
        replace_within(block, LatentAttention, selector=indexer if has_indexer else SharedSelection())
        for block, has_indexer in zip(model.layers, indexed, strict=True)
    )
    # A checkpoint that was trained with an indexer in every layer may be served with fewer.
    idle = "".join(
        rf"|(.*\.)?layers\.{index}\.self_attn\.indexer\..*" for index in range(count) if not indexed[index]
    )
    starts = tuple(index for index in range(count) if indexed[index])
    mtp = model.mtp and replace_within(model.mtp, LatentAttention, selector=indexer)
    return replace(model, layers=layers, unused=model.unused + idle, stage_starts=starts, mtp=mtp)


def deepseek_v2(config: Config) -> Description:
    config.assume(scoring_func="softmax", topk_method="greedy", norm_topk_prob=False, n_shared_experts=2)
    # DeepSeek's own code would then leave out the scaling factor, and transformers the normalization.
    config.only("norm_topk_prob", False)
    return _latent_model(config)


def deepseek_v3(config: Config) -> Description:
    config.assume(**_V3, max_position_embeddings=4096)
    return _latent_model(config)


def deepseek_v32(config: Config) -> Description:
    config.assume(**_V3, max_position_embeddings=163_840, index_n_heads=64)
    return _with_indexers(_latent_model(config), config)


def kimi_k25(config: Config) -> Description:
    config.only("model_type", "deepseek_v3", "kimi_k2")
    model = deepseek_v3(config)
    return replace(
        model,
        prefixes=("model.language_model.", "language_model.model."),
        other_spelling=("layers.{}.", "blocks.{}."),  # As transformers saves it.
        unused=model.unused + r"|(model\.)?(vision_tower|mm_projector)\..*",
    )


def glm4_moe_lite(config: Config) -> Description:
    config.assume(**_GLM, first_k_dense_replace=1, routed_scaling_factor=1.8)
    return _latent_model(config, usual_query_rank=768)


def glm_moe_dsa(config: Config) -> Description:
    config.assume(
        **_GLM,
        first_k_dense_replace=3,
        routed_scaling_factor=2.5,
        index_n_heads=32,
        indexer_rope_interleave=True,
    )
    return _with_indexers(_latent_model(config, usual_query_rank=2048), config)


FAMILIES = {
    "deepseek_v2": Family("DeepseekV2", deepseek_v2),
    "deepseek_v3": Family("DeepseekV3", deepseek_v3),
    "deepseek_v32": Family("DeepseekV32", deepseek_v32),
    "glm4_moe_lite": Family("Glm4MoeLite", glm4_moe_lite),
    "glm_moe_dsa": Family("GlmMoeDsa", glm_moe_dsa),
    "kimi_k2": Family("DeepseekV3", deepseek_v3),
    "kimi_k25": Family("Kimi_?K25", kimi_k25, "text_config"),
}
