"""Attention for encoders, straight from the packed queries, keys and values.

A vector's lanes are queries, so keys and values are read where they lie and nothing is summed across lanes.
A query adds up its keys one by one, and one that it cannot see adds an exact zero. The running softmax
rescales only by powers of two, which round nothing. So a result does not depend on where in the batch its
input lies, although tiles and chunks do.
"""

import math
from collections.abc import Iterator

from bulkhead_kernels.cpu.functions import LOG2_E, exp2, exp2_less, nearest_even
from bulkhead_kernels.cpu.gemm import accumulate
from bulkhead_kernels.cpu.native.flow import as_long_as, loop, unrolled, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, local
from bulkhead_kernels.cpu.native.values import (
    Value,
    Variable,
    ceil_div,
    maximum,
    minimum,
    select,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.paging import rotate_halves
from bulkhead_kernels.cpu.tiling import TILE_ROWS

_CHUNK = 8 * TILE_ROWS
_UNROLL = 2
_SPARE_REGISTERS = 6
_LOWEST = -(2.0**21)
"""A peak below every score, and within the range of `exp2_less`."""


def rotate(launch: Launch, qkv: Pointer, angles: Pointer, heads: Value, *, head_size: int) -> None:
    for token in launch.rows(heads * head_size):
        for head in loop(0, heads):
            rotate_halves(qkv.row(token) + head * head_size, angles.row(token), head_size // 2)


def attention(
    launch: Launch,
    out: Pointer,
    qkv: Pointer,
    firsts: Pointer,
    ends: Pointer,
    heads: Value,
    kv_heads: Value,
    scale: Value,
    *,
    head_size: int,
) -> None:
    """A task takes one head and a tile's worth of tokens, one input at a time."""
    lanes, most = target().lanes, target().tile_vectors(TILE_ROWS, _SPARE_REGISTERS)
    tiles = ceil_div(launch.tokens, most * lanes)
    task = launch.task(tiles * heads)
    head, begin = task // tiles, Variable(task % tiles * most * lanes)
    stop = minimum(begin + most * lanes, launch.tokens)
    keys = qkv + (heads + head // (heads // kv_heads)) * head_size
    tile = _Tile(head_size, most * lanes, keys, keys + kv_heads * head_size)
    with as_long_as(lambda: begin < stop):
        end = Variable(begin + 1)
        with as_long_as(lambda: (end < stop) & (firsts[minimum(end, stop - 1)] < ends[begin])):
            end.add(1)
        vectors = ceil_div(end - begin, lanes)
        # Spare lanes repeat the last query.
        for lane in loop(0, vectors * lanes):
            token = minimum(begin + lane, end - 1)
            tile.begin(lane, qkv.row(token) + head * head_size, scale * LOG2_E, firsts[token], ends[token])
        for chunk in loop(firsts[begin], ends[end - 1], _CHUNK):
            count = minimum(ends[end - 1] - chunk, _CHUNK)
            at_edge = (chunk < firsts[end - 1]) | (chunk + count > ends[begin])
            for width in range(1, most + 1):
                with when(vectors.equals(width)):
                    tile.attend(range(0, width * lanes, lanes), chunk, count, at_edge)
        tile.finish(out.row(begin) + head * head_size, end - begin)
        begin.set(end)


class _Tile:
    """The running softmax of some queries. Each array has a column for each query. Scores are in base 2."""

    def __init__(self, head_size: int, width: int, keys: Pointer, values: Pointer) -> None:
        self._size, self._keys, self._values = head_size, keys, values
        self._queries, self._outputs = local(head_size, width), local(head_size, width)
        self._scores = local(_CHUNK, width)
        self._peaks, self._masses, self._decays = (local(1, width) for _ in range(3))
        self._firsts, self._ends = (local(1, width, "int32") for _ in range(2))

    def begin(self, lane: Value, query: Pointer, scale: Value, first: Value, end: Value) -> None:
        self._firsts[lane], self._ends[lane] = first, end
        self._peaks[lane], self._masses[lane] = _LOWEST, 0.0
        for element in loop(0, self._size):
            self._queries.row(element)[lane] = query[element] * scale
        with when((lane % target().lanes).equals(0)):
            for element in loop(0, self._size):
                self._outputs.row(element).store(lane, 0.0)

    def attend(self, columns: range, chunk: Value, count: Value, at_edge: Value) -> None:
        self._score(columns, chunk, count)
        with when(at_edge):
            for key in loop(0, count):
                for at in columns:
                    seen = (self._firsts.load(at) <= chunk + key) & (self._ends.load(at) > chunk + key)
                    self._scores.row(key).store(at, select(seen, self._scores.row(key).load(at), -math.inf))
        self._weigh(columns, count)
        self._mix(columns, chunk, count)

    def finish(self, out: Pointer, queries: Value) -> None:
        for at in loop(0, queries, target().lanes):
            for element in loop(0, self._size):
                self._outputs.row(element).store(
                    at, self._outputs.row(element).load(at) / self._masses.load(at)
                )
        for lane in loop(0, queries):
            for element in loop(0, self._size):
                out.row(lane)[element] = self._outputs.row(element)[lane]

    def _score(self, columns: range, chunk: Value, count: Value) -> None:
        for first in loop(0, count, TILE_ROWS):
            # A short last group repeats its last key.
            tokens = [chunk + minimum(first + n, count - 1) for n in range(TILE_ROWS)]
            keys = [self._keys.row(token).pinned() for token in tokens]
            for token in tokens:
                for line in range(0, self._size, CACHE_LINE // 4):
                    (self._keys.row(token + _CHUNK) + line).prefetch()
                    (self._values.row(token) + line).prefetch()
            totals = [[Variable(vector(0.0)) for _ in columns] for _ in keys]
            for elements in unrolled(0, self._size, _UNROLL):
                for element in elements:
                    queries = map(self._queries.row(element).load, columns)
                    accumulate(totals, [key + element for key in keys], queries)
            for n, sums in enumerate(totals):
                for at, total in zip(columns, sums, strict=True):
                    self._scores.row(first + n).store(at, total)

    def _weigh(self, columns: range, count: Value) -> None:
        """Turn scores into weights, relative to an even whole number near the highest score so far."""
        highest = [Variable(self._peaks.load(at)) for at in columns]
        for key in loop(0, count):
            for at, items in zip(columns, highest, strict=True):
                items.set(maximum(items, self._scores.row(key).load(at)))
        peaks, masses = [nearest_even(items) for items in highest], []
        for at, peak in zip(columns, peaks, strict=True):
            decay = exp2(self._peaks.load(at) - peak)
            self._peaks.store(at, peak)
            self._decays.store(at, decay)
            masses.append(Variable(self._masses.load(at) * decay))
        for key in loop(0, count):
            for at, peak, mass in zip(columns, peaks, masses, strict=True):
                weights = exp2_less(self._scores.row(key).load(at), peak)
                self._scores.row(key).store(at, weights)
                mass.add(weights)
        for at, mass in zip(columns, masses, strict=True):
            self._masses.store(at, mass)

    def _mix(self, columns: range, chunk: Value, count: Value) -> None:
        for first, height in self._element_groups():
            places = [self._outputs.row(first + n) for n in range(height)]
            totals = [
                [Variable(place.load(at) * self._decays.load(at)) for at in columns] for place in places
            ]
            for keys in unrolled(0, count, _UNROLL):
                for key in keys:
                    elements = self._values.row(chunk + key) + first
                    weights = map(self._scores.row(key).load, columns)
                    accumulate(totals, [elements + n for n in range(height)], weights)
            for place, sums in zip(places, totals, strict=True):
                for at, total in zip(columns, sums, strict=True):
                    place.store(at, total)

    def _element_groups(self) -> Iterator[tuple[Value, int]]:
        """Loop over a head in groups of nearly equal height: each one's first element, and its height."""
        groups = -(-self._size // TILE_ROWS)
        short, taller = divmod(self._size, groups)
        middle = taller * (short + 1)
        for start, stop, height in ((0, middle, short + 1), (middle, self._size, short)):
            if start < stop:
                for first in loop(value(start), stop, height):
                    yield first, height
