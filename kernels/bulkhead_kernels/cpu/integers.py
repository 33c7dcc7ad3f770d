"""What the products in integers share."""

from collections.abc import Callable

from bulkhead_kernels.cpu.gemm import TILE_ROWS
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer
from bulkhead_kernels.cpu.native.values import (
    Value,
    Variable,
    ceil_div,
    target,
    value,
)

ROUNDER = 1.5 * 2**23
"""Adding this rounds to an integer, and leaves that integer in the low bits."""

UNROLL = 4
"""Pairs of vectors that a tile takes between two calls of its fetcher."""


def fetcher(panel: Pointer, size: Value, row: Value, rows: Value) -> Callable[[], None]:
    """For the tile at `row`. The tiles of a panel, of `size` elements, together prefetch a later panel."""
    per_round, line = UNROLL * 4 * target().lanes, CACHE_LINE // (1 if panel.dtype == "int8" else 2)
    ahead = Variable(2 * size + row * size // rows)
    pace = ceil_div(value(per_round), ceil_div(rows, TILE_ROWS))

    def fetch() -> None:
        for offset in range(0, per_round, line):
            (panel + ahead + offset).prefetch()
        ahead.add(pace)

    return fetch
