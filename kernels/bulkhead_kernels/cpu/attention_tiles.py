"""Paged attention's inner loops: one chunk of one KV head, against a tile of rows at a time.

Each chunk of an fp8 cache is first widened to float16, once for all of the task's rows.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from bulkhead_kernels.cpu.functions import LOG2_E, exp2, tanh
from bulkhead_kernels.cpu.gemm import accumulate
from bulkhead_kernels.cpu.native import e4m3
from bulkhead_kernels.cpu.native.flow import as_long_as, loop, spans, when
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, local
from bulkhead_kernels.cpu.native.values import (
    Value,
    Variable,
    ceil_div,
    lane_numbers,
    maximum,
    minimum,
    select,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.paging import ELEMENT_BYTES, PAGE, Geometry
from bulkhead_kernels.cpu.tiling import TILE_ROWS

CHUNK = 64
PAGES = CHUNK // PAGE
_UNROLL = 2
_SPARE_REGISTERS = 4
LOWEST = -3e38
# Places in a row's running softmax: the highest score, the weights' sums by lane, and the weighted values.
PEAK, MASS, OUTPUT = 0, 16, 32


class ChunkPages:
    """One KV head's pages in the present chunk, and those to be read next.

    Memory is fastest with many streams, so prefetches take a line from each page in turn.
    """

    def __init__(self, geometry: Geometry, keys: Pointer, values: Pointer, tiles: Value) -> None:
        self._size, self._bytes = PAGE * geometry.padded, ELEMENT_BYTES[keys.dtype]
        self._stored, self._tiles = (keys, values), tiles
        self.keys, self.values = keys, values
        if keys.dtype == e4m3.DTYPE:
            self.keys, self.values = (local(CHUNK, geometry.padded, "float16") for _ in range(2))
        self.offsets, self.next_offsets = local(1, PAGES, "int64"), local(1, PAGES, "int64")
        self._fetching, self._waiting = Variable(keys.address), Variable(values.address)

    def prefetcher(self, elements: int) -> Callable[[], None]:
        """For each round of a loop that reads so many elements. The chunk's tiles share the work evenly."""
        size = elements * self._bytes // PAGES
        lines = -(-size // CACHE_LINE)
        step, offsets = (
            ceil_div(value(size // lines), self._tiles),
            [self.next_offsets[n] for n in range(PAGES)],
        )

        def prefetch() -> None:
            for _ in range(lines):
                fetching = value(self._fetching)
                for offset in offsets:
                    (Pointer.at(fetching, self._stored[0].dtype) + offset).prefetch()
                self._fetching.set(self._waiting)
                self._waiting.set(fetching + step)

        return prefetch

    def prefetch_rest(self) -> None:
        keys, values = self._stored
        done = (self._fetching - keys.address + self._waiting - values.address) >> 1
        pages = [each + self.next_offsets[n] for each in self._stored for n in range(PAGES)]
        for at in loop(done, self._size * self._bytes, CACHE_LINE):
            for page in pages:
                (page.cast("int8") + at).prefetch()
        self._fetching.set(keys.address)
        self._waiting.set(values.address)

    def advance(self) -> None:
        for index in range(PAGES):
            self.offsets[index] = self.next_offsets[index]

    def widen(self, oldest: Value, newest: Value) -> None:
        """Copy the pages that hold these positions of the chunk, and read the copies from here on."""
        for index in loop(0, PAGES):
            with when((index * PAGE + PAGE > oldest) & (index * PAGE <= newest)):
                for copy, stored in zip((self.keys, self.values), self._stored, strict=True):
                    e4m3.widen(copy + index * self._size, stored + self.offsets[index], self._size)
            self.offsets[index] = index * self._size


def _accumulate(totals: list[list[Variable]], factors: list[Pointer], vectors: Iterable[Value]) -> None:
    """Finish each column's sums before the next load. LLVM would put them off and run out of registers."""

    def settle(sums: Iterable[Variable]) -> None:
        for total in sums:
            total.set(total.settled())

    def one_by_one() -> Iterator[Value]:
        for items, column in zip(vectors, zip(*totals, strict=True), strict=True):
            yield items
            settle(column)

    if len(factors) < len(totals[0]):
        accumulate(totals, factors, one_by_one())
    else:
        accumulate(totals, factors, vectors)
        settle(itertools.chain(*totals))


class Tiles:
    """Adds a chunk to running softmaxes. Scores are in base 2. `start` and `stop` count within the chunk."""

    def __init__(self, geometry: Geometry, pages: ChunkPages, rows: int, soft_cap: Value | None) -> None:
        self._size, self._padded, self._pages, self._soft_cap = (
            geometry.head_size,
            geometry.padded,
            pages,
            soft_cap,
        )
        self._oldest, self._newest = local(1, rows, "int64"), local(1, rows, "int64")
        self._queries = local(rows, self._padded)
        self._scores, self._decays = local(TILE_ROWS, CHUNK), local(1, TILE_ROWS)

    def begin(self, row: Value, oldest: Value, newest: Value, query: Pointer, scale: Value) -> None:
        self._oldest[row], self._newest[row] = oldest, newest
        for span in spans(self._size):
            self._queries.row(row).store(span.start, query.load(span) * scale)

    def attend(self, softmaxes: Pointer, row: Value, height: int, chunk: Value) -> None:
        start = maximum(self._oldest[row] - chunk, 0)
        stop = minimum(self._newest[row + height - 1] + 1 - chunk, CHUNK)
        with when(start < stop):
            self._score(self._queries.row(row), height, start, stop)
            self._mask(row, height, chunk, start & -target().lanes, stop)
            together = height if height < TILE_ROWS else height // 2
            for first in loop(0, height, together):
                self._weigh(softmaxes.row(row), first, together, start & -target().lanes, stop)
            self._mix(softmaxes.row(row) + OUTPUT, height, start, stop)

    def _widest(self, height: int) -> int:
        """A single row needs eight sums under way to keep the processor busy."""
        return (8 if height == 1 else target().tile_vectors(height, _SPARE_REGISTERS)) * target().lanes

    def _score(self, queries: Pointer, height: int, start: Value, stop: Value) -> None:
        lanes, pages = target().lanes, self._pages
        width = min(self._widest(height), CHUNK)
        unroll = math.gcd(self._size, _UNROLL)
        prefetch = pages.prefetcher(unroll * width)
        for first in loop(start & -width, stop, width):
            page, within = first >> 4, first & (PAGE - 1) if width < PAGE else 0
            columns = [
                pages.keys + pages.offsets[page + n // PAGE] + n % PAGE + within
                for n in range(0, width, lanes)
            ]
            totals = [[Variable(vector(0.0)) for _ in columns] for _ in range(height)]
            for at in loop(0, self._size, unroll):
                prefetch()
                for element in (at + n for n in range(unroll)):
                    factors = [queries.row(n) + element for n in range(height)]
                    _accumulate(totals, factors, (column.load(element * PAGE) for column in columns))
            for offset in range(height):
                for n, total in enumerate(totals[offset]):
                    self._scores.row(offset).store(first + n * lanes, total)

    def _mask(self, row: Value, height: int, chunk: Value, start: Value, stop: Value) -> None:
        """Cap the scores, and hide those of positions that a row cannot see."""
        lanes = target().lanes
        if self._soft_cap is not None:
            cap = self._soft_cap * LOG2_E
            for offset in loop(0, height):
                scores = self._scores.row(offset)
                for at in loop(start, stop, lanes):
                    scores.store(at, tanh(scores.load(at) / cap) * cap)
        # The last row is the last to begin seeing, and the first row is the first to end.
        begun, ended = self._oldest[row + height - 1] - chunk, self._newest[row] + 1 - chunk
        for at in loop(select(begun > start, start, maximum(ended & -lanes, start)), stop, lanes):
            for n in range(height):
                scores, places = self._scores.row(n), lane_numbers() + (chunk + at)
                seen = (places >= self._oldest[row + n]) & (places <= self._newest[row + n])
                scores.store(at, select(seen, scores.load(at), -math.inf))

    def _weigh(self, softmaxes: Pointer, first: Value, height: int, start: Value, stop: Value) -> None:
        """Turn each row's scores into weights, relative to its highest score so far."""
        # The rows go side by side, since each is a long chain of dependent steps.
        lanes, rows = (
            target().lanes,
            [(self._scores.row(first + n), softmaxes.row(first + n)) for n in range(height)],
        )
        highest = [Variable(vector(softmax[PEAK])) for _, softmax in rows]
        for at in loop(start, stop, lanes):
            for (scores, _), items in zip(rows, highest, strict=True):
                items.set(maximum(items, scores.load(at)))
        masses = []
        for n, (_, softmax) in enumerate(rows):
            peak = highest[n].fold(maximum)
            softmax[PEAK], self._decays[first + n] = peak, exp2(softmax[PEAK] - peak)
            masses.append(Variable(softmax.load(MASS) * self._decays[first + n]))
        for at in loop(start, stop, lanes):
            for (scores, softmax), mass in zip(rows, masses, strict=True):
                weights = exp2(scores.load(at) - softmax[PEAK])
                scores.store(at, weights)
                mass.add(weights)
        for (_, softmax), mass in zip(rows, masses, strict=True):
            softmax.store(MASS, mass)

    def _mix(self, outputs: Pointer, height: int, start: Value, stop: Value) -> None:
        lanes, padded, pages = target().lanes, self._padded, self._pages
        width = max(n for n in range(lanes, self._widest(height) + 1, lanes) if padded % n == 0)
        columns, prefetch = range(0, width, lanes), pages.prefetcher(_UNROLL * width)

        def add(totals: list[list[Variable]], element: Value, position: Value, count: int) -> None:
            stored = pages.values + pages.offsets[position >> 4] + element + (position & (PAGE - 1)) * padded
            for slot in range(count):
                factors = [self._scores.row(n) + position + slot for n in range(height)]
                _accumulate(totals, factors, (stored.load(slot * padded + at) for at in columns))

        for element in loop(0, self._size, width):
            places = [outputs.row(n) + element for n in range(height)]
            totals = [
                [Variable(places[n].load(at) * self._decays[n]) for at in columns] for n in range(height)
            ]
            position = Variable(start)
            with as_long_as(lambda: position < stop):  # noqa: B023
                # Rounds start at multiples of their length, so that none crosses into another page.
                end = select((position & (_UNROLL - 1)).equals(0), stop & -_UNROLL, position)
                for first in loop(position, end, _UNROLL):
                    prefetch()
                    add(totals, element, first, _UNROLL)
                with when(end < stop):
                    add(totals, element, end, 1)
                position.set(end + 1)
            for place, sums in zip(places, totals, strict=True):
                for at, total in zip(columns, sums, strict=True):
                    place.store(at, total)
