"""Matrix products and embedding lookups.

An output is one chain of multiply-adds along the inputs (one chain for each group of a quantized matrix,
added in order), whatever tile it falls in. So it does not depend on the other rows or on the threads.
"""

from bulkhead_kernels.cpu.native.flow import Span, loop, spans, when
from bulkhead_kernels.cpu.native.launch import Job
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, local
from bulkhead_kernels.cpu.native.values import (
    Value,
    Variable,
    ceil_div,
    fma,
    minimum,
    select,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.panels import STRIP_VECTORS, Panels
from bulkhead_kernels.operands import Encoding

TILE_ROWS = 6
TASK_ROWS = 16 * TILE_ROWS


def linear(
    job: Job, out: Pointer, x: Pointer, bias: Pointer, *given: Pointer | Value, encoding: Encoding
) -> None:
    matrix = Panels.of(encoding, given)
    bands = ceil_div(job.tokens, TASK_ROWS)
    task = job.task(bands * matrix.strips)
    band, strip = task // matrix.strips, task % matrix.strips
    first, last = job.tokens * band // bands, job.tokens * (band + 1) // bands
    multiply_strip(out.row(first), x.row(first), last - first, matrix, value(0), strip, bias)


def multiply_strip(
    out: Pointer, x: Pointer, rows: Value, matrix: Panels, member: Value, strip: Value, bias: Pointer | None
) -> None:
    """Compute one strip's outputs for up to TASK_ROWS rows, in tiles of nearly equal height."""
    width = STRIP_VECTORS * target().lanes
    panel = (member * matrix.strips + strip) * 2
    sums = local(TASK_ROWS, width)
    tiles = ceil_div(rows, TILE_ROWS)
    short, taller = rows // tiles, rows % tiles
    # The tiles share out the fetching of the next strip, so that memory is busy all the while.
    pace = ceil_div(value(2 * matrix.step_bytes), tiles)
    for tile in loop(0, tiles):
        first, height = tile * short + minimum(tile, taller), select(tile < taller, short + 1, short)
        ahead = matrix.start(panel + 2) + tile * pace * matrix.inputs
        for count in range(1, TILE_ROWS + 1):
            with when(height.equals(count)):
                _tile(sums.row(first), x.row(first), count, matrix, panel, ahead, pace)
    _write(
        out + strip * width, sums, rows, minimum(matrix.outputs - strip * width, width), bias, strip * width
    )


def _tile(
    sums: Pointer, x: Pointer, rows: int, matrix: Panels, panel: Value, ahead: Pointer, pace: Value
) -> None:
    lanes, panels = target().lanes, target().tile_vectors(rows) // 2
    lines = -(-panels * matrix.step_bytes // CACHE_LINE)
    stride = pace if panels == 2 else ceil_div(pace, 2)
    for part in loop(0, 2, panels):
        starts = [matrix.start(panel + part + n) for n in range(panels)]
        fetch = ahead + part * stride * matrix.inputs
        for group in loop(0, ceil_div(matrix.inputs, matrix.group) if matrix.is_scaled else 1):
            zeros = [matrix.group_zeros(panel + part + n, group) for n in range(panels)]
            totals = [[Variable(vector(0.0)) for _ in range(2 * panels)] for _ in range(rows)]
            begin = group * matrix.group
            end = minimum(begin + matrix.group, matrix.inputs) if matrix.is_scaled else matrix.inputs
            for index in loop(begin, end):
                for line in range(lines):
                    (fetch + index * stride + line * CACHE_LINE).prefetch()
                weights = [w for n in range(panels) for w in matrix.weights(starts[n], index, zeros[n])]
                accumulate(totals, [x.row(row)[index] for row in range(rows)], weights)
            if matrix.is_scaled:
                scales = [s for n in range(panels) for s in matrix.group_scales(panel + part + n, group)]
            for row in range(rows):
                place = sums.row(row) + part * 2 * lanes
                for n, total in enumerate(totals[row]):
                    if matrix.is_scaled:
                        total.set(fma(total, scales[n], select(group > 0, place.load(n * lanes), 0.0)))
                    place.store(n * lanes, total)


def accumulate(totals: list[list[Variable]], factors: list[Value], vectors: list[Value]) -> None:
    """Add the outer product of scalar `factors` and `vectors` to a tile."""
    for row, factor in zip(totals, factors, strict=True):
        repeated = vector(factor)
        for total, items in zip(row, vectors, strict=True):
            total.set(fma(repeated, items, total))


def _write(
    out: Pointer, sums: Pointer, rows: Value, width: Value, bias: Pointer | None, first: Value
) -> None:
    for row in loop(0, rows):
        for span in spans(width):
            result = Variable(sums.row(row).load(Span(span.start)))
            if bias is not None:
                with when(bias.given):
                    result.add((bias + first).load(span))
            out.row(row).store(span, result)


def embed(
    job: Job,
    out: Pointer,
    ids: Pointer,
    first: Value,
    scale: Value,
    *given: Pointer | Value,
    encoding: Encoding,
    add: bool,
) -> None:
    table, lanes = Panels.of(encoding, given), target().lanes
    for token in job.rows(table.inputs * 8):
        output, row = ids[token] - first, out.row(token)
        held = (output >= 0) & (output < table.outputs)
        with when(held):
            panel, lane, upper = output // (2 * lanes), output % lanes, (output & lanes) > 0
            for group in loop(0, ceil_div(table.inputs, table.group)):
                zeros = table.group_zeros(panel, group)
                factor = (
                    select(upper, *table.group_scales(panel, group)[::-1])[lane] if table.is_scaled else 1.0
                )
                for index in loop(group * table.group, minimum((group + 1) * table.group, table.inputs)):
                    low, high = table.weights(table.start(panel), index, zeros)
                    item = select(upper, high, low)[lane] * factor * scale
                    row[index] = row[index] + item if add else item
        if not add:
            with when(~held):
                for span in spans(table.inputs):
                    row.store(span, 0.0)
