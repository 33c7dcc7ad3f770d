"""Mixtral and Qwen3-MoE, and the keys that other mixtures of experts share with them or with DeepSeek."""

from dataclasses import replace

from bulkhead import values
from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.llama import (
    ACTIVATIONS,
    llama_like,
    read_attention,
    read_mlp,
    read_norm,
    with_window,
)
from bulkhead.models.families.qwen import qwen3_attention, qwen_window
from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.mlp import MLP
from bulkhead.models.layers.moe import MixtureOfExperts
from bulkhead.models.layers.mtp import MtpHead
from bulkhead.models.layers.rope import Rope, read_rope
from bulkhead.models.loader.experts import ExpertModules
from bulkhead_kernels.interface.experts import Routing, Scoring
from bulkhead_kernels.operands import Activation

_SCORINGS: dict[str, Scoring] = {"sigmoid": "sigmoid", "softmax": "softmax"}
_METHODS = {method: method for method in ("noaux_tc", "group_limited_greedy", "greedy")}
_TRAINING_KEYS = ("aux_loss_alpha", "seq_aux", "ep_size")


def read_experts(
    config: Config, inner_key: str, renormalize: bool = True, activation: Activation | None = None
) -> MixtureOfExperts:
    """Gated experts behind a softmax, with transformers' usual names."""
    experts = config.size(config.spelling("num_local_experts", "num_experts", "n_routed_experts"), most=4096)
    return MixtureOfExperts(
        hidden_size=config.size("hidden_size"),
        inner_size=config.size(inner_key),
        experts=experts,
        top_k=config.size(config.spelling("num_experts_per_tok", "top_k_experts"), most=experts),
        routing=Routing(renormalize=renormalize),
        activation=activation or config.choice("hidden_act", ACTIVATIONS, "silu"),
    )


def shared_expert(parent: str, hidden_size: int, inner_size: int, activation: Activation) -> MLP:
    return MLP(
        hidden_size=hidden_size,
        inner_size=inner_size,
        activation=activation,
        up_modules=(f"{parent}.gate_proj", f"{parent}.up_proj"),
        down_module=f"{parent}.down_proj",
    )


def with_deepseek_routing(mixture: MixtureOfExperts, config: Config) -> MixtureOfExperts:
    """The routing keys of DeepSeek V2 and V3. Where a key is absent it is V3's method, without groups."""
    method = config.choice("topk_method", _METHODS, "noaux_tc")
    groups = config.size("n_group", 1, most=mixture.experts)
    top_groups = config.size("topk_group", groups, most=groups)
    if method == "greedy" or top_groups == groups:
        groups = top_groups = 1
    size, rest = divmod(mixture.experts, groups)
    if rest or (groups > 1 and size < 2):
        raise config.invalid(
            "n_group", f"a number of equal groups of two or more of {mixture.experts} experts"
        )
    if mixture.top_k > top_groups * size:
        raise config.invalid("topk_group", f"enough groups of {size} to choose {mixture.top_k} experts from")
    for key in _TRAINING_KEYS:
        config.get(key)
    routing = Routing(
        config.choice("scoring_func", _SCORINGS, "sigmoid"),
        config.flag("norm_topk_prob", True),
        factor=config.number("routed_scaling_factor", 1.0),
        groups=groups,
        top_groups=top_groups,
    )
    correction = f"{mixture.router_module}.e_score_correction_bias" if method == "noaux_tc" else None
    return replace(mixture, routing=routing, correction=correction)


def read_deepseek_experts(config: Config) -> MixtureOfExperts:
    """The mixture of DeepSeek, Kimi and GLM. Its shared experts are stored as one wide MLP."""
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    mixture = with_deepseek_routing(read_experts(config, "moe_intermediate_size"), config)
    if width := config.size("n_shared_experts", 1, least=0, most=4096) * mixture.inner_size:
        return replace(
            mixture, shared=shared_expert("mlp.shared_experts", mixture.hidden_size, width, activation)
        )
    return mixture


def with_prediction_layers(model: Description, config: Config, block: Layer | None = None) -> Description:
    """Layers for multi-token prediction are stored as if they followed the last block.

    With the `block` that they hold, the first is the model's head. Its copies of the embedding and of the
    output layer stay on disk.
    """
    key = config.spelling("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
    count = config.size(key, 1, least=0, most=64)
    indices = "|".join(str(len(model.layers) + index) for index in range(count))
    model = replace(model, unused=rf"{model.unused}|(.*\.)?layers\.({indices})\..*")
    if not (block and count):
        return model
    head = MtpHead(
        scope=model.layer_prefix.format(len(model.layers)),
        embedding_norm=read_norm(config, "enorm"),
        hidden_norm=read_norm(config, "hnorm"),
        projection_module="eh_proj",
        block=block,
        norm=read_norm(config, "shared_head.norm"),
    )
    return replace(model, mtp=head)


def mixtral(config: Config) -> Description:
    config.assume(num_key_value_heads=8, max_position_embeddings=131_072, rms_norm_eps=1e-5)
    attention = read_attention(config)
    experts = replace(
        read_experts(config, "intermediate_size"),
        router_module="block_sparse_moe.gate",
        modules=ExpertModules.under("block_sparse_moe.experts", ("w1", "w3"), "w2"),
    )
    model = llama_like(config, attention, experts, read_rope(config, attention.head_size, theta=1e6))
    return with_window(model, config, config.limit("sliding_window"))


def qwen3_moe(config: Config, rope: Rope | None = None) -> Description:
    config.assume(num_key_value_heads=4, max_position_embeddings=32_768)
    attention = qwen3_attention(config)
    experts = read_experts(config, "moe_intermediate_size", config.flag("norm_topk_prob", False))
    dense, sparse = (llama_like(config, attention, mlp, rope) for mlp in (read_mlp(config), experts))
    step = config.size("decoder_sparse_step", 1)
    dense_indices = config.several("mlp_only_layers", values.integer(0))
    layers = tuple(
        dense.layers[index] if index in dense_indices or (index + 1) % step else block
        for index, block in enumerate(sparse.layers)
    )
    # Published files carry this key of the dense Qwen models, and the mixture has no use for it.
    config.get("max_window_layers")
    return with_window(replace(sparse, layers=layers), config, qwen_window(config))


FAMILIES = {
    "mixtral": Family("Mixtral", mixtral),
    "qwen3_moe": Family("Qwen3Moe", qwen3_moe),
}
