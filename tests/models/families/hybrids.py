import torch

from tests.models.editing import edit_weights
from tests.models.families.random_model import RandomModel
from tests.models.families.vision import QWEN3_5, qwen_vision

_SIZES = {
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
}
_LFM2 = _SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_QWEN = _SIZES | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_MROPE = {"rope_parameters": {"rope_theta": 500.0, "mrope_section": [1, 1, 1], "mrope_interleaved": True}}
_VISION = qwen_vision(QWEN3_5)
_NEMOTRON = _SIZES | {
    "head_dim": 20,
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "n_groups": 3,
    "ssm_state_size": 12,
    "chunk_size": 16,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
_QWEN_MOE = _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 36}
_NEMOTRON_MOE = _NEMOTRON | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "moe_shared_expert_intermediate_size": 36,
    "routed_scaling_factor": 2.5,
}
# PEFT refuses to adapt a Mamba layer's out_proj.
_NEMOTRON_TARGETS = ["in_proj", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"]


def _randomize_rest(model):
    """Routers get biases, and heads remember up to a hundred tokens, so that a wrong state shows."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-4.5, 0.5, len(weight)))
        elif name.endswith("dt_bias"):
            weight.normal_()
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):
            buffer.normal_(std=0.2)


def _norms_around_zero(model):
    _randomize_rest(model)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weight.sub_(1)


def _without_mlps(config):
    return {key: value for key, value in config.items() if key != "intermediate_size"}


def _add_token_predictor(folder):
    edit_weights(folder, lambda tensors: tensors | {"mtp.layers.0.norm.weight": torch.ones(72)})


def _stack_experts(folder):
    """Qwen publishes two tensors for all of a layer's experts."""

    def stacked(tensors):
        for layer in range(_QWEN["num_hidden_layers"]):
            parent = f"model.language_model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([tensors.pop(f"{parent}.{n}.{kind}_proj.weight") for n in range(5)])
                for kind in ("gate", "up", "down")
            )
            tensors |= {f"{parent}.gate_up_proj": torch.cat([gate, up], 1), f"{parent}.down_proj": down}
        return tensors

    _add_token_predictor(edit_weights(folder, stacked))


MODELS = {
    "lfm2": RandomModel("lfm2", _LFM2 | {"conv_bias": True, "block_multiple_of": 12}, main=True),
    "qwen3_5_text": RandomModel("qwen3_5_text", _QWEN | _MROPE, adjust=_norms_around_zero, main=True),
    "qwen3_5": RandomModel("qwen3_5", _QWEN | _MROPE, adjust=_norms_around_zero, **_VISION),
    "nemotron_h": RandomModel(
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "M*-M-", "time_step_limit": [0.2, 1.5], "use_bias": True},
        adjust=_randomize_rest,
        lora_targets=_NEMOTRON_TARGETS,
        main=True,
    ),
    "lfm2_moe": RandomModel(
        "lfm2_moe",
        _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
        adjust=_randomize_rest,
    ),
    "qwen3_5_moe": RandomModel(
        "qwen3_5_moe",
        _without_mlps(_QWEN_MOE | _MROPE),
        adjust=_norms_around_zero,
        publish=_stack_experts,
        main=True,
        **_VISION,
    ),
    "qwen3_5_moe_text": RandomModel(
        "qwen3_5_moe_text", _without_mlps(_QWEN_MOE | _MROPE), adjust=_norms_around_zero
    ),
    "qwen3_next": RandomModel(
        "qwen3_next", _QWEN_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}, adjust=_norms_around_zero
    ),
    "nemotron_h-experts": RandomModel(
        "nemotron_h", _NEMOTRON_MOE, adjust=_randomize_rest, lora_targets=_NEMOTRON_TARGETS
    ),
    "nemotron_h-latent-experts": RandomModel(
        "nemotron_h",
        _NEMOTRON_MOE | {"moe_latent_size": 28, "mlp_bias": True},
        adjust=_randomize_rest,
        publish=_add_token_predictor,
        lora_targets=[*_NEMOTRON_TARGETS, "fc1_latent_proj", "fc2_latent_proj"],
        main=True,
    ),
}
