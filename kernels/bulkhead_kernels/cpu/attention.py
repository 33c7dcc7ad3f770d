"""Paged attention, one kernel for prompts and for decoding.

A task of `attention_plan` walks its context in chunks, with a running softmax for each row and each part of
the context. Chunks start at fixed positions, and a position that a row cannot see adds an exact zero to it,
so a row's result does not depend on the rows that share its task.
"""

import math
from dataclasses import replace

from bulkhead_kernels.cpu.attention_plan import STRIPE, Task, oldest_seen, task_rows, tiled_rows
from bulkhead_kernels.cpu.attention_tiles import CHUNK, LOWEST, MASS, OUTPUT, PAGES, PEAK, ChunkPages, Tiles
from bulkhead_kernels.cpu.context_parts import PARTS, ContextParts
from bulkhead_kernels.cpu.functions import LOG2_E, exp2
from bulkhead_kernels.cpu.native import e4m3
from bulkhead_kernels.cpu.native.flow import Span, as_long_as, leave, loop, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer
from bulkhead_kernels.cpu.native.values import (
    Value,
    Variable,
    ceil_div,
    fma,
    lane_numbers,
    maximum,
    minimum,
    select,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.paging import ELEMENT_BYTES, PAGE, Geometry, scale_of
from bulkhead_kernels.cpu.tiling import TILE_ROWS


def slot_size(geometry: Geometry, sharing: int) -> int:
    """How many floats hold a task's softmaxes."""
    return PARTS * task_rows(sharing) * (OUTPUT + geometry.padded)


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
    chunked: Value,
    soft_cap: Value,
    sinks: Pointer,
    last_seen: Pointer,
    plan: Pointer,
    unfinished: Pointer,
    slots: Pointer,
    *,
    geometry: Geometry,
    sharing: int,
    capped: bool,
) -> None:
    """`slots` has a row for each thread, and then those that the plan hands out."""
    number = launch.task(plan[0])
    task, following = Task.read(plan, number), minimum(number + 1, plan[0] - 1)
    split, parts = task.slot >= 0, ContextParts(task.oldest, task.newest, STRIPE)
    count, narrow = task.tokens * sharing, sharing % TILE_ROWS
    per_head = tiled_rows(count, sharing)
    per_part = task.kv_heads * per_head
    softmaxes = slots.row(select(split, launch.threads + task.slot, launch.thread))
    softmaxes = replace(softmaxes, stride=OUTPUT + geometry.padded)

    def query_head(head: Value, row: Value) -> Value:
        return (task.kv_head + head) * sharing + row % sharing

    def head_of(tensor: Pointer, head: Value, row: Value) -> Pointer:
        return tensor.row(task.token + row // sharing) + query_head(head, row) * geometry.head_size

    def look_ahead(reader: Task, chunk: Value, head: Value | int) -> None:
        table = tables.row(rows[reader.token])
        for index in loop(0, PAGES):
            # The nearest page inside the context: other entries of the block table may be stale.
            nearest = minimum(maximum(chunk + index * PAGE, reader.oldest), reader.newest)
            pages.next_offsets[index] = geometry.page(
                table, table_mask, keys.stride, reader.kv_head + head, nearest
            )

    width = task.kv_heads * sharing * geometry.head_size
    for tensor in (queries, out):
        for row in loop(0, count, sharing):
            for at in loop(0, width, CACHE_LINE // ELEMENT_BYTES["float32"]):
                (head_of(tensor, value(0), row) + at).prefetch()
    pages = ChunkPages(geometry, keys, values, ceil_div(count, TILE_ROWS))
    look_ahead(task, task.start & -CHUNK, 0)
    pages.prefetch_rest()
    tiles = Tiles(geometry, pages, task_rows(sharing), soft_cap if capped else None)
    is_fp8, value_scale = keys.dtype == e4m3.DTYPE, value(1.0)
    if is_fp8:
        scale *= scale_of(scales, 0) * e4m3.SHORTFALL
        value_scale = scale_of(scales, 1) * e4m3.SHORTFALL

    for row in loop(0, per_head):
        real = minimum(row, count - 1)
        token = task.token + real // sharing
        seen = oldest_seen(positions[token], window, chunked), last_seen[token]
        for head in loop(0, task.kv_heads):
            tiles.begin(head * per_head + row, *seen, head_of(queries, head, real), scale * LOG2_E)
    first = parts.index(task.start)
    for row in loop(first * per_part, select(split, first + 1, parts.count) * per_part):
        softmaxes.row(row)[PEAK] = LOWEST
        for column in range(MASS, OUTPUT + geometry.padded, target().lanes):
            softmaxes.row(row).store(column, 0.0)

    chunk = Variable(task.start & -CHUNK)
    with as_long_as(lambda: chunk <= task.newest):
        end = chunk + CHUNK
        after = end + select(split & (end % STRIPE).equals(0), (PARTS - 1) * STRIPE, 0)
        part = softmaxes.row(parts.index(chunk) * per_part)
        for head in loop(0, task.kv_heads):
            pages.advance()
            more = head + 1 < task.kv_heads
            done = ~more & (after > task.newest)
            reader = Task.read(plan, select(done, following, number))
            ahead = select(more, chunk, select(done, reader.start & -CHUNK, after))
            look_ahead(reader, ahead, select(more, head + 1, 0))
            if is_fp8:
                pages.widen(task.oldest - chunk, task.newest - chunk)
            first_row = head * per_head
            narrow_from = first_row + per_head - per_head % TILE_ROWS
            for row in loop(first_row, narrow_from, TILE_ROWS):
                tiles.attend(part, row, TILE_ROWS, chunk)
            for row in loop(narrow_from, first_row + per_head, narrow) if narrow else ():
                tiles.attend(part, row, narrow, chunk)
            pages.prefetch_rest()
        chunk.set(after)

    # Of the tasks that share a context, the last to get here merges its parts.
    with when(split), when((unfinished + task.slot).atomic("add", -1) > 1):
        leave()
    for head in loop(0, task.kv_heads):
        for row in loop(0, count):
            sink = Variable(-math.inf)
            with when(sinks.given):
                sink.set(sinks[query_head(head, row)] * LOG2_E)
            mine = replace(softmaxes.row(head * per_head + row), stride=per_part * softmaxes.stride)
            _merge(head_of(out, head, row), geometry.head_size, mine, parts, sink, value_scale)


def _merge(
    out: Pointer, size: int, softmaxes: Pointer, parts: ContextParts, sink: Value, scale: Value
) -> None:
    """A sink is one more score, which has no value."""
    lanes, peak = target().lanes, Variable(maximum(sink, LOWEST))
    for index in loop(0, parts.count):
        peak.set(maximum(peak, softmaxes.row(index)[PEAK]))
    places = [MASS, *range(OUTPUT, OUTPUT + size, lanes)]
    totals = [Variable(vector(0.0)) for _ in places]
    for index in parts.in_merge_order():
        part = softmaxes.row(index)
        weight = vector(exp2(part[PEAK] - peak))
        for at, total in zip(places, totals, strict=True):
            total.set(fma(part.load(at), weight, total))
    factor = scale / (totals[0].sum() + exp2(sink - peak))
    for at, total in zip(range(0, size, lanes), totals[1:], strict=True):
        out.store(Span(value(at), lane_numbers() < size - at if at + lanes > size else None), total * factor)
