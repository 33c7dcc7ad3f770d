"""The layout of a weight matrix: how it is packed, and how a kernel reads it back.

A panel is two vectors' worth of outputs, stored input by input. A strip is two panels, and the outputs
are padded to whole strips. Scales and zeros are [stack, panel, group, output].
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bulkhead_kernels.cpu.native.flow import loop
from bulkhead_kernels.cpu.native.halves import WIDEN
from bulkhead_kernels.cpu.native.launch import Argument
from bulkhead_kernels.cpu.native.memory import Pointer
from bulkhead_kernels.cpu.native.values import F32, I16, Operand, Value, ceil_div, minimum, target, value
from bulkhead_kernels.operands import PLAIN_DTYPES, Allocate, Encoding, Form, Matrix, Quantized

STRIP_VECTORS = 4

_BITS: dict[Encoding, int] = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "fp8": 8, "int4": 4}
_VALUE_DTYPES = {"int8": torch.int8, "int4": torch.uint8, "fp8": torch.float8_e4m3fn}
# An fp8 number moved into a float16's bits is this many times too small.
_FP8_SHORTFALL = 256.0


def lay_out(form: Form, lanes: int, allocate: Allocate) -> Matrix:
    panels = -(-form.outputs // (STRIP_VECTORS * lanes)) * 2
    data = allocate((form.stack, panels, form.inputs, 2 * lanes * _BITS[form.encoding] // 8), torch.uint8)
    if form.encoding in PLAIN_DTYPES:
        return Matrix(form, data)
    shape = (form.stack, panels, form.groups, 2 * lanes)
    scales = allocate(shape, torch.float32)
    return Matrix(form, data, scales, allocate(shape, torch.uint8) if form.encoding == "int4" else None)


def pack(matrix: Matrix, rows: Tensor | Quantized, first: int, member: int) -> None:
    form, data = matrix.form, matrix.data[member]
    values = rows.values if isinstance(rows, Quantized) else rows
    if isinstance(rows, Quantized) == (form.encoding in PLAIN_DTYPES):
        raise ValueError(f"a matrix of {form.encoding} cannot be packed from a {type(rows).__name__}")
    if values.shape[1:] != (form.inputs,) or not 0 <= first <= form.outputs - len(values):
        raise ValueError(f"rows of shape {tuple(values.shape)} from {first} on do not fit {form}")
    if form.encoding == "bfloat16":
        _place(data.view(torch.bfloat16).unflatten(2, (-1, 2)).permute(0, 3, 2, 1), values, first)
    elif not isinstance(rows, Quantized):
        _place(_by_output(data.view(PLAIN_DTYPES[form.encoding])), values, first)
    else:
        if values.dtype != _VALUE_DTYPES[form.encoding]:
            raise ValueError(f"a matrix of {form.encoding} cannot be packed from {values.dtype}")
        if form.encoding == "int4":
            _place_nibbles(data, values, first)
        else:
            _place(_by_output(data), values.view(torch.uint8), first)
        assert matrix.scales is not None
        factor = _FP8_SHORTFALL if form.encoding == "fp8" else 1.0
        _place(_by_output(matrix.scales[member]), rows.scales * factor, first)
        if matrix.zeros is not None:
            zeros = torch.zeros_like(rows.scales) if rows.zeros is None else rows.zeros
            _place(_by_output(matrix.zeros[member]), zeros, first)


def _by_output(panels: Tensor) -> Tensor:
    return panels.unflatten(2, (2, -1)).permute(0, 2, 3, 1)


def _place(panels: Tensor, rows: Tensor, first: int) -> None:
    """Copy rows into a view that is [panel, vector, lane, input]: whole panels at once, the rest singly."""
    lanes = panels.shape[2]
    while len(rows):
        panel, column = divmod(first, 2 * lanes)
        if column == 0 and (whole := len(rows) // (2 * lanes)):
            count = whole * 2 * lanes
            panels[panel : panel + whole] = rows[:count].unflatten(0, (whole, 2, lanes))
        else:
            half, lane = divmod(column, lanes)
            count = min(lanes - lane, len(rows))
            panels[panel, half, lane : lane + count] = rows[:count]
        first, rows = first + count, rows[count:]


def _place_nibbles(data: Tensor, rows: Tensor, first: int) -> None:
    """A byte holds one lane of both vectors, so panels are taken apart, changed and put together."""
    width = 2 * data.shape[2]
    touched = data[first // width : -(-(first + len(rows)) // width)]
    apart = torch.stack([touched & 15, touched >> 4], dim=1)
    _place(apart.transpose(2, 3), rows, first % width)
    torch.add(apart[:, 0], apart[:, 1], alpha=16, out=touched)


def arguments(matrix: Matrix) -> tuple[Argument, ...]:
    """What a kernel needs to make `Panels` of a matrix, apart from its encoding."""
    form = matrix.form
    return matrix.data, matrix.scales, matrix.zeros, form.outputs, form.inputs, form.group or form.inputs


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

    @staticmethod
    def of(encoding: Encoding, given: tuple[Pointer | Value, ...]) -> "Panels":
        return Panels(encoding, *given)  # type: ignore[arg-type]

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
        return self._per_group(self.scales, panel, group) if self.is_scaled else []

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
                signed = [place.cast("int8").load(half).to(I16) for half in halves]
                return [WIDEN["float16"]((bits << 7) & ~0x4000) for bits in signed]
            case _:
                return [place.cast(self.encoding).load(half) for half in halves]

    def _per_group(self, table: Pointer, panel: Value, group: Value) -> list[Value]:
        lanes = target().lanes
        place = table + (panel * ceil_div(self.inputs, self.group) + group) * 2 * lanes
        return [place.load(), place.load(lanes)]
