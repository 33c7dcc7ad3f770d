"""Writes layouts.safetensors: a matrix for each format, packed and then expanded by the format's own library.

Those libraries are too heavy or too old to be test dependencies, so their output is kept. To make it again:

    pip install --no-deps --target libs autoawq==0.2.6 auto-gptq==0.7.1 compressed-tensors==0.11.0 frozendict
    python tests/models/data/make_layouts.py libs
"""

import importlib
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP = 32, 96, 32


def library(name):
    """Import one module without its packages' own code, which wants CUDA and an older transformers."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType("package"))
        package.__path__ = [str(Path(sys.argv[1], *parts[:depth]))]
    return importlib.import_module(name)


def quantizable(owners):
    scales = (0.01 + torch.rand(OUTPUTS, INPUTS // GROUP) / 50).half().float()
    zeros = torch.randint(1, 16, scales.shape).float()
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    linear.weight.data = (torch.randint(16, (OUTPUTS, INPUTS)) - zeros[:, owners]) * scales[:, owners]
    return linear, scales, zeros


def awq(owners):
    library("awq.utils.packing_utils")
    sys.modules["awq.utils.utils"] = types.SimpleNamespace(get_best_device=lambda: "cpu")
    gemm = library("awq.modules.linear.gemm")
    linear, scales, zeros = quantizable(owners)
    packed = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    expanded = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    return packed.state_dict() | {"expanded": expanded.T}


def gptq(owners):
    importlib.import_module("transformers.pytorch_utils")
    packed = library("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        4, GROUP, INPUTS, OUTPUTS, False
    )
    packed.pack(*quantizable(owners), owners.int())
    return packed.state_dict() | {"expanded": packed(torch.eye(INPUTS)).T}


def compressed(owners):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    rule = QuantizationArgs(num_bits=4, group_size=GROUP, symmetric=False, actorder="group")
    linear, scales, zeros = quantizable(owners)
    compressor, owners = PackedQuantizationCompressor(), owners.int()
    packed = compressor.compress_weight(linear.weight.data, scales, rule, (zeros - 8).to(torch.int8), owners)
    return packed | {"weight_scale": scales, "weight_g_idx": owners, "expanded": linear.weight.data}


def fp8(owners):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(16, GROUP)))
    packed = Fp8Quantize(quantizer).convert({"m.weight": torch.randn(OUTPUTS, INPUTS)})
    weight, scales = packed["m.weight"], packed["m.weight_scale_inv"]
    expanded = Fp8Dequantize(quantizer)._dequantize_one(weight, scales, torch.float32)
    return {"weight": weight, "weight_scale_inv": scales, "expanded": expanded}


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    torch.manual_seed(0)
    adjacent = torch.arange(INPUTS) // GROUP
    scattered = adjacent[torch.randperm(INPUTS)]
    modules = {
        "awq": awq(adjacent),
        "gptq": gptq(adjacent),
        "gptq_reordered": gptq(scattered),
        "compressed_reordered": compressed(scattered),
        "fp8_blocks": fp8(adjacent),
    }
    tensors = {
        f"{module}.{name}": tensor.detach().contiguous().clone()
        for module, held in modules.items()
        for name, tensor in held.items()
    }
    save_file(tensors, Path(__file__).with_name("layouts.safetensors"))
