"""The layout of a weight matrix: how it is packed, and how a kernel reads it back.

A panel is two vectors' worth of outputs, stored input by input. A strip is two panels, and the outputs
are padded to whole strips. Scales and zeros are [stack, panel, group, output]. The scales of 4-bit
floats are bytes, and in nvfp4 each panel's are followed by a float32 for each of its outputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

import torch
from torch import Tensor

from bulkhead_kernels.cpu import float4
from bulkhead_kernels.cpu.native.flow import loop, unrolled
from bulkhead_kernels.cpu.native.launch import Argument, Launch
from bulkhead_kernels.cpu.native.memory import Pointer
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.values import (
    F32,
    Operand,
    Value,
    ceil_div,
    maximum,
    minimum,
    target,
    value,
)
from bulkhead_kernels.operands import (
    FLOAT4_SCALES,
    INT16_ENCODINGS,
    PLAIN_DTYPES,
    Allocate,
    Encoding,
    Matrix,
    Quantized,
    WeightSpec,
)

STRIP_VECTORS = 4
PAIRED_INPUTS = 16
"""Whatever is multiplied by pairs holds a multiple of this many inputs, the last of them zeros."""

_Count = TypeVar("_Count", int, Value)
_Order = Literal["plain", "paired", "nibbles"]
"""Where the two vectors lie: one after the other, or lane by lane in a 32-bit word or in a byte."""
_ROWS_AT_ONCE, _INPUTS_AT_ONCE = 1024, 256
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "fp8": 8, "int4": 4}
_BITS |= dict.fromkeys(FLOAT4_SCALES, 4)
_VALUE_DTYPES = {"int8": torch.int8, "int4": torch.uint8, "fp8": torch.float8_e4m3fn}
_VALUE_DTYPES |= dict.fromkeys(FLOAT4_SCALES, torch.uint8)
_ROW_SCALE_BYTES = {"nvfp4": 4}
# An fp8 number moved into a float16's bits is this many times too small.
_FP8_SHORTFALL = 256.0


def padded(inputs: _Count) -> _Count:
    return (inputs + PAIRED_INPUTS - 1) // PAIRED_INPUTS * PAIRED_INPUTS


def lay_out(spec: WeightSpec, lanes: int, allocate: Allocate) -> Matrix:
    panels = -(-spec.outputs // (STRIP_VECTORS * lanes)) * 2
    data = allocate((spec.stack, panels, spec.inputs, 2 * lanes * _BITS[spec.encoding] // 8), torch.uint8)
    if spec.encoding in PLAIN_DTYPES:
        return Matrix(spec, data)
    shape = (spec.stack, panels, spec.groups + _ROW_SCALE_BYTES.get(spec.encoding, 0), 2 * lanes)
    scales = allocate(shape, torch.uint8 if spec.encoding in FLOAT4_SCALES else torch.float32)
    return Matrix(spec, data, scales, allocate(shape, torch.uint8) if spec.encoding == "int4" else None)


def check_rows(spec: WeightSpec, rows: Tensor | Quantized, first: int) -> None:
    values = rows.values if isinstance(rows, Quantized) else rows
    if isinstance(rows, Quantized) == (spec.encoding in (*PLAIN_DTYPES, *INT16_ENCODINGS)):
        raise ValueError(f"a matrix of {spec.encoding} cannot be packed from a {type(rows).__name__}")
    if values.shape[1:] != (spec.inputs,) or not 0 <= first <= spec.outputs - len(values):
        raise ValueError(f"rows of shape {tuple(values.shape)} from {first} on do not fit {spec}")
    if isinstance(rows, Quantized) and values.dtype != _VALUE_DTYPES[spec.encoding]:
        raise ValueError(f"a matrix of {spec.encoding} cannot be packed from {values.dtype}")


def place_rows(launcher: Launcher, panels: Tensor, rows: Tensor, first: int, order: _Order = "plain") -> None:
    """Make `rows` the columns of one member's panels, from output `first` on."""
    bits, sizes = _SAME_SIZE[rows.element_size()], (rows.shape[1], rows.stride(1), first)
    launcher(_place, len(rows), panels.view(bits), rows.cpu().view(bits), *sizes, order=order)


def pack(launcher: Launcher, matrix: Matrix, rows: Tensor | Quantized, first: int, member: int) -> None:
    spec = matrix.spec
    check_rows(spec, rows, first)

    def place(panels: Tensor, source: Tensor, start: int, order: _Order = "plain") -> None:
        place_rows(launcher, panels[member], source, start, order)

    if not isinstance(rows, Quantized):
        # In pieces, so that a change of type never copies a whole tensor.
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            piece = rows[start : start + _ROWS_AT_ONCE].detach().to("cpu", PLAIN_DTYPES[spec.encoding])
            place(matrix.data, piece, first + start, "paired" if spec.encoding == "bfloat16" else "plain")
        return
    values = rows.values
    assert matrix.scales is not None
    shape, factor = (len(values), spec.groups), _FP8_SHORTFALL if spec.encoding == "fp8" else 1.0
    place(matrix.data, values, first, "nibbles" if _BITS[spec.encoding] == 4 else "plain")
    if spec.encoding in FLOAT4_SCALES:
        if rows.scales.dtype != FLOAT4_SCALES[spec.encoding]:
            raise ValueError(f"a matrix of {spec.encoding} cannot have scales of {rows.scales.dtype}")
        place(matrix.scales, rows.scales.expand(shape), first)
        if spec.encoding == "nvfp4":
            assert rows.row_scales is not None
            place(matrix.scales[:, :, spec.groups :], rows.row_scales * _FP8_SHORTFALL, first)
        return
    place(matrix.scales, (rows.scales.float() * factor).expand(shape), first)
    if matrix.zeros is not None:
        place(
            matrix.zeros, (torch.zeros(1) if rows.zeros is None else rows.zeros).byte().expand(shape), first
        )


def _place(
    launch: Launch, panels: Pointer, rows: Pointer, inputs: Value, step: Value, first: Value, *, order: _Order
) -> None:
    """Copy rows into their columns, a panel to a task. `step` is the rows' stride between inputs."""
    lanes, stop = target().lanes, first + launch.tokens
    panel = first // (2 * lanes) + launch.task(ceil_div(stop, 2 * lanes) - first // (2 * lanes))
    width = lanes if order == "nibbles" else 2 * lanes
    for block in loop(0, inputs, _INPUTS_AT_ONCE):
        for output in loop(maximum(panel * 2 * lanes, first), minimum((panel + 1) * 2 * lanes, stop)):
            lane, half = output % lanes, output // lanes % 2
            column = {"plain": half * lanes + lane, "paired": 2 * lane + half, "nibbles": lane}[order]
            place, source = panels.row(panel) + column, rows.row(output - first)
            for indices in unrolled(block, minimum(block + _INPUTS_AT_ONCE, inputs), 4):
                for index in indices:
                    item = source[index * step]
                    if order == "nibbles":
                        item = (place[index * width] & (value(0xF0) >> 4 * half)) | ((item & 15) << 4 * half)
                    place[index * width] = item


def arguments(matrix: Matrix) -> tuple[Argument, ...]:
    """What a kernel needs to make `Panels` of a matrix, apart from its encoding."""
    spec = matrix.spec
    return matrix.data, matrix.scales, matrix.zeros, spec.outputs, spec.inputs, spec.group or spec.inputs


@dataclass(frozen=True)
class Panels:
    """A matrix, inside a kernel. Panels are numbered through the whole stack."""

    encoding: Encoding
    data: Pointer
    scales: Pointer
    zeros: Pointer
    outputs: Value
    inputs: Value
    group: Value

    @classmethod
    def of(cls, encoding: Encoding, given: tuple[Pointer | Value, ...]) -> Self:
        return cls(encoding, *given)  # type: ignore[arg-type]

    @property
    def is_scaled(self) -> bool:
        return self.encoding not in PLAIN_DTYPES

    @property
    def step_bytes(self) -> int:
        """The size of one input's weights in one panel."""
        return 2 * target().lanes * _BITS[self.encoding] // 8

    @property
    def strips(self) -> Value:
        """In one member of the stack."""
        return ceil_div(self.outputs, STRIP_VECTORS * target().lanes)

    @property
    def panel_bytes(self) -> Value:
        return self.inputs * self.step_bytes

    def start(self, panel: Value) -> Pointer:
        return self.data + panel * self.panel_bytes

    def groups(self) -> Iterator[tuple[Value, tuple[Operand, Operand]]]:
        """Loop over the groups: each one's number, and where its inputs start and stop."""
        if not self.is_scaled:
            yield value(0), (0, self.inputs)
            return
        for group in loop(0, ceil_div(self.inputs, self.group)):
            yield group, (group * self.group, minimum((group + 1) * self.group, self.inputs))

    def group_scales(self, panel: Value, group: Value) -> list[Value]:
        if self.encoding == "nvfp4":
            lanes, groups = target().lanes, ceil_div(self.inputs, self.group)
            own = self.scales.cast("int8") + panel * (groups + _ROW_SCALE_BYTES["nvfp4"]) * 2 * lanes
            blocks, rows = own + group * 2 * lanes, (own + groups * 2 * lanes).cast("float32")
            return [float4.widen_e4m3(blocks.load(half)) * rows.load(half) for half in (0, lanes)]
        scales = self._per_group(self.scales, panel, group) if self.is_scaled else []
        return list(map(float4.widen_e8m0, scales)) if self.encoding == "mxfp4" else scales

    def group_zeros(self, panel: Value, group: Value) -> list[Value]:
        zeros = self._per_group(self.zeros, panel, group) if self.encoding == "int4" else []
        return [zero.to(F32) for zero in zeros]

    def weights(self, start: Pointer, index: Operand, zeros: list[Value]) -> list[Value]:
        """One input's two vectors, still to be multiplied by the group's scales."""
        place, halves = start + index * self.step_bytes, (0, target().lanes)
        match self.encoding:
            case "bfloat16":
                words = place.cast("int32").load()
                return [(words << 16).bits_as(F32), (words & -0x10000).bits_as(F32)]
            case "int8":
                return [place.cast("int8").load(half).to(F32) for half in halves]
            case "int4":
                pairs = place.load()
                return [(pairs & 15).to(F32) - zeros[0], (pairs >> 4).to(F32) - zeros[1]]
            case "fp8":
                return [float4.widen_e4m3(place.cast("int8").load(half)) for half in halves]
            case "mxfp4" | "nvfp4":
                pairs = place.load()
                return [float4.widen(pairs), float4.widen(pairs >> 4)]
            case _:
                return [place.cast(self.encoding).load(half) for half in halves]

    def _per_group(self, table: Pointer, panel: Value, group: Value) -> list[Value]:
        lanes = target().lanes
        place = table + (panel * ceil_div(self.inputs, self.group) + group) * 2 * lanes
        return [place.load(), place.load(lanes)]
