"""The model families. Each is a function that reads `config.json` and composes layers."""

from bulkhead.models.families import (
    bert,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    llama4,
    minimax,
    mixtures,
    modernbert,
    nemotron_h,
    qwen,
    qwen3_5,
    qwen3_vl,
    smolvlm,
)
from bulkhead.models.families.base import Family

__all__ = ["FAMILIES", "Family"]

_MODULES = (
    bert,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    llama4,
    minimax,
    mixtures,
    modernbert,
    nemotron_h,
    qwen,
    qwen3_5,
    qwen3_vl,
    smolvlm,
)
FAMILIES: dict[str, Family] = dict(sorted(entry for module in _MODULES for entry in module.FAMILIES.items()))
"""By `model_type`."""
