"""The random model with each feature, beside plain checkpoints that transformers runs in its place."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from bulkhead.gpu_check.random_families import FAMILIES, write_family
from bulkhead.gpu_check.random_model import Weights, random_matrix, random_model, write_model

_INT4_GROUP = 128


@dataclass(frozen=True)
class Variant:
    references: dict[str | None, Path]
    """By adapter, whose own folder has its name. Their weights are merged or dequantized."""
    settings: dict[str, Any] = field(default_factory=dict)
    mean_tolerance: float = 0.0
    """For `compare`: at least twice the error of the reference kernels in bfloat16."""
    prompt_ids: int = 256
    against_cpu: bool = False
    """The reference is the engine on the CPU, since the checkpoint may not be one that transformers reads."""


def _projections(weights: Weights) -> list[str]:
    return [module for module in weights if module.endswith("_proj")]


def _plain(folder: Path) -> Variant:
    return Variant({None: write_model(folder / "model", *random_model())})


def _lora(folder: Path) -> Variant:
    """One adapter changes every projection. The other has an odd rank, and leaves out k and up."""
    config, weights = random_model()
    references: dict[str | None, Path] = {None: write_model(folder / "model", config, weights)}
    matrix = partial(random_matrix, torch.Generator().manual_seed(1))
    for name, rank, spared in (("whole", 16, ()), ("partial", 5, ("k_proj", "up_proj"))):
        merged = dict(weights)
        tensors: Weights = {}
        for module in _projections(weights):
            if not module.endswith(spared):
                outputs, inputs = weights[module].shape
                a, b = matrix(rank, inputs), matrix(outputs, rank, 0.25)
                merged[module] = weights[module] + 2 * b @ a
                tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        (folder / name).mkdir()
        (folder / name / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank}))
        save_file(tensors, folder / name / "adapter_model.safetensors")
        references[name] = write_model(folder / f"merged-{name}", config, merged)
    return Variant(references, {"enable_lora": True})


def _round(weight: Tensor, encoding: str) -> tuple[Tensor, Weights]:
    """What a matrix stands for once it is quantized, and its tensors as compressed-tensors stores them."""
    largest = {"int8": 127, "int4": 7, "fp8": 448}[encoding]
    groups = weight.unflatten(1, (-1, _INT4_GROUP if encoding == "int4" else weight.shape[1]))
    scales = (groups.abs().amax(-1, keepdim=True) / largest).bfloat16().float()
    steps = (groups / scales).clamp(-largest, largest)
    codes = steps.to(torch.float8_e4m3fn) if encoding == "fp8" else steps.round().to(torch.int8)
    stored = {"weight": codes.flatten(1)}
    if encoding == "int4":
        nibbles = (codes.flatten(1) + 8).to(torch.uint8)
        stored = {"weight_packed": (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)}
    return (codes.float() * scales).flatten(1), stored | {"weight_scale": scales.flatten(1)}


def _quantized(folder: Path, encoding: str) -> Variant:
    config, weights = random_model(hidden=384, inner=512)
    dequantized: Weights = {}
    tensors: Weights = {}
    for module in _projections(weights):
        dequantized[module], stored = _round(weights.pop(module), encoding)
        tensors |= {f"{module}.{name}": tensor for name, tensor in stored.items()}
    floats = {"type": "float", "num_bits": 8}
    layout, group = {
        "int8": ("int-quantized", {"weights": {"num_bits": 8}}),
        "int4": ("pack-quantized", {"weights": {"num_bits": 4, "group_size": _INT4_GROUP}}),
        "fp8": (
            "float-quantized",
            {"weights": floats, "input_activations": floats | {"strategy": "token", "dynamic": True}},
        ),
    }[encoding]
    scheme = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}}
    write_model(folder / "model", config | {"quantization_config": scheme}, weights, tensors)
    reference = write_model(folder / "dequantized", config, weights | dequantized)
    return Variant({None: reference}, mean_tolerance=0.4 if encoding == "fp8" else 0.0)


def _fp8_cache(folder: Path) -> Variant:
    return Variant(_plain(folder).references, {"kv_cache_dtype": "fp8"}, mean_tolerance=0.25)


def _speculation(folder: Path) -> Variant:
    """Prompts and answers keep to two tokens, so that there are drafts, and some of them are right."""
    config, weights = random_model()
    head = weights["lm_head"]
    head[1], head[2:] = -head[0], head[2:] / 64
    settings = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}}
    return Variant({None: write_model(folder / "model", config, weights)}, settings, prompt_ids=2)


def _draft_model(folder: Path) -> Variant:
    """The model's own weights, with noise in the output layer, so that some drafts are right."""
    config, weights = random_model()
    head = weights["lm_head"]
    noisy = head + random_matrix(torch.Generator().manual_seed(1), len(head), head.shape[1], 1.5)
    draft = write_model(folder / "draft", config, weights | {"lm_head": noisy})
    speculation = {"model": str(draft), "num_speculative_tokens": 2, "adaptive": False}
    return Variant(_plain(folder).references, {"speculative_config": speculation})


def _experts(folder: Path) -> Variant:
    model = write_model(folder / "model", *random_model(hidden=384, inner=128, experts=8))
    return Variant({None: model}, mean_tolerance=0.1)


def _family(folder: Path, name: str) -> Variant:
    # Choosing experts or positions lets a last bit move single tokens far.
    mean_tolerance = 0.15 if name == "deepseek_v32" else 0.0
    return Variant(
        {None: write_family(folder / "model", name)}, mean_tolerance=mean_tolerance, against_cpu=True
    )


VARIANTS: dict[str, Callable[[Path], Variant]] = {
    "plain": _plain,
    "lora": _lora,
    **{encoding: partial(_quantized, encoding=encoding) for encoding in ("int8", "int4", "fp8")},
    "fp8-cache": _fp8_cache,
    "speculation": _speculation,
    "draft-model": _draft_model,
    "experts": _experts,
    **{name: partial(_family, name=name) for name in FAMILIES},
}
"""Each writes the engine's model to `model` in the folder that it is given."""
