"""Products of `layout.py`'s matrices and `rows.py`'s records.

A run's sum is exact, and the runs are scaled and added in order. So an output depends on neither the other
rows nor the threads.

AVX2 has more adders than multipliers, so there tiles use Winograd's identity: a*v + b*w is
(a + w) * (b + v), less the cross terms a*b and v*w, which are known beforehand. The sums are the same.
"""

import itertools
from dataclasses import dataclass

from bulkhead_kernels.cpu.int16.layout import Pairs
from bulkhead_kernels.cpu.int16.rows import BLOCK, RECORD, RUN, cross_term_of, unit_of
from bulkhead_kernels.cpu.native.flow import loop, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, barrier, local
from bulkhead_kernels.cpu.native.values import (
    F32,
    I16,
    I32,
    Value,
    Variable,
    ceil_div,
    fma,
    minimum,
    pair_products,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.panels import PAIRED_INPUTS, padded
from bulkhead_kernels.cpu.tiling import TASK_ROWS, finish, strip_task
from bulkhead_kernels.operands import Encoding

_PREFETCH_BYTES = 2048
_STREAMS = 2
"""Panels that a single row reads side by side."""


def multiply(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    bands: Pointer,
    bias: Pointer,
    *given: Pointer | Value,
    encoding: Encoding,
) -> None:
    matrix, lanes = Pairs.of(encoding, given), target().lanes
    width, panels = 2 * lanes, ceil_div(matrix.outputs, 2 * lanes)
    member, top, rows, strip = strip_task(
        launch, out, bands, bias, matrix, lambda sums, some: multiply_panels(sums, x, matrix, some), _STREAMS
    )
    sums, bias = local(TASK_ROWS, width), bias.row(member)
    for within in loop(2 * strip, minimum(2 * strip + 2, panels)):
        panel, first = member * matrix.strips * 2 + within, within * width
        for row in loop(0, rows):
            for at in range(0, width, CACHE_LINE // 4):
                (out.row(top + row) + first + at).prefetch()
        _multiply_panel(sums, x + top * RECORD, rows, matrix, panel)
        scales = matrix.group_scales(panel, value(0))
        is_plain = ~bias.given & (first + width <= matrix.outputs)
        for row in loop(0, rows):
            results = [sums.row(row).load(n * lanes) * scale for n, scale in enumerate(scales)]
            with when(is_plain):
                for n, result in enumerate(results):
                    out.row(top + row).store(first + n * lanes, result)
            with when(~is_plain):
                for n, result in enumerate(results):
                    sums.row(row).store(n * lanes, result)
                finish(out.row(top + row), sums.row(row), first, width, matrix, bias)


def multiply_panels(sums: Pointer, x: Pointer, matrix: Pairs, panels: list[Value]) -> None:
    """One row's outputs in these panels, side by side."""
    lanes, starts = target().lanes, [matrix.start(panel).pinned() for panel in panels]
    columns = list(itertools.product(starts, range(2)))
    for n in range(len(columns)):
        sums.store(n * lanes, 0.0)
    for first in loop(0, matrix.inputs, RUN):
        record, totals = x.row(first // RUN), [Variable(vector(value(0, I32))) for _ in columns]
        for at in loop(0, minimum(matrix.inputs - first, RUN), BLOCK):
            held = [record.repeated_word(at + 2 * n) for n in range(BLOCK // 2)]
            for total, (start, half) in zip(totals, columns, strict=True):
                block = matrix.block(matrix.planes(start + (first + at) * matrix.step_bytes), half * lanes)
                for pair, weights in zip(held, block, strict=True):
                    total.set((total + pair_products(pair, weights)).settled())
                barrier()
        for n, total in enumerate(totals):
            sums.store(n * lanes, fma(total.to(F32), unit_of(record)[0], sums.load(n * lanes)))
    for n, scale in enumerate(scale for panel in panels for scale in matrix.group_scales(panel, value(0))):
        sums.store(n * lanes, sums.load(n * lanes) * scale)


def _multiply_panel(sums: Pointer, x: Pointer, rows: Value, matrix: Pairs, panel: Value) -> None:
    """All rows meet one run of weights while it is in the first-level cache."""
    lanes = target().lanes
    winograd = lanes == 8 and not target().vnni
    height = 4 if winograd else 6 if target().registers < 32 else 8
    whole = rows - rows % height
    # The tiles share out the prefetching of a later run, so that memory is busy all the while.
    pace = ceil_div(value(PAIRED_INPUTS * matrix.step_bytes), ceil_div(rows, height))
    unpacked = local(BLOCK // 2, RUN // BLOCK * 2 * lanes, "int32")
    for at in loop(0, rows * 2 * lanes, lanes):
        sums.store(at, 0.0)
    for first in loop(0, matrix.inputs, RUN):
        stored = matrix.planes(matrix.start(panel) + first * matrix.step_bytes)
        pairs = [unpacked.row(n) for n in range(BLOCK // 2)] if matrix.encoding == "int12" else stored
        cross_terms = matrix.cross_terms(panel, first // RUN) if winograd else None
        if cross_terms:
            (cross_terms + 8 * lanes).prefetch()
        inputs, records = minimum(padded(matrix.inputs) - first, RUN), x.row(first // RUN)
        run = _Run(matrix, stored, pairs, inputs, cross_terms, Variable(_PREFETCH_BYTES), pace)
        for row in loop(0, whole, height):
            run.tile(sums, records, row, height)
        for rest in range(1, height):
            with when((rows - whole).equals(rest)):
                run.tile(sums, records, whole, rest)


@dataclass(frozen=True)
class _Run:
    """One run of a panel."""

    matrix: Pairs
    stored: list[Pointer]
    pairs: list[Pointer]
    """The planes in 16 bits. For int12 the first tile fills them."""
    inputs: Value
    cross_terms: Pointer | None
    """Given for Winograd's identity."""
    ahead: Variable
    """How many bytes into the planes to prefetch next."""
    pace: Value

    def tile(self, sums: Pointer, x: Pointer, top: Value, rows: int) -> None:
        lanes, records = target().lanes, [x + (top + n) * RECORD for n in range(rows)]
        totals = [[Variable(self._initial(record, half)) for half in range(2)] for record in records]
        for first in loop(0, self.inputs, 2 * BLOCK):
            at = (first >> 2) * lanes
            if self.pairs is not self.stored:
                with when(top.equals(0)):
                    self._unpack(at)
            for n, plane in enumerate(self.pairs):
                if n < len(self.stored):
                    for line in range(0, 2 * BLOCK * self.matrix.step_bytes, CACHE_LINE):
                        (self.stored[n].cast("uint8") + self.ahead + line).prefetch()
                step = _add_crosswise if self.cross_terms else _add
                step(totals, [record + first + 2 * n for record in records], plane + at)
            self.ahead.add(self.pace)
        for row, record in enumerate(records):
            for half, total in enumerate(totals[row]):
                place = sums.row(top + row) + half * lanes
                place.store(0, fma(total.to(F32), unit_of(record)[0], place.load()))

    def _initial(self, record: Pointer, half: int) -> Value:
        if not self.cross_terms:
            return vector(value(0, I32))
        return self.cross_terms.load(half * target().lanes) + cross_term_of(record)[0]

    def _unpack(self, first: Value) -> None:
        for at in (first + n * target().lanes for n in range(4)):
            for plane, pair in zip(self.pairs, self.matrix.block(self.stored, at), strict=True):
                plane.store(at, pair)
            barrier()


def _add(totals: list[list[Variable]], steps: list[Pointer], weights: Pointer) -> None:
    """Add the products of one pair of inputs, and of the same pair in the next block."""
    for block in range(2):
        held = [weights.load((2 * block + half) * target().lanes) for half in range(2)]
        for row, source in zip(totals, steps, strict=True):
            pair = source.repeated_word(block * BLOCK)
            for total, items in zip(row, held, strict=True):
                total.set((total + pair_products(pair, items)).settled())
            barrier()


def _add_crosswise(totals: list[list[Variable]], steps: list[Pointer], weights: Pointer) -> None:
    """As `_add`, and the cross terms on top."""
    held = [weights.load(n * target().lanes) for n in range(4)]
    for row, source in zip(totals, steps, strict=True):
        a, b = source.repeated_word(), source.repeated_word(BLOCK)
        factors = [(_plus(a, w), _plus(b, v)) for v, w in zip(held[:2], held[2:], strict=True)]
        products = [pair_products(*each).settled() for each in factors]
        for total, product in zip(row, products, strict=True):
            total.set((total + product).settled())
        barrier()


def _plus(a: Value, b: Value) -> Value:
    return (a.recut(I16) + b.recut(I16)).recut(I32).settled()
