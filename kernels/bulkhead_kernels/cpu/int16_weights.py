"""Rounds weights to int16, as a matrix is packed.

A row's scale is the least power of two at which none of its runs is too long. So a bfloat16 weight of 128
steps or more stays exactly as it is. The scale of a row that is not finite is NaN, and so is its output.
"""

import math

import torch
from torch import Tensor

from bulkhead_kernels.cpu.integers import ROUNDER
from bulkhead_kernels.cpu.native.flow import loop, spans
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.values import (
    F32,
    I32,
    Value,
    Variable,
    fma,
    intrinsic,
    maximum,
    minimum,
    select,
    vector,
)
from bulkhead_kernels.operands import INT16_LENGTH, INT16_RUN, PLAIN_DTYPES, Quantized

# Rounding can lengthen a run by half a step in each input.
_ROOM = INT16_LENGTH - math.sqrt(INT16_RUN)
_RANGE = 2.0**100
_MANTISSA = 2**23 - 1


def rounded(launcher: Launcher, rows: Tensor) -> Quantized:
    rows = rows.detach().to("cpu", rows.dtype if rows.dtype in PLAIN_DTYPES.values() else torch.float32)
    values = rows.new_empty(rows.shape, dtype=torch.int16)
    scales = rows.new_empty((len(rows), 1), dtype=torch.float32)
    launcher(_round, len(rows), values, scales, rows.contiguous(), rows.shape[1])
    return Quantized(values, scales)


def _round(launch: Launch, values: Pointer, scales: Pointer, rows: Pointer, inputs: Value) -> None:
    for row in launch.rows(inputs):
        source, peaks = rows.row(row), Variable(vector(1 / _RANGE))
        for span in spans(inputs):
            peaks.set(maximum(peaks, intrinsic("fabs", source.load(span))))
        # As fractions of the peak, the squares neither overflow nor vanish.
        peak = minimum(peaks.fold(maximum), _RANGE)
        inverse, longest, total = 1.0 / peak, Variable(1.0), Variable(0.0)
        for first in loop(0, inputs, INT16_RUN):
            squares = Variable(vector(0.0))
            for span in spans(minimum(inputs - first, INT16_RUN)):
                fraction = (source + first).load(span) * inverse
                squares.set(fma(fraction, fraction, squares))
            longest.set(maximum(longest, square := squares.sum()))
            total.add(square)
        least = peak * (intrinsic("sqrt", longest) / _ROOM)
        scale = ((least.bits_as(I32) + _MANTISSA) & ~_MANTISSA).bits_as(F32)
        scales[row] = select(total < math.inf, scale, math.nan)
        steps = 1.0 / scale
        for span in spans(inputs):
            values.row(row).store(span, fma(source.load(span), steps, ROUNDER).bits_as(I32))
