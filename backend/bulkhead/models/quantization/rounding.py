"""Quantization at load: each weight goes to the nearest step of a scale that its group shares."""

import torch
from torch.nn import functional

from bulkhead.models.quantization.schemes import Scheme
from bulkhead.models.sources import Columns, PlainSource, Source
from bulkhead_kernels.operands import Quantized

_LARGEST = {"int8": 127.0, "int4": 7.0, "fp8": 448.0}


class RoundedSource(Source):
    def __init__(self, plain: PlainSource, scheme: Scheme) -> None:
        self.encoding = scheme.encoding
        self._plain = plain
        self._group = scheme.group

    @property
    def columns(self) -> Columns:
        return Columns(len(self._plain.inputs), self._group)

    def read(self, rows: range) -> Quantized:
        block, largest = self._plain.read(rows).float(), _LARGEST[self.encoding]
        width = block.shape[1]
        group = self._group or width
        groups = functional.pad(block, (0, -width % group)).reshape(len(block), -1, group)
        scales = (groups.abs().amax(-1) / largest).clamp_(min=torch.finfo(torch.float32).tiny)
        steps = (groups / scales[..., None]).clamp_(-largest, largest).flatten(1)[:, :width]
        if self.encoding == "fp8":
            return Quantized(steps.to(torch.float8_e4m3fn), scales)
        if self.encoding == "int8":
            return Quantized(steps.round_().to(torch.int8), scales)
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        return Quantized((steps.round_() + 8).to(torch.uint8), scales, zeros)
