"""Qwen3.5 and 3.6, and Qwen3-Next before them: gated delta nets, with gated attention in a few layers."""

from dataclasses import replace

from bulkhead import values
from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.families.base import Family
from bulkhead.models.families.llama import ACTIVATIONS, read_mlp, read_norm, stack_of
from bulkhead.models.families.mixtures import read_experts, shared_expert
from bulkhead.models.families.qwen import qwen3_attention
from bulkhead.models.families.qwen_vision import qwen3_5_tower
from bulkhead.models.layers.base import Layer, replace_within
from bulkhead.models.layers.blocks import PreNormBlock
from bulkhead.models.layers.gated_attention import GatedAttention
from bulkhead.models.layers.moe import MixtureOfExperts
from bulkhead.models.layers.mtp import MtpHead
from bulkhead.models.layers.norm import RMSNorm
from bulkhead.models.layers.pooled import OUTSIDE
from bulkhead.models.layers.recurrent import GatedDeltaNet
from bulkhead.models.layers.rope import MRope, read_rope


def _read_delta_net(config: Config) -> GatedDeltaNet:
    heads, groups = config.size("linear_num_value_heads", 32), config.size("linear_num_key_heads", 16)
    if heads % groups:
        raise config.invalid("linear_num_key_heads", "a divisor of linear_num_value_heads")
    config.only("output_gate_type", "swish", "silu")
    return GatedDeltaNet(
        hidden_size=config.size("hidden_size"),
        heads=heads,
        groups=groups,
        key_size=config.size("linear_key_head_dim", 128, most=512),
        value_size=config.size("linear_value_head_dim", 128, most=512),
        taps=config.size("linear_conv_kernel_dim", 4, least=2, most=16),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        eps=config.number("rms_norm_eps", 1e-6),
    )


def _attending_layers(config: Config, count: int) -> list[bool]:
    interval = config.size("full_attention_interval", 4)
    if "layer_types" not in config:
        return [(index + 1) % interval == 0 for index in range(count)]
    kinds = config.several("layer_types", values.one_of("full_attention", "linear_attention"), count)
    return [kind == "full_attention" for kind in kinds]


def _read_mtp(config: Config, block: Layer) -> MtpHead | None:
    """Qwen3-Next's files do not mention theirs."""
    count, has_own_embedding = config.get("mtp_num_hidden_layers"), config.get("mtp_use_dedicated_embeddings")
    if count == 0 or has_own_embedding:
        return None
    head = MtpHead(
        scope=f"{OUTSIDE}mtp.",
        embedding_norm=read_norm(config, "pre_fc_norm_embedding"),
        hidden_norm=read_norm(config, "pre_fc_norm_hidden"),
        projection_module="fc",
        block=block,
        block_scope="layers.0.",
        norm=read_norm(config, "norm"),
    )
    return replace_within(head, RMSNorm, offset=1.0)


def _hybrid(config: Config, mlp: Layer, kv_heads: int) -> Description:
    config.assume(
        head_dim=256, num_key_value_heads=kv_heads, max_position_embeddings=32_768, partial_rotary_factor=0.25
    )
    config.only("attn_output_gate", True)
    config.get("mamba_ssm_dtype")  # States are always float32.
    attention = qwen3_attention(config).as_variant(GatedAttention)
    block = PreNormBlock(
        attention_norm=read_norm(config, "input_layernorm"),
        attention=attention,
        rope=read_rope(
            config, attention.head_size, partial=True, mrope=MRope((11, 11, 10), interleaved=True)
        ),
        mlp_norm=read_norm(config, "post_attention_layernorm"),
        mlp=mlp,
    )
    # Each norm's weight is stored less one, except within a delta net.
    attending = replace_within(block, RMSNorm, offset=1.0)
    recurrent = replace(attending, attention=_read_delta_net(config), rope=None)
    model = stack_of(attending, config)
    return replace(
        model,
        layers=tuple(
            attending if each else recurrent for each in _attending_layers(config, len(model.layers))
        ),
        final_layers=(replace(read_norm(config, "norm"), offset=1.0),),
        mtp=_read_mtp(config, attending),
        prefixes=("model.", "model.language_model."),
        unused=r"(model\.)?(visual|mtp)\..*",
    )


def _with_vision(model: Description) -> Description:
    return replace(model, prefixes=("model.language_model.", "language_model."))


def _read_mixture(config: Config, renormalize: bool = True) -> MixtureOfExperts:
    mixture = read_experts(config, "moe_intermediate_size", renormalize)
    size = config.size("shared_expert_intermediate_size", 512)
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    shared = shared_expert("mlp.shared_expert", mixture.hidden_size, size, activation)
    return replace(mixture, shared=shared, shared_gate_module="mlp.shared_expert_gate")


def qwen3_5(config: Config) -> Description:
    config.get("mlp_only_layers")
    return _hybrid(config, read_mlp(config), kv_heads=4)


def qwen3_5_moe(config: Config) -> Description:
    config.only("mlp_only_layers", [])
    return _hybrid(config, _read_mixture(config), kv_heads=2)


def qwen3_next(config: Config) -> Description:
    config.assume(intermediate_size=5632)
    config.only("use_sliding_window", False)
    mixture, mlp = _read_mixture(config, config.flag("norm_topk_prob", True)), read_mlp(config)
    step, dense = config.size("decoder_sparse_step", 1), config.several("mlp_only_layers", values.integer(0))
    model = _hybrid(config, mixture, kv_heads=2)
    layers = (
        replace_within(block, PreNormBlock, mlp=mlp) if index in dense or (index + 1) % step else block
        for index, block in enumerate(model.layers)
    )
    return replace(
        model, layers=tuple(replace_within(each, GatedDeltaNet, interleaved=True) for each in layers)
    )


FAMILIES = {
    "qwen3_5": Family("Qwen3_5", lambda config: _with_vision(qwen3_5(config)), "text_config", qwen3_5_tower),
    "qwen3_5_text": Family("Qwen3_5", qwen3_5),
    "qwen3_5_moe": Family(
        "Qwen3_5Moe", lambda config: _with_vision(qwen3_5_moe(config)), "text_config", qwen3_5_tower
    ),
    "qwen3_5_moe_text": Family("Qwen3_5Moe", qwen3_5_moe),
    "qwen3_next": Family("Qwen3Next", qwen3_next),
}
