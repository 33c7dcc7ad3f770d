"""Quantization at load: each weight goes to the nearest step of a scale that its group shares."""

import math

import torch
from torch.nn import functional

from bulkhead.models.loader.quantization.schemes import INT4, INT8_HEAD, Scheme
from bulkhead.models.loader.readers import Columns, MatrixReader, PlainReader
from bulkhead_kernels.operands import E2M1, FLOAT4_SCALES, FP8_MAX, Quantized

_LARGEST = {"int8": 127.0, "fp8": 448.0}
_HALF_RUN_STEPS = 220
"""Without VNNI, the longest half run of an int8 matrix decides how finely its activations can be rounded.
At this length the two errors' sum is least."""
_PEAK_SHIFTS = (0.0, -0.3, 0.3)
_SHORT_STEP = 2.0**-21
"""A short scale is a multiple of this, with the 8 significant bits of a bfloat16."""


def _longest_half_run(groups: torch.Tensor) -> torch.Tensor:
    """For each group. Half a run is every other pair of up to 32 inputs."""
    runs = groups.square().unflatten(-1, (-1, math.gcd(groups.shape[-1], 32)))
    halves = torch.eye(2, device=groups.device).repeat_interleave(2, 0).repeat(runs.shape[-1] // 4, 1)
    return torch.matmul(runs, halves).amax((-2, -1)).sqrt_()


def _to_int4(groups: torch.Tensor, width: int) -> Quantized:
    """From [rows, groups, inputs of a group]. The scales are short, as `WeightSpec` has it.

    The largest weights matter most, so a group's peak lies near its first or last step, at whichever of
    `_PEAK_SHIFTS` errs least. The zero is placed to leave just enough steps for the other side.
    """
    below, above = groups.amin(-1).neg_().clamp_(min=0), groups.amax(-1).clamp_(min=1e-30)
    peaks = below.maximum(above)
    reach = (15 * peaks / (below + above)).round_()
    zeros = reach.where(below > above, 15 - reach).nan_to_num_()
    tried = peaks / (reach + reach.new_tensor(_PEAK_SHIFTS)[:, None, None])
    tried = tried.clamp_(min=_SHORT_STEP).div_(_SHORT_STEP).round_().bfloat16().float().mul_(_SHORT_STEP)
    exact, codes = torch.empty_like(groups), torch.empty_like(groups)

    def round_by(scales: torch.Tensor) -> torch.Tensor:
        torch.div(groups, scales[..., None], out=exact).add_(zeros[..., None])
        return torch.clamp(exact, 0, 15, out=codes).round_()

    errors = [torch.linalg.vector_norm(round_by(each).sub_(exact), dim=-1) * each for each in tried]
    scales = tried.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
    return Quantized(round_by(scales).to(torch.uint8).flatten(1)[:, :width], scales, zeros.to(torch.uint8))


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
        self._plain, self._scheme = plain, scheme
        # As for stored weights, a shard that starts within a group has smaller ones.
        self._group = scheme.group and max(math.gcd(scheme.group, plain.inputs.start), 8)

    @property
    def columns(self) -> Columns:
        return Columns(len(self._plain.inputs), self._group, short_scales=self._scheme is INT4)

    def read(self, rows: range) -> Quantized:
        block = self._plain.read(rows).float()
        width = block.shape[1]
        group = self._group or width
        padded = functional.pad(block, (0, -width % group)) if width % group else block
        groups = padded.reshape(len(block), -1, group)
        if self.encoding == "int4":
            return _to_int4(groups, width)
        if self.encoding in FLOAT4_SCALES:
            return _to_float4(groups, width, self.encoding)
        largest = _LARGEST[self.encoding]
        scales = (groups.abs().amax(-1) / largest).clamp_(min=torch.finfo(torch.float32).tiny)
        if self._scheme is INT8_HEAD:
            scales = scales.maximum(_longest_half_run(groups) / _HALF_RUN_STEPS)
        steps = (groups / scales[..., None]).clamp_(-largest, largest).flatten(1)[:, :width]
        if self.encoding == "fp8":
            return Quantized(steps.to(torch.float8_e4m3fn), scales)
        return Quantized(steps.round_().to(torch.int8), scales)
