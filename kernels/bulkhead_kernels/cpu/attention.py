"""Paged attention, one kernel for prompts and for decoding.

A task takes one KV head and a run of one sequence's tokens; its rows are their query heads. It walks the
context in chunks with a running softmax. Chunks start at fixed positions, and a position that a row
cannot see adds an exact zero to it, so a row's result does not depend on the rows that share its task.
"""

import math
from dataclasses import dataclass

from bulkhead_kernels.cpu.functions import exp, tanh
from bulkhead_kernels.cpu.native.flow import Span, as_long_as, leave, loop, spans, when
from bulkhead_kernels.cpu.native.launch import Job
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, local
from bulkhead_kernels.cpu.native.values import (
    Value,
    Variable,
    lane_numbers,
    maximum,
    minimum,
    select,
    target,
    vector,
)
from bulkhead_kernels.cpu.paging import PAGE, Geometry
from bulkhead_kernels.cpu.product import TILE_ROWS, accumulate

_CHUNK = 128
_TASK_ROWS = 8 * TILE_ROWS
_LOWEST = -3e38


def attention(
    job: Job,
    out: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    rows: Pointer,
    tables: Pointer,
    scale: Value,
    window: Value,
    soft_cap: Value,
    *,
    geometry: Geometry,
    sharing: int,
    capped: bool,
) -> None:
    task = job.task(job.tokens * geometry.kv_heads)
    kv_head, token = task // job.tokens, task % job.tokens
    longest = max(_TASK_ROWS // sharing, 1)

    def continues(index: Value) -> Value:
        before = maximum(index - 1, 0)
        adjacent = rows[index].equals(rows[before]) & positions[index].equals(positions[before] + 1)
        return adjacent & (positions[index] % longest).differs(0)

    # There is a task for every token, and the first of each run does the work of all.
    with when(continues(token)):
        leave()
    end = Variable(token + 1)
    with as_long_as(lambda: (end < job.tokens) & continues(minimum(end, job.tokens - 1))):
        end.add(1)

    capacity, size = longest * sharing + TILE_ROWS, geometry.head_size
    run = _Run(
        geometry=geometry,
        keys=keys,
        values=values,
        table=tables.row(rows[token]),
        kv_head=kv_head,
        window=select(window > 0, window, 2**30),
        soft_cap=soft_cap if capped else None,
        positions=local(1, capacity, "int64"),
        queries=local(capacity, geometry.padded),
        outputs=local(capacity, geometry.padded),
        peaks=local(1, capacity),
        masses=local(capacity, target().lanes),
        scores=local(TILE_ROWS, _CHUNK),
        decays=local(1, TILE_ROWS),
    )
    count = (end - token) * sharing

    def head_of(tensor: Pointer, row: Value) -> Pointer:
        return tensor.row(token + row // sharing) + (kv_head * sharing + row % sharing) * size

    # A short last tile is filled up with copies of the last row.
    narrow = sharing % TILE_ROWS
    filled = select((count % TILE_ROWS).equals(narrow), count, count + TILE_ROWS - 1)
    for row in loop(0, filled):
        real = minimum(row, count - 1)
        run.begin(row, positions[token] + real // sharing, head_of(queries, real), scale)
    last = positions[end - 1]
    for chunk in loop(run.oldest(positions[token]) & -_CHUNK, last + 1, _CHUNK):
        for row in loop(0, count, TILE_ROWS):
            with when(count - row > narrow):
                run.attend(row, TILE_ROWS, chunk, last)
            if narrow:
                with when(count - row <= narrow):
                    run.attend(row, narrow, chunk, last)
    for row in loop(0, count):
        mass = run.masses.row(row).load().sum()
        for span in spans(size):
            head_of(out, row).store(span, run.outputs.row(row).load(Span(span.start)) / mass)


@dataclass(frozen=True)
class _Run:
    geometry: Geometry
    keys: Pointer
    values: Pointer
    table: Pointer
    kv_head: Value
    window: Value
    soft_cap: Value | None
    # One entry for each row of the task:
    positions: Pointer
    queries: Pointer
    outputs: Pointer
    peaks: Pointer
    masses: Pointer
    # One entry for each row of the tile:
    scores: Pointer
    decays: Pointer

    def oldest(self, position: Value) -> Value:
        return maximum(position - self.window + 1, 0)

    def begin(self, row: Value, position: Value, query: Pointer, scale: Value) -> None:
        self.positions[row], self.peaks[row] = position, _LOWEST
        self.masses.row(row).store(0, 0.0)
        for span in spans(self.geometry.head_size):
            self.queries.row(row).store(span.start, query.load(span) * scale)
            self.outputs.row(row).store(span.start, 0.0)

    def attend(self, row: Value, height: int, chunk: Value, last: Value) -> None:
        start = maximum(chunk, self.oldest(self.positions[row]))
        stop = minimum(chunk + _CHUNK, self.positions[row + height - 1] + 1)
        with when(start < stop):
            self._score(row, height, chunk, start, stop)
            for offset in loop(0, height):
                self._weigh(row + offset, offset, chunk, start, stop)
            self._mix(row, height, chunk, start, stop, last)

    def _page(self, position: Value) -> Value:
        return self.geometry.page(self.table, self.kv_head, position)

    def _score(self, row: Value, height: int, chunk: Value, start: Value, stop: Value) -> None:
        lanes, vectors = target().lanes, target().tile_vectors(height)
        width = max(vectors * lanes, PAGE)
        for first in loop(start & -(vectors * lanes), stop, vectors * lanes):
            # Entries of the block table outside the context may be stale, so they are never followed.
            pages = [self._page(minimum(maximum(first + n, start), stop - 1)) for n in range(0, width, PAGE)]
            within = first & (PAGE - 1) if vectors * lanes < PAGE else 0
            columns = [
                self.keys + pages[n * lanes // PAGE] + n * lanes % PAGE + within for n in range(vectors)
            ]
            totals = [[Variable(vector(0.0)) for _ in columns] for _ in range(height)]
            for element in loop(0, self.geometry.head_size):
                for page in pages:
                    (self.values + page + element * PAGE).prefetch()
                factors = [self.queries.row(row + n)[element] for n in range(height)]
                accumulate(totals, factors, [column.load(element * PAGE) for column in columns])
            for offset in range(height):
                for n, total in enumerate(totals[offset]):
                    self.scores.row(offset).store(first - chunk + n * lanes, total)

    def _weigh(self, row: Value, offset: Value, chunk: Value, start: Value, stop: Value) -> None:
        """Turn a row's scores into weights, relative to its highest score so far."""
        lanes, scores = target().lanes, self.scores.row(offset)
        low, high = self.oldest(self.positions[row]) - chunk, self.positions[row] - chunk
        begin, end = (start - chunk) & -lanes, stop - chunk
        if self.soft_cap is not None:
            for at in loop(begin, end, lanes):
                scores.store(at, tanh(scores.load(at) / self.soft_cap) * self.soft_cap)
        with when((low > 0) | (high < _CHUNK - 1)):
            for at in loop(begin, end, lanes):
                index = lane_numbers() + at
                scores.store(at, select((index >= low) & (index <= high), scores.load(at), -math.inf))
        peaks = Variable(vector(self.peaks[row]))
        for at in loop(begin, end, lanes):
            peaks.set(maximum(peaks, scores.load(at)))
        peak = peaks.fold(maximum)
        decay = exp(self.peaks[row] - peak)
        mass = Variable(vector(0.0))
        for at in loop(begin, end, lanes):
            weights = exp(scores.load(at) - peak)
            scores.store(at, weights)
            mass.add(weights)
        self.masses.row(row).store(0, self.masses.row(row).load() * decay + mass)
        self.peaks[row], self.decays[offset] = peak, decay

    def _mix(self, row: Value, height: int, chunk: Value, start: Value, stop: Value, last: Value) -> None:
        lanes, padded = target().lanes, self.geometry.padded
        needed = -(-self.geometry.head_size // lanes)
        vectors = max(n for n in range(1, target().tile_vectors(height) + 1) if padded // lanes % n == 0)
        line = CACHE_LINE // (4 if self.keys.dtype == "float32" else 2)
        for element in loop(0, needed * lanes, vectors * lanes):
            places = [
                [self.outputs.row(row + n) + element + v * lanes for v in range(vectors)]
                for n in range(height)
            ]
            totals = [[Variable(place.load() * self.decays[n]) for place in places[n]] for n in range(height)]
            for first in loop(start & -PAGE, stop, PAGE):
                page = self.values + self._page(first) + element
                ahead = self.keys + self._page(minimum(first + _CHUNK, last)) + element * PAGE
                for slot in loop(maximum(start - first, 0), minimum(stop - first, PAGE)):
                    for n in range(0, vectors * lanes, line):
                        (ahead + slot * vectors * lanes + n).prefetch()
                    factors = [self.scores.row(n)[first - chunk + slot] for n in range(height)]
                    accumulate(
                        totals, factors, [page.load(slot * padded + v * lanes) for v in range(vectors)]
                    )
            for n in range(height):
                for place, total in zip(places[n], totals[n], strict=True):
                    place.store(0, total)
