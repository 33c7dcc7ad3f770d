"""Near relatives of Llama and Qwen3."""

import torch

from tests.checkpoints import FAMILIES
from tests.models.editing import ABSENT, edit_config, edit_weights
from tests.models.families.random_model import RandomModel

LLAMA = FAMILIES["llama"]
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
WINDOWS = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 11}


def as_mimo(folder):
    edit_config(folder, model_type="mimo", architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1)
    edit_weights(folder, lambda tensors: tensors | {"model.mtp_layers.0.input_proj.weight": torch.ones(2, 2)})


def with_routing_biases(model):
    for layer in model.model.layers:
        layer.mlp.e_score_correction_bias.normal_(0, 0.3)


def as_minimax_publishes(folder):
    edit_weights(folder, lambda tensors: tensors | {"model.layers.4.eh_proj.weight": torch.ones(2, 2)})
    edit_config(folder, use_mtp=True, num_mtp_modules=3)
    edit_config(folder, rope_parameters=ABSENT, partial_rotary_factor=ABSENT, rope_theta=5e6, rotary_dim=12)


MODELS = {
    "granite": RandomModel(
        "granite", LLAMA | MULTIPLIERS | {"logits_scaling": 1.5, "mlp_bias": True}, main=True
    ),
    "smollm3": RandomModel("smollm3", LLAMA | WINDOWS, main=True),
    "mimo": RandomModel("qwen2", LLAMA, publish=as_mimo),
    "minimax_m2": RandomModel(
        "minimax_m2",
        FAMILIES["mixtral"] | {"head_dim": 20, "rotary_dim": 12},
        adjust=with_routing_biases,
        publish=as_minimax_publishes,
        main=True,
    ),
}
