"""Cuts a step's paged attention into tasks of similar cost.

A run is some consecutive tokens of one sequence, and its rows are their query heads. A task takes a run with
as many KV heads as its share of the work allows, since their pages lie side by side in memory. Where a
single head is more than a share, each part of its context is a task.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bulkhead_kernels.cpu.context_parts import TASKS_PER_THREAD, ContextParts
from bulkhead_kernels.cpu.native.flow import as_long_as, loop, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer
from bulkhead_kernels.cpu.native.values import (
    Operand,
    Value,
    Variable,
    ceil_div,
    maximum,
    minimum,
    select,
    value,
)
from bulkhead_kernels.cpu.tiling import TILE_ROWS

STRIPE = 256
_RUN_ROWS = 8 * TILE_ROWS
# Reading a position costs about as much as this many rows' products with it.
_READ_COST = 4


class Task(NamedTuple):
    """A row of the plan. Row 0 holds only the number of tasks."""

    token: Value
    tokens: Value
    kv_head: Value
    kv_heads: Value
    oldest: Value
    newest: Value
    start: Value
    """The first position that the task reads."""
    slot: Value
    """Where the tasks that share a context leave their parts, or -1 if this one has all of it."""

    @classmethod
    def read(cls, plan: Pointer, number: Value) -> "Task":
        return cls(*(plan.row(number + 1)[field] for field in range(len(cls._fields))))


def task_rows(sharing: int) -> int:
    """The most rows that a task has, with those that fill up its last tile."""
    return max(_RUN_ROWS, sharing) + TILE_ROWS


def tiled_rows(rows: Value, sharing: Operand) -> Value:
    """With those that fill up the last tile, which repeat the last row.

    Tiles have two heights: `TILE_ROWS`, and the narrow one in which a decoding token's heads end.
    """
    rest = rows % TILE_ROWS
    filled = select(rest.equals(TILE_ROWS - 1), TILE_ROWS, maximum(rest, value(sharing) % TILE_ROWS))
    return select(rest.equals(0) | rest.equals(value(sharing) % TILE_ROWS), rows, rows - rest + filled)


def oldest_seen(position: Value, window: Value, chunked: Value) -> Value:
    oldest = Variable(0)
    with when(window > 0):
        oldest.set(maximum(position - select(chunked > 0, position % window, window - 1), 0))
    return value(oldest)


def plan_tasks(
    launch: Launch,
    plan: Pointer,
    unfinished: Pointer,
    positions: Pointer,
    rows: Pointer,
    last_seen: Pointer,
    window: Value,
    chunked: Value,
    kv_heads: Value,
    sharing: Value,
) -> None:
    """`unfinished` counts each slot's parts. Fewer than `TASKS_PER_THREAD` slots a thread can be needed."""
    launch.task(1)
    longest = maximum(_RUN_ROWS // sharing, 1)

    def runs() -> Iterator[tuple[Task, Value]]:
        """Each as a task of its first KV head, with that task's cost."""
        token, tokens = Variable(0), Variable(1)

        def continues() -> Value:
            last = minimum(token + tokens, launch.tokens - 1)
            adjacent = rows[last].equals(rows[token]) & positions[last].equals(positions[token] + tokens)
            return adjacent & (tokens < longest)

        with as_long_as(lambda: token < launch.tokens):
            tokens.set(1)
            with as_long_as(continues):
                tokens.add(1)
            oldest, newest = oldest_seen(positions[token], window, chunked), last_seen[token + tokens - 1]
            cost = (newest - oldest + 1) * (tokens * sharing + _READ_COST)
            yield Task(token, tokens, value(0), value(1), oldest, newest, oldest, value(-1)), cost
            token.add(tokens)

    def add(task: Task) -> None:
        count.add(1)
        for field, number in enumerate(task):
            _update(plan.row(count) + field, number)

    total, count, slots = Variable(0), Variable(0), Variable(0)
    for _, cost in runs():
        total.add(cost * kv_heads)
    share = select(launch.threads > 1, ceil_div(total, launch.threads * TASKS_PER_THREAD), total)
    for run, cost in runs():
        parts = ContextParts(run.oldest, run.newest, STRIPE)
        split = (cost > share) & (parts.count > 1)
        pieces = select(split, parts.count, 1)
        fitting = _RUN_ROWS // tiled_rows(run.tokens * sharing, sharing)
        most = maximum(minimum(share * pieces // cost, fitting), 1)
        for kv_head in loop(0, kv_heads, most):
            heads = run._replace(
                kv_head=kv_head, kv_heads=minimum(kv_heads - kv_head, most), slot=select(split, slots, -1)
            )
            for index in loop(0, pieces):
                add(heads._replace(start=maximum(parts.start(index), run.oldest)))
            with when(split):
                unfinished[slots] = pieces
                slots.add(1)
    _update(plan, count)


def _update(cell: Pointer, number: Value) -> None:
    """Most layers repeat the last one's plan. A write would take it out of the other threads' caches."""
    with when(cell[0].differs(number)):
        cell[0] = number
