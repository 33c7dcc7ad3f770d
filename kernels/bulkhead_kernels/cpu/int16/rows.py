"""Rounds activations to 16-bit integers.

Each run of a row gets a unit of its own, at which its length cannot overflow 32 bits against any weights.
A record holds one run's steps, its unit and its cross term. Records lie as [run, row].
"""

import math
from collections.abc import Callable

from bulkhead_kernels.cpu.functions import ROUNDER
from bulkhead_kernels.cpu.native.flow import loop, spans, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer, local
from bulkhead_kernels.cpu.native.values import (
    I32,
    Value,
    fma,
    intrinsic,
    maximum,
    minimum,
    pair_products,
    select,
    target,
)

RUN = 128
RECORD = RUN + 16
"""In int16s."""
LARGEST = 255 * 64
"""Of any step, weights' too. Two of them have a sum in 16 bits."""
WEIGHT_LENGTH = 32767
"""No run of weights has a greater Euclidean length."""
BLOCK = 8
"""Inputs that are stored together. A run's cross term sums its even blocks times the odd ones after them."""

_LENGTH = 0.99 * 2**31 / WEIGHT_LENGTH
_LEAST_PEAK = 2.0**-126 * LARGEST


def records_shape(rows: int, inputs: int) -> tuple[int, int, int]:
    # An odd number keeps a row's runs out of each other's cache sets.
    return -(-inputs // RUN), rows | 1, RECORD


def unit_of(record: Pointer) -> Pointer:
    return (record + RUN).cast("float32")


def cross_term_of(record: Pointer) -> Pointer:
    """Negated, modulo 2**32."""
    return (record + RUN + 2).cast("int32")


def round_rows(launch: Launch, records: Pointer, x: Pointer, inputs: Value, per_token: Value) -> None:
    for row in launch.rows(inputs, per_token):
        round_row(records + row * RECORD, x.row(row), inputs)


def round_row(records: Pointer, x: Pointer, inputs: Value) -> None:
    """The unit of a run that is not finite is NaN, and so are its row's outputs."""
    places, padded = range(0, RUN, target().lanes), local(1, RUN)
    for first in loop(0, inputs, RUN):
        count, record = minimum(inputs - first, RUN), records.row(first // RUN)
        with when(count < RUN):
            for at in places:
                padded.store(at, 0.0)
            for span in spans(count):
                padded.store(span.start, (x + first).load(span))
        source = Pointer.at(select(count < RUN, padded.address, (x + first).address), "float32")
        peak = _tree(maximum, [intrinsic("fabs", source.load(at)) for at in places]).fold(maximum)
        peak = maximum(peak, _LEAST_PEAK)
        # As fractions of the peak, the squares neither overflow nor vanish.
        fractions = [source.load(at) * (1.0 / peak) for at in places]
        length = intrinsic("sqrt", _tree(Value.__add__, [each * each for each in fractions]).sum())
        share = maximum(length * (1 / _LENGTH), 1 / (LARGEST - 1))
        unit_of(record)[0], inverse = select(length < math.inf, peak * share, math.nan), 1.0 / share
        for at, fraction in zip(places, fractions, strict=True):
            record.store(at, fma(fraction, inverse, ROUNDER).bits_as(I32))
    for first in loop(0, inputs, RUN):
        record = records.row(first // RUN)
        cross_term_of(record)[0] = negated_cross_term(record)


def negated_cross_term(steps: Pointer) -> Value:
    def half(at: int) -> Value:
        return (steps + at).cast("int32").load(0, BLOCK // 2)

    products = [pair_products(half(at), half(at + BLOCK)) for at in range(0, RUN, 2 * BLOCK)]
    return -_tree(Value.__add__, products).sum()


def _tree(combine: Callable[[Value, Value], Value], items: list[Value]) -> Value:
    half = len(items) // 2
    return combine(_tree(combine, items[:half]), _tree(combine, items[half:])) if half else items[0]
