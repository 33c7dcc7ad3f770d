"""The layout of an int8 or int4 matrix whose products are in 8 bits.

Panels and strips are as in `panels.py`, but a lane holds a 32-bit word of one output's weights, which are
unsigned. In int8 that is a quad, or four inputs, each plus `OFFSET`. In int4 it is one quad in the low
nibbles and the next in the high ones. Inputs are padded to whole runs, and a run lies within one group.

A short scale is a word of 16 bits: the float16 scale without its sign, and the zero in the four lowest.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from bulkhead_kernels.cpu import panels
from bulkhead_kernels.cpu.native.flow import loop
from bulkhead_kernels.cpu.native.halves import WIDEN
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.target import CpuTarget
from bulkhead_kernels.cpu.native.values import (
    F32,
    I16,
    Operand,
    Value,
    Variable,
    maximum,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.panels import STRIP_VECTORS, Panels
from bulkhead_kernels.operands import Allocate, Matrix, Quantized, WeightSpec

OFFSET = 128
_LONGEST_RUN = 32
_PER_WORD = {"int8": 4, "int4": 8}
_Count = TypeVar("_Count", int, Value)


def serves(spec: WeightSpec, machine: CpuTarget) -> bool:
    return spec.rounds_inputs and spec.encoding in _PER_WORD and machine.multiplies_pairs


def run_of(spec: WeightSpec) -> int:
    """The inputs whose products are summed as integers, and whose activations share a unit."""
    return math.gcd(spec.group, _LONGEST_RUN)


def _padded(inputs: _Count) -> _Count:
    return (inputs + _LONGEST_RUN - 1) // _LONGEST_RUN * _LONGEST_RUN


def lay_out(spec: WeightSpec, lanes: int, allocate: Allocate) -> Matrix:
    count, width = -(-spec.outputs // (STRIP_VECTORS * lanes)) * 2, 2 * lanes
    words = _padded(spec.inputs) // _PER_WORD[spec.encoding]
    data, shape = (
        allocate((spec.stack, count, words, 4 * width), torch.uint8),
        (spec.stack, count, spec.groups, width),
    )
    if spec.encoding == "int8":
        return Matrix(spec, data, allocate(shape, torch.float32), bound=allocate((1,), torch.float32))
    if spec.short_scales:
        return Matrix(spec, data, allocate(shape, torch.int16))
    return Matrix(spec, data, allocate(shape, torch.float32), allocate(shape, torch.uint8))


def pack(launcher: Launcher, matrix: Matrix, rows: Tensor | Quantized, first: int, member: int) -> None:
    spec = matrix.spec
    panels.check_rows(spec, rows, first)
    assert isinstance(rows, Quantized) and matrix.scales is not None
    count, values = len(rows.values), rows.values.cpu()
    if not count:
        return
    if spec.inputs % _LONGEST_RUN:
        values = functional.pad(values, (0, -spec.inputs % _LONGEST_RUN))
    values = values.contiguous()

    def place(table: Tensor, source: Tensor) -> None:
        panels.place_rows(launcher, table[member], source, first)

    scales = rows.scales.float().expand(count, spec.groups)
    if matrix.bound is not None:
        squares = torch.empty(count, dtype=torch.float32, device="cpu")
        launcher(_measure, count, squares, values, values.shape[1], run=run_of(spec))
        matrix.bound.clamp_(min=math.sqrt(squares.max()))
        place(matrix.data, (values.view(torch.uint8) ^ OFFSET).view(torch.int32))
        return place(matrix.scales, scales)
    words = values.view(torch.int32)
    place(matrix.data, words[:, ::2] | words[:, 1::2] << 4)
    zeros = (torch.zeros(1) if rows.zeros is None else rows.zeros).byte().expand(scales.shape)
    if matrix.zeros is None:
        return place(matrix.scales, scales.half().view(torch.int16) << 1 | zeros)
    place(matrix.scales, scales)
    place(matrix.zeros, zeros)


def half_sums(run: Value) -> Value:
    """Four lanes: twice the sum over the first pair of every quad, then twice that over the second."""
    quad = run.fold_to(4, Value.__add__)
    return quad + quad.shuffle([1, 0, 3, 2])


def _measure(launch: Launch, out: Pointer, rows: Pointer, inputs: Value, *, run: int) -> None:
    """For each row, the largest sum of squares over half a run."""
    for row in launch.rows(inputs):
        largest = Variable(vector(0.0, 4))
        for first in loop(0, inputs, run):
            weights = rows.row(row).load(first, run).to(F32)
            largest.set(maximum(largest, half_sums(weights * weights)))
        out[row] = largest.fold(maximum)


@dataclass(frozen=True)
class Quads(Panels):
    @property
    def panel_bytes(self) -> Value:
        return _padded(self.inputs) * self.step_bytes

    def quad(self, start: Pointer, number: Value | int, half: int) -> Value:
        """One vector of the quad that comes `number` quads after `start`."""
        lanes, words = target().lanes, start.cast("int32")
        if self.encoding == "int8":
            return words.load((2 * number + half) * lanes)
        return (words.load((number // 2 * 2 + half) * lanes) >> (number & 1) * 4) & 0x0F0F0F0F

    def weights(self, start: Pointer, index: Operand, zeros: list[Value]) -> list[Value]:
        at = value(index)
        codes = [((self.quad(start, at // 4, half) >> at % 4 * 8) & 0xFF).to(F32) for half in range(2)]
        return [code - zero for code, zero in zip(codes, zeros or [vector(float(OFFSET))] * 2, strict=True)]

    def group_scales(self, panel: Value, group: Value) -> list[Value]:
        scales = super().group_scales(panel, group)
        if self.scales.dtype == "float32":
            return scales
        return [WIDEN["float16"]((word.to(I16) >> 1) & ~7) for word in scales]

    def group_zeros(self, panel: Value, group: Value) -> list[Value]:
        if self.scales.dtype == "float32":
            return super().group_zeros(panel, group)
        return [(word & 15).to(F32) for word in super().group_scales(panel, group)]
