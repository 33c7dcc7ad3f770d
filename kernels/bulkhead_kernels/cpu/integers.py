"""Matrix products in 16-bit integers, of which x86 multiplies twice as many in a step as of floats.

Weights lie in panels, by pairs of inputs: [pair, output, 2]. Each run of a row of activations is rounded
with a unit of its own, to a length that cannot overflow 32 bits against any weights. A run's sum is then
exact, and the runs are added in order, so an output depends on neither the other rows nor the threads.
"""

import math
from collections.abc import Callable

from bulkhead_kernels.cpu.gemm import STREAMS, TILE_ROWS, band_and_strip, finish, streams_of, tiles_of
from bulkhead_kernels.cpu.native.flow import leave, loop, spans, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, barrier, local
from bulkhead_kernels.cpu.native.values import (
    F32,
    I32,
    Value,
    Variable,
    ceil_div,
    fma,
    intrinsic,
    maximum,
    minimum,
    pair_products,
    select,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.panels import Panels, padded
from bulkhead_kernels.operands import INT16_LENGTH, INT16_RUN

ROUNDER = 1.5 * 2**23
"""Adding this rounds to an integer, and leaves that integer in the low bits."""
LARGEST = 32000.0

_UNROLL = 4
_LONGEST = 0.99 * 2**31 / INT16_LENGTH
_LEAST_UNIT = 2.0**-126

Tile = list[list[Variable]]


def clear_end(rounded: Pointer, inputs: Value) -> None:
    """Before a row is stored in whole vectors."""
    for at in loop(inputs & -target().lanes, padded(inputs), target().lanes):
        rounded.store(at, value(0, I32))


def pair_tile(
    sources: list[Pointer],
    starts: list[Pointer],
    pairs: tuple[Value | int, Value],
    fetch: Callable[[], None] | None = None,
) -> Tile:
    """The sums of these pairs of inputs, for each rounded row and each vector of each panel."""
    lanes = target().lanes
    totals = [[Variable(vector(value(0, I32))) for _ in range(2 * len(starts))] for _ in sources]
    for first in loop(*pairs, _UNROLL):
        if fetch:
            fetch()
        for pair in (first + n for n in range(_UNROLL)):
            for n, start in enumerate(starts):
                held = [start.load_pairs((2 * pair + half) * 2 * lanes) for half in range(2)]
                for row, source in zip(totals, sources, strict=True):
                    repeated = vector(source.cast("int32")[pair].to(I32))
                    for total, items in zip(row[2 * n :], held, strict=False):
                        total.set((total + pair_products(repeated, items)).settled())
                    barrier()
    return totals


def fetcher(panel: Pointer, size: Value, row: Value, rows: Value) -> Callable[[], None]:
    """For the tile at `row`. The tiles of a panel, of `size` elements, together prefetch a later panel."""
    per_round, line = _UNROLL * 4 * target().lanes, CACHE_LINE // (1 if panel.dtype == "int8" else 2)
    ahead = Variable(2 * size + row * size // rows)
    pace = ceil_div(value(per_round), ceil_div(rows, TILE_ROWS))

    def fetch() -> None:
        for offset in range(0, per_round, line):
            (panel + ahead + offset).prefetch()
        ahead.add(pace)

    return fetch


def round_runs(
    launch: Launch, rounded: Pointer, units: Pointer, x: Pointer, inputs: Value, per_token: Value
) -> None:
    for row in launch.rows(inputs * 2, per_token):
        round_row(rounded.row(row), units.row(row), x.row(row), inputs)


def round_row(rounded: Pointer, units: Pointer, x: Pointer, inputs: Value) -> None:
    """The unit of a run that is not finite is NaN, and so are its row's outputs."""
    clear_end(rounded, inputs)
    for first in loop(0, inputs, INT16_RUN):
        source, count = x + first, minimum(inputs - first, INT16_RUN)
        peaks, squares = Variable(vector(_LEAST_UNIT * LARGEST)), Variable(vector(0.0))
        for span in spans(count):
            peaks.set(maximum(peaks, intrinsic("fabs", source.load(span))))
        # As fractions of the peak, the squares neither overflow nor vanish.
        peak = peaks.fold(maximum)
        inverse = 1.0 / peak
        for span in spans(count):
            fraction = source.load(span) * inverse
            squares.set(fma(fraction, fraction, squares))
        length = intrinsic("sqrt", squares.sum())
        unit = peak * maximum(length / _LONGEST, 1 / LARGEST)
        units[first // INT16_RUN] = select(peak < math.inf, unit, math.nan)
        steps = 1.0 / unit
        for span in spans(count):
            rounded.store(first + span.start, fma(source.load(span), steps, ROUNDER).bits_as(I32))


def linear(
    launch: Launch, out: Pointer, x: Pointer, units: Pointer, bias: Pointer, *given: Pointer | Value
) -> None:
    matrix, width = Panels.of("int16", given), 2 * target().lanes
    with when(launch.tokens.equals(1)):
        streams, sums = streams_of(launch, ceil_div(matrix.outputs, width)), local(1, STREAMS * width)
        multiply_panels(sums, x, units, matrix, [panel for panel, _ in streams])
        for n, (panel, wanted) in enumerate(streams):
            with when(wanted):
                finish(out, sums + n * width, panel * width, width, matrix, bias)
        leave()
    top, rows, strip = band_and_strip(launch, matrix)
    multiply_strip(out.row(top), x.row(top), units.row(top), rows, matrix, value(0), strip, bias)


def multiply_stacked(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    units: Pointer,
    bands: Pointer,
    bias: Pointer,
    *given: Pointer | Value,
) -> None:
    """As `experts.multiply`."""
    matrix = Panels.of("int16", given)
    task = launch.task(bands[0] * matrix.strips)
    band, strip = bands.row(1 + task // matrix.strips), task % matrix.strips
    member, top, rows = band[0], band[1], band[2]
    multiply_strip(out.row(top), x.row(top), units.row(top), rows, matrix, member, strip, bias.row(member))


def multiply_panels(sums: Pointer, x: Pointer, units: Pointer, matrix: Panels, panels: list[Value]) -> None:
    """One rounded row's outputs in these panels, side by side."""
    _tile(sums, x, units, 1, matrix, panels)


def multiply_strip(
    out: Pointer,
    x: Pointer,
    units: Pointer,
    rows: Value,
    matrix: Panels,
    member: Value,
    strip: Value,
    bias: Pointer,
) -> None:
    width = 2 * target().lanes
    sums = local(TILE_ROWS, width)
    for within in loop(2 * strip, minimum(2 * strip + 2, ceil_div(matrix.outputs, width))):
        panel = member * matrix.strips * 2 + within
        for row, count in tiles_of(rows):
            fetch = fetcher(matrix.start(panel).cast("int16"), matrix.panel_bytes // 2, row, rows)
            _tile(sums, x.row(row), units.row(row), count, matrix, [panel], fetch)
            for offset in loop(0, count):
                finish(out.row(row + offset), sums.row(offset), within * width, width, matrix, bias)


def _tile(
    sums: Pointer,
    x: Pointer,
    units: Pointer,
    rows: int,
    matrix: Panels,
    panels: list[Value],
    fetch: Callable[[], None] | None = None,
) -> None:
    lanes, end = target().lanes, padded(matrix.inputs) // 2
    sources = [x.row(row).pinned() for row in range(rows)]
    starts = [matrix.start(panel).cast("int16").pinned() for panel in panels]
    for run in loop(0, ceil_div(matrix.inputs, INT16_RUN)):
        first = run * (INT16_RUN // 2)
        totals = pair_tile(sources, starts, (first, minimum(first + INT16_RUN // 2, end)), fetch)
        for row in range(rows):
            for n, total in enumerate(totals[row]):
                place = sums.row(row) + n * lanes
                place.store(0, fma(total.to(F32), units.row(row)[run], select(run > 0, place.load(), 0.0)))
                barrier()
    for n, scale in enumerate(scale for panel in panels for scale in matrix.group_scales(panel, value(0))):
        for row in range(rows):
            sums.row(row).store(n * lanes, sums.row(row).load(n * lanes) * scale)
