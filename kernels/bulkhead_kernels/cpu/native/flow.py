"""Traced control flow. Python's own `for` and `if` unroll and choose while tracing; these run later."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bulkhead_kernels.cpu.native.values import (
    Operand,
    Value,
    Variable,
    builder,
    lane_numbers,
    select,
    target,
    value,
)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    code = builder()
    test, body, after = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch(condition().ir, body, after)
    code.position_at_end(body)
    yield
    code.branch(test)
    code.position_at_end(after)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    index, end = Variable(start), value(stop)
    with as_long_as(lambda: index < end):
        yield value(index)
        index.add(step)


def unrolled(start: Operand, stop: Operand, count: int) -> Iterator[list[Value]]:
    """Loop over lists of `count` consecutive indices, and then over the rest, one to a list."""
    length = value(stop) - start
    even = start + (length & -count)
    for first in loop(start, even, count):
        yield [first + n for n in range(count)]
    for index in loop(even, stop):
        yield [index]


def leave(result: Operand = 0) -> None:
    """Return from the function: the last statement of a `when`."""
    builder().ret(value(result).ir)


@dataclass(frozen=True)
class Span:
    """One vector's worth of a row. Only the last of a row has a mask."""

    start: Value
    mask: Value | None = None

    def keep(self, inside: Value, outside: Operand) -> Value:
        return inside if self.mask is None else select(self.mask, inside, outside)


def spans(width: Operand) -> Iterator[Span]:
    """Cover a row. The loop's body is traced twice: for whole vectors, and for the ragged end."""
    rest = value(width) & (target().lanes - 1)
    whole = width - rest
    for start in loop(0, whole, target().lanes):
        yield Span(start)
    with when(rest > 0):
        yield Span(whole, lane_numbers() < rest)
