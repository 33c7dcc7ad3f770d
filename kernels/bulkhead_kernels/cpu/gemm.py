"""Matrix products in float32.

An output is one chain of multiply-adds along the inputs (one chain for each group of a quantized matrix,
added in order), whatever tile it falls in. So it does not depend on the other rows or on the threads.
"""

import itertools
from collections.abc import Iterable

from bulkhead_kernels.cpu.native.flow import loop, unrolled, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, barrier, local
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
from bulkhead_kernels.cpu.tiling import TILE_ROWS, finish, strip_task
from bulkhead_kernels.operands import Encoding

_UNROLL = 4
_SPARE_REGISTERS = 6
_PREFETCH_BYTES = 1536


def multiply(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    bands: Pointer,
    bias: Pointer,
    *given: Pointer | Value,
    encoding: Encoding,
) -> None:
    matrix = Panels.of(encoding, given)
    member, top, rows, strip = strip_task(
        launch, out, bands, bias, matrix, lambda sums, panels: multiply_panels(sums, x, matrix, panels)
    )
    # A missing bias has a stride of 0, and so each of its rows is missing too.
    multiply_strip(out.row(top), x.row(top), rows, matrix, member, strip, bias.row(member))


def multiply_panels(sums: Pointer, x: Pointer, matrix: Panels, panels: list[Value]) -> None:
    """One row's outputs in these panels, side by side."""
    _tile(sums, [x], matrix, panels)


def multiply_strip(
    out: Pointer, x: Pointer, rows: Value, matrix: Panels, member: Value, strip: Value, bias: Pointer | None
) -> None:
    """Compute one strip's outputs, in tiles of nearly equal height."""
    width = STRIP_VECTORS * target().lanes
    panel = (member * matrix.strips + strip) * 2
    sums = local(TILE_ROWS, width)
    tiles = ceil_div(rows, TILE_ROWS)
    short, taller = rows // tiles, rows % tiles
    # One tile prefetches just ahead of itself. Several share out the next strip, so that memory is busy
    # all the while.
    pace = ceil_div(value(_UNROLL * matrix.step_bytes), tiles)
    lead = select(tiles.equals(1), _PREFETCH_BYTES, 2 * matrix.panel_bytes)
    for tile in loop(0, tiles):
        first, height = tile * short + minimum(tile, taller), select(tile < taller, short + 1, short)
        ahead = lead + tile * matrix.panel_bytes // tiles
        for count in range(1, TILE_ROWS + 1):
            with when(height.equals(count)):
                together = target().tile_vectors(count, _SPARE_REGISTERS) // 2
                sources = [x.row(first + row).pinned() for row in range(count)]
                for part in loop(0, 2, together):
                    panels = [panel + part + n for n in range(together)]
                    _tile(sums + part * (width // 2), sources, matrix, panels, (ahead, pace))
        for row in loop(0, height):
            finish(out.row(first + row), sums.row(row), strip * width, width, matrix, bias)


def _tile(
    sums: Pointer,
    sources: list[Pointer],
    matrix: Panels,
    panels: list[Value],
    prefetch: tuple[Value, Value] | None = None,
) -> None:
    """`prefetch` is how many bytes ahead to start, and how many to move on for each unrolled round."""
    lanes, together = target().lanes, len(panels)
    lines = -(-_UNROLL * matrix.step_bytes // CACHE_LINE)
    starts = [matrix.start(panel).pinned() for panel in panels]
    ahead, pace = prefetch or (value(0), value(0))
    turn, fetched = select(ahead < matrix.panel_bytes, matrix.panel_bytes, 2**62), Variable(ahead)
    for group, inputs in matrix.groups():
        zeros = [matrix.group_zeros(panel, group) for panel in panels]
        totals = [[Variable(vector(0.0)) for _ in range(2 * together)] for _ in sources]
        for indices in unrolled(*inputs, _UNROLL):
            if prefetch and len(indices) == _UNROLL:
                # Two panels that are read side by side are followed by the next strip's two.
                offset = fetched + select(fetched >= turn, (together - 1) * matrix.panel_bytes, 0)
                for start, line in itertools.product(starts, range(lines)):
                    (start + offset + line * CACHE_LINE).prefetch()
                fetched.add(pace)
            for index in indices:
                weights = map(matrix.weights, starts, [index] * together, zeros)
                accumulate(
                    totals, [source + index for source in sources], itertools.chain.from_iterable(weights)
                )
        scales = [scale for panel in panels for scale in matrix.group_scales(panel, group)]
        for row, n in itertools.product(range(len(sources)), range(2 * together)):
            place, total = sums.row(row) + n * lanes, totals[row][n]
            place.store(0, fma(total, scales[n], select(group > 0, place.load(), 0.0)) if scales else total)


def accumulate(totals: list[list[Variable]], factors: list[Pointer], vectors: Iterable[Value]) -> None:
    """Add the outer product of the scalars at `factors` and of `vectors` to a tile.

    The shorter side stays in registers while the other passes through one, so `vectors` may load lazily.
    """
    if len(factors) < len(totals[0]):
        held = [vector(factor[0]) for factor in factors]
        for column, items in enumerate(vectors):
            for row, repeated in zip(totals, held, strict=True):
                row[column].set(fma(repeated, items, row[column]))
            barrier()
    else:
        held = list(vectors)
        for row, factor in zip(totals, factors, strict=True):
            repeated = vector(factor[0])
            for total, items in zip(row, held, strict=True):
                total.set(fma(repeated, items, total))
            barrier()
