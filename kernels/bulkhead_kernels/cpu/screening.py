"""Finds the largest output of a matrix product without computing most of the others.

An argmax index holds each weight as `mean[input] + spread[input] * scale[output] * byte`, and for each output
the length of what that misses, its slack. By Cauchy and Schwarz an integer product with the bytes then
gives every output a ceiling. Only panels whose ceiling reaches the best output so far are computed, by
the matrix's own kernel, so the result is that of the whole product to the last bit. A matrix of int16
multiplies rounded rows, so those are the rows that its ceilings are for.

Taking out each input's mean and spread is what makes the ceilings tight on trained models.
"""

import math
from collections.abc import Callable

from bulkhead_kernels.cpu import gemm
from bulkhead_kernels.cpu.functions import ROUNDER
from bulkhead_kernels.cpu.int16 import gemm as int16_gemm
from bulkhead_kernels.cpu.int16.layout import Pairs
from bulkhead_kernels.cpu.int16.rows import RECORD, RUN, round_row, unit_of
from bulkhead_kernels.cpu.native.flow import leave, loop, spans, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer, barrier, local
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
from bulkhead_kernels.cpu.tiling import ROUND_PAIRS, STREAMS, TASK_ROWS, fetcher, streams_of, tiles_of
from bulkhead_kernels.operands import INT16_ENCODINGS, Encoding

FACTS = UNIT, LENGTH, MISS, OFFSET = range(4)
"""Of a rounded row: the worth of one step, its length, what rounding can add for each unit of an output's
scale, and its product with the means."""

_BYTE, _LARGEST_STEP = 127, 32000.0
_SAMPLED_PANELS, _SURVEYED_INPUTS = 256, 16
_SMALL = 1e-15
"""Its square is still a normal float32, so no length is lost to underflow."""


def _length(squares: Value, inputs: Value) -> Value:
    """Never less than the true length, for all of float32's rounding."""
    return (intrinsic("sqrt", squares) + intrinsic("sqrt", inputs.to(F32)) * _SMALL) * (1.0 + _error(inputs))


def _error(inputs: Value) -> Value:
    """The most that a float32 sum of so many products is off, as a fraction of their magnitudes, and more."""
    return (inputs + 16).to(F32) * 2.0**-23


def _nearest(x: Value) -> Value:
    return x + ROUNDER - ROUNDER


def _matrix(encoding: Encoding, given: tuple[Pointer | Value, ...]) -> Panels:
    return (Pairs if encoding in INT16_ENCODINGS else Panels).of(encoding, given)


def _weights(matrix: Panels, panel: Value, index: Value) -> list[Value]:
    steps, scales = matrix.weights(matrix.start(panel), index, []), matrix.group_scales(panel, value(0))
    return [each * scale for each, scale in zip(steps, scales, strict=True)] if scales else steps


def survey(launch: Launch, columns: Pointer, *given: Pointer | Value, encoding: Encoding) -> None:
    """Estimate each input's mean and spread. Any finite values are correct, and good ones are fast."""
    matrix = _matrix(encoding, given)
    panels = maximum(matrix.outputs // (2 * target().lanes), 1)
    step = ceil_div(panels, _SAMPLED_PANELS)
    count = (ceil_div(panels, step) * 2 * target().lanes).to(F32)
    first = launch.task(ceil_div(matrix.inputs, _SURVEYED_INPUTS)) * _SURVEYED_INPUTS
    for index in loop(first, minimum(first + _SURVEYED_INPUTS, matrix.inputs)):
        total, squares = Variable(vector(0.0)), Variable(vector(0.0))
        for panel in loop(0, panels, step):
            for weights in _weights(matrix, panel, index):
                total.add(weights)
                squares.set(fma(weights, weights, squares))
        mean = total.sum() / count
        # A little of the mean stays in, or an input that hardly varies would get a huge slack.
        spread = intrinsic("sqrt", squares.sum() / count - 0.99 * mean * mean)
        usable = (spread > _SMALL) & (spread < 1 / _SMALL)
        columns[index], columns.row(1)[index] = select(usable, mean, 0.0), select(usable, spread, 1.0)


def draw(
    launch: Launch,
    data: Pointer,
    outputs: Pointer,
    columns: Pointer,
    *given: Pointer | Value,
    encoding: Encoding,
) -> None:
    """Fill a panel of the argmax index. It holds pairs of inputs: [pair, output, 2]."""
    matrix, lanes = _matrix(encoding, given), target().lanes
    panel = launch.task(ceil_div(matrix.outputs, 2 * lanes))
    for half in range(2):

        def parts(index: Value, half: int = half) -> tuple[Value, Value]:
            weight, inverse = (
                _weights(matrix, panel, index)[half],
                1.0 / columns.row(1)[index],
            )
            return (weight - columns[index]) * inverse, intrinsic("fabs", columns[index]) * inverse

        peak, sizes, misses = Variable(vector(_SMALL)), Variable(vector(0.0)), Variable(vector(0.0))
        for index in loop(0, matrix.inputs):
            rest, mean = parts(index)
            size = intrinsic("fabs", rest)
            peak.set(maximum(peak, size))
            sizes.set(fma(size + mean, size + mean, sizes))
        scale, inverse = peak / _BYTE, _BYTE / peak
        for index in loop(0, matrix.inputs, 2):
            pair = []
            for one in (index, index + 1):
                rest = select(one < matrix.inputs, parts(minimum(one, matrix.inputs - 1))[0], 0.0)
                steps = _nearest(rest * inverse)
                misses.set(fma(rest - steps * scale, rest - steps * scale, misses))
                pair.append((steps + ROUNDER).bits_as(I32) & 0xFF)
            data.row(panel).cast("int16").store(index * lanes + half * lanes, pair[0] | (pair[1] << 8))
        # The second term covers the rounding of the true product, and of the offset.
        slack = _length(misses, matrix.inputs) + _length(sizes, matrix.inputs) * _error(matrix.inputs) * 2.0
        outputs.row(panel).store(half * lanes, scale)
        outputs.row(panel).store((2 + half) * lanes, slack)


def gather(
    launch: Launch, out: Pointer, records: Pointer, x: Pointer, rows: Pointer, inputs: Value, *, rounds: bool
) -> None:
    """Copy the wanted rows as the matrix will see them. One that `rounds` also gets their records."""
    for row in launch.rows(inputs * 4):
        source, mine = x.row(rows[row]), records + row * RECORD
        if rounds:
            round_row(mine, source, inputs)
        for span in spans(inputs):
            if rounds:
                record = mine.row(span.start // RUN)
                out.row(row).store(span, record.load(span.start % RUN).to(F32) * unit_of(record)[0])
            else:
                out.row(row).store(span, source.load(span))


def round_rows(
    launch: Launch, rounded: Pointer, facts: Pointer, x: Pointer, columns: Pointer, inputs: Value
) -> None:
    """Bring rows of `x`, times the spreads, to 16-bit integers whose products cannot overflow 32 bits."""
    for row in launch.rows(inputs * 4):
        source, root = x.row(row), intrinsic("sqrt", inputs.to(F32))
        peak, squares, offset = (Variable(vector(0.0)) for _ in range(3))
        for span in spans(inputs):
            items = source.load(span) * columns.row(1).load(span)
            peak.set(maximum(peak, intrinsic("fabs", items)))
            squares.set(fma(items, items, squares))
            offset.set(fma(source.load(span), columns.load(span), offset))
        length = _length(squares.sum(), inputs)
        unit = maximum(peak.fold(maximum) / _LARGEST_STEP, length * root * (_BYTE / 2**30))
        _clear_end(rounded.row(row), inputs)
        for span in spans(inputs):
            steps = source.load(span) * columns.row(1).load(span) / unit + ROUNDER
            rounded.row(row).store(span.start, steps.bits_as(I32))
        mine = facts.row(row)
        mine[UNIT], mine[LENGTH], mine[OFFSET] = unit, length, offset.sum()
        mine[MISS] = unit * inputs.to(F32) * (0.51 * _BYTE)


def screen(
    launch: Launch,
    ceilings: Pointer,
    rounded: Pointer,
    facts: Pointer,
    data: Pointer,
    outputs: Pointer,
    inputs: Value,
    panels: Value,
) -> None:
    """For each row and panel, a number that none of its outputs exceeds. It is infinite for a NaN."""

    def bound(rows: list[Value], some: list[Value], fetch: Callable[[], None] | None = None) -> None:
        sources, starts = [rounded.row(row).pinned() for row in rows], [data.row(n).pinned() for n in some]
        totals = _pair_tile(sources, starts, padded(inputs) // 2, fetch)
        for row, sums in zip(rows, totals, strict=True):
            for n, panel in enumerate(some):
                ceilings.row(row)[panel] = _ceiling(
                    sums[2 * n : 2 * n + 2], facts.row(row), outputs.row(panel)
                )

    with when(launch.tokens.equals(1)):
        bound([value(0)], [panel for panel, _ in streams_of(launch, panels)])
        leave()
    first = launch.task(ceil_div(panels, STREAMS)) * STREAMS
    for band in loop(0, launch.tokens, TASK_ROWS):
        rows = minimum(launch.tokens - band, TASK_ROWS)
        for panel in loop(first, minimum(first + STREAMS, panels)):
            for row, count in tiles_of(rows):
                fetch = fetcher(data.row(panel), value(data.stride), row, rows)
                bound([band + row + n for n in range(count)], [panel], fetch)


def _clear_end(rounded: Pointer, inputs: Value) -> None:
    """Before a row is stored in whole vectors."""
    for at in loop(inputs & -target().lanes, padded(inputs), target().lanes):
        rounded.store(at, value(0, I32))


def _pair_tile(
    sources: list[Pointer], starts: list[Pointer], pairs: Value, fetch: Callable[[], None] | None
) -> list[list[Variable]]:
    """The sums of so many pairs of inputs, for each rounded row and each vector of each panel."""
    lanes = target().lanes
    totals = [[Variable(vector(value(0, I32))) for _ in range(2 * len(starts))] for _ in sources]
    for first in loop(0, pairs, ROUND_PAIRS):
        if fetch:
            fetch()
        for pair in (first + n for n in range(ROUND_PAIRS)):
            for n, start in enumerate(starts):
                held = [start.load_pairs((2 * pair + half) * 2 * lanes) for half in range(2)]
                for row, source in zip(totals, sources, strict=True):
                    repeated = source.repeated_word(2 * pair)
                    for total, items in zip(row[2 * n :], held, strict=False):
                        total.set((total + pair_products(repeated, items)).settled())
                    barrier()
    return totals


def _ceiling(sums: list[Variable], facts: Pointer, outputs: Pointer) -> Value:
    lanes, halves = target().lanes, []
    for half, total in enumerate(sums):
        estimate = fma(total.to(F32), facts[UNIT], facts[MISS]) * outputs.load(half * lanes)
        ceiling = fma(outputs.load((2 + half) * lanes), facts[LENGTH], estimate) + facts[OFFSET]
        halves.append(select(intrinsic("fabs", ceiling) < math.inf, ceiling, math.inf))
    return maximum(*halves).fold(maximum)


def choose(
    launch: Launch,
    out: Pointer,
    ceilings: Pointer,
    x: Pointer,
    count: Value,
    *given: Pointer | Value,
    encoding: Encoding,
) -> None:
    """The largest of the first `count` outputs, and its number."""
    matrix, lanes = _matrix(encoding, given), target().lanes
    row, panels = launch.task(launch.tokens), ceil_div(count, 2 * lanes)
    mine, result, sums = ceilings.row(row), out.row(row), local(1, 2 * lanes)
    best, winner = Variable(-math.inf), Variable(0)
    highest = Variable(vector(-math.inf))
    for span in spans(panels):
        highest.set(maximum(highest, span.keep(mine.load(span), -math.inf)))
    # The likeliest panel goes first, and then few others can reach its best.
    bar = Variable(highest.fold(maximum))
    for _ in loop(0, 2):
        for span in spans(panels):
            with when((span.keep(mine.load(span), -math.inf) >= bar).any()):
                for panel in loop(span.start, minimum(span.start + lanes, panels)):
                    with when((mine[panel] >= bar) & (mine[panel] >= best)):
                        if isinstance(matrix, Pairs):
                            int16_gemm.multiply_panels(sums, x + row * RECORD, matrix, [panel])
                        else:
                            gemm.multiply_panels(sums, x.row(row), matrix, [panel])
                        mine[panel] = math.nan
                        for output in loop(panel * 2 * lanes, minimum((panel + 1) * 2 * lanes, count)):
                            found = sums[output - panel * 2 * lanes]
                            with when(found.differs(found)):
                                result[0], result[1] = math.nan, 0.0
                                leave()
                            with when((found > best) | (found.equals(best) & (output < winner))):
                                best.set(found)
                                winner.set(output)
        bar.set(best)
    result[0], result[1] = best, winner.to(F32)
