"""Rounds activations to signed bytes, for the products of `byte_gemm.py`.

Each run of a row becomes a record: its bytes, its float32 unit, and a word that takes the weights' offset
out again. For int8 that word is the total to start from. For int4 it is minus the run's sum, as a float32.

Without VNNI, half a run is summed in 16 bits. Any bytes fit that with int4. With int8 the unit is made large
enough for two things. No pair adds up to more than 128, so no pair's products saturate. And the half's length
times that of the longest weights is under 2**15. By Cauchy and Schwarz the true sum then fits, and so it does
no harm that the sum wraps on the way.
"""

from bulkhead_kernels.cpu.functions import ROUNDER
from bulkhead_kernels.cpu.native.flow import Span, loop, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer
from bulkhead_kernels.cpu.native.values import (
    F32,
    I16,
    I32,
    Value,
    fma,
    intrinsic,
    lane_numbers,
    maximum,
    target,
)
from bulkhead_kernels.cpu.quads import OFFSET, half_sums
from bulkhead_kernels.operands import Encoding

_LARGEST = 126.99
_LEAST_UNIT = 1e-18
"""Its square is a normal float32, so no length that counts is lost to underflow."""


def record_bytes(run: int) -> int:
    return run + 8


def unit_of(record: Pointer, run: int) -> Pointer:
    return (record + run).cast("float32")


def offset_of(record: Pointer, run: int) -> Pointer:
    return unit_of(record, run) + 1


def round_rows(
    launch: Launch,
    records: Pointer,
    x: Pointer,
    bound: Pointer,
    inputs: Value,
    per_token: Value,
    *,
    encoding: Encoding,
    run: int,
) -> None:
    """`bound` is the greatest length of half a run of int8 weights."""
    wraps, whole = encoding == "int8" and not target().vnni, inputs // run
    rows = launch.rows(inputs * 4, per_token)
    # Rounding can lengthen half a run by half a step in each input.
    reach = 1.0 / (32760.0 / maximum(bound[0], 1.0) - (run / 8) ** 0.5) if wraps else None
    for row in rows:

        def round_run(number: Value, mask: Value | None, row: Value = row) -> None:
            items = x.row(row).load(Span(number * run, mask), run)
            _store(records.row(row) + number * record_bytes(run), items, _unit(items, reach), encoding)

        for number in loop(0, whole):
            round_run(number, None)
        with when(whole * run < inputs):
            round_run(whole, lane_numbers(run) < inputs - whole * run)


def _unit(items: Value, reach: Value | None) -> Value:
    """NaN for a run that is not finite, and then so are its row's outputs."""

    def size(numbers: Value) -> Value:
        """As integers, sizes keep their order, and NaN is the largest."""
        return numbers.bits_as(I32) & 0x7FFFFFFF

    peaks = size(items)
    if reach is not None:
        peaks = maximum(peaks, size(items + items.shuffle([n ^ 1 for n in range(items.lanes)])))
    units = peaks.fold_to(4, maximum).bits_as(F32) * (1 / _LARGEST)
    if reach is not None:
        units = maximum(units, intrinsic("sqrt", half_sums(items * items)) * reach)
    unit = maximum(size(units).fold(maximum).bits_as(F32), _LEAST_UNIT)
    return fma(unit, 0.0, unit)


def _store(record: Pointer, items: Value, unit: Value, encoding: Encoding) -> None:
    run = items.lanes
    steps = fma(items, 1.0 / unit, ROUNDER).bits_as(I32)
    record.store(0, steps)
    unit_of(record, run)[0] = unit
    # What the rounder leaves in the high bits drops out of the low 16.
    sums, offset = half_sums(steps).shuffle([0, 2]).to(I16), offset_of(record, run)
    if encoding == "int4":
        offset[0] = (-sums.sum()).to(F32) * unit
    elif target().vnni:
        offset.cast("int32")[0] = sums.sum().to(I32) * -OFFSET
    else:
        offset.cast("int16").store(0, sums * -OFFSET)
