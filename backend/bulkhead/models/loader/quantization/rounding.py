"""Quantization at load: each weight goes to the nearest step of a scale that its group shares."""

import math

import torch
from torch.nn import functional

from bulkhead.models.loader.quantization.schemes import Scheme
from bulkhead.models.loader.readers import Columns, MatrixReader, PlainReader
from bulkhead_kernels.operands import E2M1, FLOAT4_SCALES, FP8_MAX, Quantized

_LARGEST = {"int8": 127.0, "int4": 7.0, "fp8": 448.0}


def _to_float4(groups: torch.Tensor, width: int, encoding: str) -> Quantized:
    """From [rows, groups, inputs of a group]. In nvfp4 each row gets a global scale of its own."""
    wanted = (groups.abs().amax(-1) / max(E2M1)).clamp_(min=1e-30)
    if encoding == "mxfp4":
        row_scales, scales = None, wanted.log2().ceil_().exp2_().to(FLOAT4_SCALES[encoding])
    else:
        row_scales = wanted.amax(1, keepdim=True) / FP8_MAX
        scales = (wanted / row_scales).clamp_(2.0**-9, FP8_MAX).to(FLOAT4_SCALES[encoding])
    factors = scales.float() * (1.0 if row_scales is None else row_scales)
    steps = (groups / factors[..., None]).flatten(1)[:, :width]
    # The codes are 0.5 apart up to 2, then 1 apart up to 4, and then 2.
    size = steps.abs()
    codes = (size * 2).minimum(size + 2).minimum(size / 2 + 4).round_().clamp_(max=7)
    return Quantized(codes.add_(steps < 0, alpha=8).to(torch.uint8), scales, row_scales=row_scales)


class RoundingReader(MatrixReader):
    def __init__(self, plain: PlainReader, scheme: Scheme) -> None:
        self.encoding = scheme.encoding
        self._plain = plain
        # As for stored weights, a shard that starts within a group has smaller ones.
        self._group = scheme.group and max(math.gcd(scheme.group, plain.inputs.start), 8)

    @property
    def columns(self) -> Columns:
        return Columns(len(self._plain.inputs), self._group)

    def read(self, rows: range) -> Quantized:
        block = self._plain.read(rows).float()
        width = block.shape[1]
        group = self._group or width
        groups = functional.pad(block, (0, -width % group)).reshape(len(block), -1, group)
        if self.encoding in FLOAT4_SCALES:
            return _to_float4(groups, width, self.encoding)
        largest = _LARGEST[self.encoding]
        scales = (groups.abs().amax(-1) / largest).clamp_(min=torch.finfo(torch.float32).tiny)
        steps = (groups / scales[..., None]).clamp_(-largest, largest).flatten(1)[:, :width]
        if self.encoding == "fp8":
            return Quantized(steps.to(torch.float8_e4m3fn), scales)
        if self.encoding == "int8":
            return Quantized(steps.round_().to(torch.int8), scales)
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        return Quantized((steps.round_() + 8).to(torch.uint8), scales, zeros)
