"""The layout of a matrix of int16: how its weights are rounded and packed, and how a kernel reads them.

Panels and strips are as in `panels.py`, but a lane holds a 32-bit word: a pair of one output's weights.
A row's scale is the least power of two at which no step is too large and no run too long. So a bfloat16
weight of 128 steps or more stays exactly as it is. The scale of a row that is not finite is NaN.

A bfloat16 weight has 8 significant bits, so int12 holds the same steps as a byte times a signed power of
two. A block of eight inputs then takes three words, not four: two of bytes, and one of 4-bit codes.

Each of a block's words lies in a plane of its own, since memory delivers a few streams faster than one.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bulkhead_kernels.cpu import panels
from bulkhead_kernels.cpu.functions import ROUNDER
from bulkhead_kernels.cpu.int16.rows import BLOCK, LARGEST, RUN, WEIGHT_LENGTH, negated_cross_term
from bulkhead_kernels.cpu.native.byte_products import look_up, pair_sums
from bulkhead_kernels.cpu.native.flow import loop, spans
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer, local
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.values import (
    F32,
    I16,
    I32,
    Operand,
    Value,
    Variable,
    ceil_div,
    fma,
    intrinsic,
    maximum,
    minimum,
    select,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.panels import PAIRED_INPUTS, STRIP_VECTORS, Panels, padded
from bulkhead_kernels.operands import PLAIN_DTYPES, Allocate, Encoding, Matrix, Quantized, WeightSpec

PLANES = {"int16": 4, "int12": 3}

# Rounding can lengthen a run by half a step in each input.
_ROOM = WEIGHT_LENGTH - math.sqrt(RUN)
_RANGE = 2.0**100
_MANTISSA = 2**23 - 1
_FACTORS = [sign << shift if shift < 7 else 0 for sign in (1, -1) for shift in range(8)]
_ROWS_AT_ONCE = 1024


def lay_out(spec: WeightSpec, lanes: int, allocate: Allocate) -> Matrix:
    """`zeros` holds each run's negated cross term."""
    if spec.group:
        raise ValueError(f"a matrix of {spec.encoding} has no groups")
    count, width = -(-spec.outputs // (STRIP_VECTORS * lanes)) * 2, 2 * lanes
    blocks, runs = padded(spec.inputs) // BLOCK, -(-spec.inputs // RUN)
    data = allocate((PLANES[spec.encoding], spec.stack, count, blocks, 4 * width), torch.uint8)
    scales = allocate((spec.stack, count, 1, width), torch.float32)
    return Matrix(spec, data, scales, allocate((spec.stack, count, runs, width), torch.int32))


def pack(launcher: Launcher, matrix: Matrix, rows: Tensor | Quantized, first: int, member: int) -> None:
    spec = matrix.spec
    panels.check_rows(spec, rows, first)
    assert isinstance(rows, Tensor) and matrix.scales is not None and matrix.zeros is not None
    dtype = rows.dtype if rows.dtype in PLAIN_DTYPES.values() else torch.float32
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        piece = rows[start : start + _ROWS_AT_ONCE].detach()
        piece = piece.to("cpu", torch.bfloat16 if spec.encoding == "int12" else dtype).contiguous()
        words, scales, cross_terms = (
            piece.new_empty((len(piece), *shape), dtype=torch.int32)
            for shape in ((matrix.data.shape[3], len(matrix.data)), (1,), (matrix.zeros.shape[2],))
        )
        launcher(_round, len(piece), words, scales, cross_terms, piece, spec.inputs, encoding=spec.encoding)
        tables, parts = (*matrix.data, matrix.scales, matrix.zeros), (*words.unbind(2), scales, cross_terms)
        for table, part in zip(tables, parts, strict=True):
            panels.place_rows(launcher, table[member], part, first + start)


def _round(
    launch: Launch,
    words: Pointer,
    scales: Pointer,
    cross_terms: Pointer,
    rows: Pointer,
    inputs: Value,
    *,
    encoding: Encoding,
) -> None:
    steps = local(1, RUN, "int16")
    for row in launch.rows(inputs):
        scales.row(row).cast("float32")[0] = scale = _scale(rows.row(row), inputs)
        inverse = 1.0 / scale
        for first in loop(0, inputs, RUN):
            source, count = rows.row(row) + first, minimum(inputs - first, RUN)
            for at in loop(0, RUN, target().lanes):
                steps.store(at, value(0, I32))
            for span in spans(count):
                steps.store(span.start, fma(source.load(span), inverse, ROUNDER).bits_as(I32))
            cross_terms.row(row)[first // RUN] = negated_cross_term(steps)
            for at in loop(0, count, PAIRED_INPUTS):
                place = words.row(row) + (first + at) // BLOCK * PLANES[encoding]
                if encoding == "int12":
                    _store_int12(place, steps.load(at, PAIRED_INPUTS))
                else:
                    place.cast("int16").store(0, steps.load(at, PAIRED_INPUTS))


def _scale(row: Pointer, inputs: Value) -> Value:
    peaks = Variable(vector(1 / _RANGE))
    for span in spans(inputs):
        peaks.set(maximum(peaks, intrinsic("fabs", row.load(span))))
    # As fractions of the peak, the squares neither overflow nor vanish.
    peak = peaks.fold(maximum)
    inverse, longest, total = 1.0 / minimum(peak, _RANGE), Variable(1.0), Variable(0.0)
    for first in loop(0, inputs, RUN):
        squares = Variable(vector(0.0))
        for span in spans(minimum(inputs - first, RUN)):
            fraction = (row + first).load(span) * inverse
            squares.set(fma(fraction, fraction, squares))
        longest.set(maximum(longest, square := squares.sum()))
        total.add(square)
    least = maximum(minimum(peak, _RANGE) * (intrinsic("sqrt", longest) / _ROOM), peak / LARGEST)
    return select(total < math.inf, ((least.bits_as(I32) + _MANTISSA) & ~_MANTISSA).bits_as(F32), math.nan)


def _store_int12(words: Pointer, steps: Value) -> None:
    """A word's even bytes are one pair's, and its odd bytes the next pair's."""
    sizes = maximum(steps, -steps)
    shifts = maximum((sizes.to(F32).bits_as(I32) >> 23) - (127 + 7), 0)
    kept, codes = sizes >> shifts, shifts | select(steps < 0, vector(value(8, I32), steps.lanes), 0)
    for block in range(0, steps.lanes, BLOCK):
        low, high = ([block + word + n for n in (0, 2, 1, 3)] for word in (0, 4))
        place = (words + block // BLOCK * 3).cast("uint8")
        place.store(0, kept.shuffle(low + high))
        place.store(BLOCK, codes.shuffle(low) | codes.shuffle(high) << 4)


@dataclass(frozen=True)
class Pairs(Panels):
    @property
    def step_bytes(self) -> int:
        """In each plane, as are `panel_bytes`."""
        return 2 * target().lanes * 4 // BLOCK

    @property
    def panel_bytes(self) -> Value:
        return padded(self.inputs) * self.step_bytes

    def cross_terms(self, panel: Value, run: Value) -> Pointer:
        return self.zeros + (panel * ceil_div(self.inputs, RUN) + run) * 2 * target().lanes

    def planes(self, place: Pointer) -> list[Pointer]:
        """The words at this place of the first plane, and of the others."""
        return [(place + n * self.data.stride).cast("int32") for n in range(PLANES[self.encoding])]

    def block(self, planes: list[Pointer], at: Operand) -> list[Value]:
        """Four pairs of one vector of outputs."""
        words = [plane.load(at) for plane in planes]
        if self.encoding == "int16":
            return words
        *stored, codes = words
        pairs = []
        for n, kept in enumerate(stored):
            factors = look_up(_FACTORS, (codes >> 4 * n) & 0x0F0F0F0F)
            pairs += [pair_sums(kept & mask, factors).recut(I32) for mask in (0x00FF00FF, ~0x00FF00FF)]
        return pairs

    def weights(self, start: Pointer, index: Operand, zeros: list[Value]) -> list[Value]:
        within, found = value(index) % BLOCK, []
        for half in range(2):
            planes = self.planes(start + (index - within) * self.step_bytes)
            first, *others = self.block(planes, half * target().lanes)
            for n, pair in enumerate(others, 1):
                first = select((within >> 1).equals(n), pair, first)
            found.append((first >> (within & 1) * 16).to(I16).to(F32))
        return found
