"""How a matrix product is cut into tasks and tiles, whatever its arithmetic.

A task is one strip of outputs for a band of rows. A single row has tasks of its own, which suit memory.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from bulkhead_kernels.cpu.native.flow import leave, loop, spans, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, local
from bulkhead_kernels.cpu.native.values import Value, Variable, ceil_div, minimum, select, target, value
from bulkhead_kernels.cpu.panels import Panels

STREAMS = 4
TILE_ROWS = 6
TASK_ROWS = 16 * TILE_ROWS
ROUND_PAIRS = 4
"""Pairs of vectors that a tile takes between two calls of its fetcher."""


class StripTask(NamedTuple):
    member: Value
    """Of a stack of experts."""
    top: Value
    rows: Value
    strip: Value


def strip_task(
    launch: Launch,
    out: Pointer,
    bands: Pointer,
    bias: Pointer,
    matrix: Panels,
    one_row: Callable[[Pointer, list[Value]], None],
    streams: int = STREAMS,
) -> StripTask:
    """The kernel's task. `bands` are those of `experts.py`, and None for a plain product.

    A plain product of a single row ends here, once `one_row` has given the sums of some panels.
    """
    if bands.dtype == "int32":
        task = launch.task(bands[0] * matrix.strips)
        band = bands.row(1 + task // matrix.strips)
        return StripTask(band[0], band[1], band[2], task % matrix.strips)
    with when(launch.tokens.equals(1)):
        width = 2 * target().lanes
        panels, sums = streams_of(launch, ceil_div(matrix.outputs, width), streams), local(1, streams * width)
        one_row(sums, [panel for panel, _ in panels])
        for n, (panel, wanted) in enumerate(panels):
            with when(wanted):
                finish(out, sums + n * width, panel * width, width, matrix, bias)
        leave()
    count = ceil_div(launch.tokens, TASK_ROWS)
    task = launch.task(count * matrix.strips)
    top, end = (launch.tokens * (task // matrix.strips + n) // count for n in range(2))
    return StripTask(value(0), top, end - top, task % matrix.strips)


def streams_of(launch: Launch, panels: Value, streams: int = STREAMS) -> list[tuple[Value, Value]]:
    """A task's panels for a single row, each with whether it is more than a repeat of the task's first.

    Only memory's speed counts then, and that is best for a few long streams with no prefetch of ours. So
    each thread has an equal part of the panels, and a task takes one from each of `streams` pieces of a part.
    """
    parts = minimum(launch.threads, ceil_div(panels, streams))
    length = ceil_div(ceil_div(panels, parts), streams)
    task = launch.task(parts * length)
    part = task // length
    first, stop = panels * part // parts + task % length, panels * (part + 1) // parts
    with when(first >= stop):
        leave()
    wanted = [first + n * length < stop for n in range(streams)]
    return [(select(inside, first + n * length, first), inside) for n, inside in enumerate(wanted)]


def tiles_of(rows: Value) -> Iterator[tuple[Value, int]]:
    """Loop over tiles of nearly equal height: each one's first row, and its height as a constant."""
    tiles = ceil_div(rows, TILE_ROWS)
    short, taller = rows // tiles, rows % tiles
    for tile in loop(0, tiles):
        first, height = tile * short + minimum(tile, taller), select(tile < taller, short + 1, short)
        for count in range(1, TILE_ROWS + 1):
            with when(height.equals(count)):
                yield first, count


def fetcher(panel: Pointer, size: Value, row: Value, rows: Value) -> Callable[[], None]:
    """For the tile at `row`. The tiles of a panel, of `size` elements, together prefetch a later panel."""
    per_round, line = ROUND_PAIRS * 4 * target().lanes, CACHE_LINE // (1 if panel.dtype == "int8" else 2)
    ahead = Variable(2 * size + row * size // rows)
    pace = ceil_div(value(per_round), ceil_div(rows, TILE_ROWS))

    def fetch() -> None:
        for offset in range(0, per_round, line):
            (panel + ahead + offset).prefetch()
        ahead.add(pace)

    return fetch


def finish(
    out: Pointer, sums: Pointer, first: Value, width: int, matrix: Panels, bias: Pointer | None
) -> None:
    """Store one row's sums as the outputs from `first` on."""
    for span in spans(minimum(matrix.outputs - first, width)):
        result = Variable(sums.load(span.start))
        if bias is not None:
            with when(bias.given):
                result.add((bias + first).load(span))
        (out + first).store(span, result)
