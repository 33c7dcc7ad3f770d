"""Every family, and each option that changes its forward pass. Sequences in tests pass 32 positions."""

from tests.checkpoints import FAMILIES

_ORIGINAL = {"original_max_position_embeddings": 32}
_WINDOW = {"use_sliding_window": True, "sliding_window": 11}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **parameters}}


def _longrope(pairs, **more):
    short, long = [1 + pair / 10 for pair in range(pairs)], [1.0 + pair for pair in range(pairs)]
    return _ORIGINAL | _rope("longrope", short_factor=short, long_factor=long, **_ORIGINAL, **more)


VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", _rope("linear", factor=3.0) | {"max_position_embeddings": 32}),
    "llama-llama3": (
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    ),
    "llama-dynamic": ("llama", _rope("dynamic", factor=2.0) | {"head_dim": 10, "hidden_act": "gelu"}),
    "gpt2-scaled-by-depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "qwen2-yarn-window": (
        "qwen2",
        _rope("yarn", factor=4.0, **_ORIGINAL) | _WINDOW | {"max_window_layers": 1},
    ),
    "qwen3-yarn-tuned": (
        "qwen3",
        _rope("yarn", factor=16.0, beta_fast=3, beta_slow=0.5, mscale=2.0, mscale_all_dim=0.5, **_ORIGINAL)
        | {"attention_bias": True},
    ),
    "gemma3-linear": (
        "gemma3_text",
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
            "final_logit_softcapping": 4.0,
        },
    ),
    "phi3-longrope": ("phi3", _longrope(6)),
    "phi3-partial-window": ("phi3", _longrope(4, partial_rotary_factor=0.7) | {"sliding_window": 11}),
    "opt-350m-layout": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 44}),
    "opt-bare": ("opt", {"_remove_final_layer_norm": True, "enable_bias": False}),
    "mixtral-window": ("mixtral", {"sliding_window": 11}),
    "qwen3_moe-partly-dense": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": True} | _WINDOW),
}
