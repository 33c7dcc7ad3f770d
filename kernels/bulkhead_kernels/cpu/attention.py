"""Paged attention, one kernel for prompts and for decoding.

A task takes one KV head and a run of one sequence's tokens; its rows are their query heads. It walks the
context in chunks with a running softmax. Chunks start at fixed positions, and a position that a row
cannot see adds an exact zero to it, so a row's result does not depend on the rows that share its task.

Each chunk of an fp8 cache is first widened to float16, once for all of the task's rows.
"""

import math
from dataclasses import dataclass

from bulkhead_kernels.cpu.functions import LOG2_E, exp2, tanh
from bulkhead_kernels.cpu.gemm import TILE_ROWS, accumulate
from bulkhead_kernels.cpu.native import e4m3
from bulkhead_kernels.cpu.native.flow import as_long_as, leave, loop, spans, unrolled, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, local
from bulkhead_kernels.cpu.native.values import (
    Operand,
    Value,
    Variable,
    lane_numbers,
    maximum,
    minimum,
    select,
    target,
    vector,
)
from bulkhead_kernels.cpu.paging import ELEMENT_BYTES, PAGE, Geometry, scale_of

_CHUNK = 64
_UNROLL = 2
_SPARE_REGISTERS = 4
_TASK_ROWS = 8 * TILE_ROWS
_LOWEST = -3e38


def attention(
    launch: Launch,
    out: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    scales: Pointer,
    positions: Pointer,
    rows: Pointer,
    tables: Pointer,
    table_mask: Value,
    scale: Value,
    window: Value,
    soft_cap: Value,
    sinks: Pointer,
    last_seen: Pointer,
    *,
    geometry: Geometry,
    sharing: int,
    capped: bool,
    chunked: bool,
) -> None:
    tasks = launch.tokens * geometry.kv_heads
    task = launch.task(tasks)
    token, kv_head = task // geometry.kv_heads, task % geometry.kv_heads
    longest, reach = max(_TASK_ROWS // sharing, 1), select(window > 0, window - 1, 2**31)

    def oldest_seen(position: Value) -> Value:
        return position - position % window if chunked else maximum(position - reach, 0)

    def continues(index: Value) -> Value:
        before = maximum(index - 1, 0)
        adjacent = rows[index].equals(rows[before]) & positions[index].equals(positions[before] + 1)
        return adjacent & (positions[index] % longest).differs(0)

    def context_of(number: Value, tokens: Value | int) -> _Context:
        index, head = number // geometry.kv_heads, number % geometry.kv_heads
        oldest, newest = oldest_seen(positions[index]), last_seen[index + tokens - 1]
        return _Context(geometry, tables.row(rows[index]), table_mask, keys.stride, head, oldest, newest)

    def head_of(tensor: Pointer, row: Value) -> Pointer:
        return tensor.row(token + row // sharing) + (kv_head * sharing + row % sharing) * geometry.head_size

    # There is a task for every token, and the first of each run does the work of all.
    with when(continues(token)):
        leave()
    length = Variable(1)
    with as_long_as(lambda: continues((token + length) % launch.tokens)):
        length.add(1)
    successor = select(kv_head < geometry.kv_heads - 1, task + 1, (token + length) * geometry.kv_heads)
    context, following = context_of(task, length), context_of(minimum(successor, tasks - 1), 1)
    run = _Run(geometry, keys, values, longest * sharing + TILE_ROWS, soft_cap if capped else None)
    is_fp8, value_scale = keys.dtype == e4m3.DTYPE, None
    if is_fp8:
        scale *= scale_of(scales, 0) * e4m3.SHORTFALL
        value_scale = scale_of(scales, 1) * e4m3.SHORTFALL

    # A decoding token's heads end in a narrow tile. Any other short tile repeats its last row.
    count, narrow = length * sharing, sharing % TILE_ROWS
    for row in loop(0, select((count % TILE_ROWS).equals(narrow), count, count + TILE_ROWS - 1)):
        real = minimum(row, count - 1)
        seen = oldest_seen(positions[token] + real // sharing), last_seen[token + real // sharing]
        run.begin(row, *seen, head_of(queries, real), scale * LOG2_E)
        with when(sinks.given):
            run.add_sink(row, sinks[kv_head * sharing + real % sharing] * LOG2_E)
    for chunk in loop(context.oldest & -_CHUNK, context.newest + 1, _CHUNK):
        run.find_pages(chunk, context, following)
        if is_fp8:
            run.widen(chunk, context)
        for row in loop(0, count, TILE_ROWS):
            with when(count - row > narrow):
                run.attend(row, TILE_ROWS, chunk)
            if narrow:
                with when(count - row <= narrow):
                    run.attend(row, narrow, chunk)
    for row in loop(0, count):
        run.finish(row, head_of(out, row), value_scale)


@dataclass(frozen=True)
class _Context:
    """The positions that a task reads."""

    geometry: Geometry
    table: Pointer
    table_mask: Value
    stride: Operand
    kv_head: Value
    oldest: Value
    newest: Value

    def page(self, position: Value) -> Value:
        """The nearest page inside the context: other entries of the block table may be stale."""
        nearest = minimum(maximum(position, self.oldest), self.newest)
        return self.geometry.page(self.table, self.table_mask, self.stride, self.kv_head, nearest)


class _Run:
    """A task's running softmax. Scores are in base 2, and `start` and `stop` count from the chunk's start."""

    def __init__(
        self,
        geometry: Geometry,
        keys: Pointer,
        values: Pointer,
        rows: int,
        soft_cap: Value | None,
    ) -> None:
        self._size, self._padded = geometry.head_size, geometry.padded
        self._keys, self._values, self._soft_cap = keys, values, soft_cap
        self._stored_keys, self._stored_values = keys, values
        if keys.dtype == e4m3.DTYPE:
            self._keys, self._values = (local(_CHUNK, self._padded, "float16") for _ in range(2))
        self._line = CACHE_LINE // ELEMENT_BYTES[keys.dtype]
        self._oldest, self._newest = local(1, rows, "int64"), local(1, rows, "int64")
        self._peaks = local(1, rows)
        self._queries, self._outputs = local(rows, self._padded), local(rows, self._padded)
        self._masses = local(rows, target().lanes)
        self._scores, self._decays = local(TILE_ROWS, _CHUNK), local(1, TILE_ROWS)
        self._pages = local(2, _CHUNK // PAGE, "int64")

    def begin(self, row: Value, oldest: Value, newest: Value, query: Pointer, scale: Value) -> None:
        self._oldest[row], self._newest[row], self._peaks[row] = oldest, newest, _LOWEST
        self._masses.row(row).store(0, 0.0)
        for span in spans(self._size):
            self._queries.row(row).store(span.start, query.load(span) * scale)
        for at in loop(0, self._padded, target().lanes):
            self._outputs.row(row).store(at, 0.0)

    def add_sink(self, row: Value, score: Value) -> None:
        """As the row's first score, which has a weight of one until a higher one comes."""
        self._peaks[row] = maximum(score, _LOWEST)
        self._masses.row(row).store(0, 1 / target().lanes)

    def find_pages(self, chunk: Value, context: _Context, following: _Context) -> None:
        """Look up the chunk's pages and, for each, the one to prefetch, which may be the next task's."""
        end = (context.newest | (PAGE - 1)) + 1
        lead = minimum(end - (context.oldest & -PAGE), _CHUNK)
        for index in loop(0, _CHUNK // PAGE):
            position = chunk + index * PAGE
            later = following.page(following.oldest + position + lead - end)
            self._pages[index] = context.page(position)
            self._pages.row(1)[index] = select(position + lead < end, context.page(position + lead), later)

    def widen(self, chunk: Value, context: _Context) -> None:
        """Copy the chunk's pages that lie in the context, and read the copies from here on."""
        size = PAGE * self._padded
        for index in loop(0, _CHUNK // PAGE):
            position = chunk + index * PAGE
            with when((position + PAGE > context.oldest) & (position <= context.newest)):
                e4m3.widen(self._keys + index * size, self._stored_keys + self._pages[index], size)
                e4m3.widen(self._values + index * size, self._stored_values + self._pages[index], size)
            self._pages[index] = index * size

    def attend(self, row: Value, height: int, chunk: Value) -> None:
        start = maximum(self._oldest[row] - chunk, 0)
        stop = minimum(self._newest[row + height - 1] + 1 - chunk, _CHUNK)
        # Only the first tile looks ahead.
        ahead = self._pages.row(select(row.equals(0), 1, 0))
        with when(start < stop):
            self._score(row, height, start, stop, ahead)
            self._weigh(row, height, chunk, start & -target().lanes, stop)
            self._mix(row, height, start, stop, ahead)

    def finish(self, row: Value, out: Pointer, scale: Value | None) -> None:
        mass = self._masses.row(row).load().sum()
        if scale is not None:
            mass /= scale
        for span in spans(self._size):
            out.store(span, self._outputs.row(row).load(span.start) / mass)

    def _score(self, row: Value, height: int, start: Value, stop: Value, ahead: Pointer) -> None:
        lanes = target().lanes
        width = target().tile_vectors(height, _SPARE_REGISTERS) * lanes
        for first in loop(start & -width, stop, width):
            page, within = first >> 4, first & (PAGE - 1) if width < PAGE else 0
            columns = [
                self._keys + self._pages[page + n // PAGE] + n % PAGE + within for n in range(0, width, lanes)
            ]
            fetches = [self._stored_keys + ahead[page + n // PAGE] for n in range(0, width, PAGE)]
            totals = [[Variable(vector(0.0)) for _ in columns] for _ in range(height)]
            for elements in unrolled(0, self._size, _UNROLL):
                for fetch in fetches:
                    for n in range(0, len(elements) * PAGE, self._line):
                        (fetch + elements[0] * PAGE + n).prefetch()
                for element in elements:
                    factors = [self._queries.row(row + n) + element for n in range(height)]
                    accumulate(totals, factors, (column.load(element * PAGE) for column in columns))
            for offset in range(height):
                for n, total in enumerate(totals[offset]):
                    self._scores.row(offset).store(first + n * lanes, total)

    def _weigh(self, row: Value, height: int, chunk: Value, start: Value, stop: Value) -> None:
        """Turn each row's scores into weights, relative to its highest score so far."""
        lanes = target().lanes
        for offset in loop(0, height):
            scores, newest = self._scores.row(offset), self._newest[row + offset] - chunk
            oldest = maximum(self._oldest[row + offset] - chunk, 0)
            if self._soft_cap is not None:
                cap = self._soft_cap * LOG2_E
                for at in loop(start, stop, lanes):
                    scores.store(at, tanh(scores.load(at) / cap) * cap)
            with when((oldest > 0) | (newest < _CHUNK - 1)):
                for at in loop(start, stop, lanes):
                    seen = (lane_numbers() + at >= oldest) & (lane_numbers() + at <= newest)
                    scores.store(at, select(seen, scores.load(at), -math.inf))
        # The rows go side by side, since each is a long chain of dependent steps.
        rows = [self._scores.row(n) for n in range(height)]
        highest = [Variable(vector(self._peaks[row + n])) for n in range(height)]
        for at in loop(start, stop, lanes):
            for scores, items in zip(rows, highest, strict=True):
                items.set(maximum(items, scores.load(at)))
        for n, items in enumerate(highest):
            peak, masses = items.fold(maximum), self._masses.row(row + n)
            self._peaks[row + n], self._decays[n] = peak, exp2(self._peaks[row + n] - peak)
            masses.store(0, masses.load() * self._decays[n])
        for at in loop(start, stop, lanes):
            for n, scores in enumerate(rows):
                weights, masses = exp2(scores.load(at) - self._peaks[row + n]), self._masses.row(row + n)
                scores.store(at, weights)
                masses.store(0, masses.load() + weights)

    def _mix(self, row: Value, height: int, start: Value, stop: Value, ahead: Pointer) -> None:
        lanes, padded = target().lanes, self._padded
        most = target().tile_vectors(height, _SPARE_REGISTERS) * lanes
        width = max(n for n in range(lanes, most + 1, lanes) if padded % n == 0)
        columns = range(0, width, lanes)
        for element in loop(0, self._size, width):
            places = [self._outputs.row(row + n) + element for n in range(height)]
            totals = [
                [Variable(places[n].load(at) * self._decays[n]) for at in columns] for n in range(height)
            ]
            for first in loop(start & -PAGE, stop, PAGE):
                page = self._values + self._pages[first >> 4] + element
                fetch = self._stored_values + ahead[first >> 4] + element * PAGE
                weights = self._scores + first
                for slots in unrolled(maximum(start - first, 0), minimum(stop - first, PAGE), _UNROLL):
                    for n in range(0, len(slots) * width, self._line):
                        (fetch + slots[0] * width + n).prefetch()
                    for slot in slots:
                        factors = [weights.row(n) + slot for n in range(height)]
                        accumulate(totals, factors, (page.load(slot * padded + at) for at in columns))
            for place, sums in zip(places, totals, strict=True):
                for at, total in zip(columns, sums, strict=True):
                    place.store(at, total)
