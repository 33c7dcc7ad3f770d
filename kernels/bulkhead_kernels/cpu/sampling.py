"""Sampling, a task for each row.

A gap is how far a token's score lies below the highest. Gaps are not negative, so their bits order them as
integers. Real logits have few small gaps, so one pass collects those that can matter. Among them, the cuts of
top-k and top-p come from a radix selection, not a sort.
"""

import math
from collections.abc import Callable, Iterator

from bulkhead_kernels.cpu.functions import exp
from bulkhead_kernels.cpu.native.flow import Span, as_long_as, leave, loop, spans, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer, local
from bulkhead_kernels.cpu.native.values import (
    F32,
    F64,
    I32,
    I64,
    Value,
    Variable,
    call,
    fma,
    intrinsic,
    lane_numbers,
    maximum,
    minimum,
    select,
    target,
    value,
    vector,
)

_DIGIT_BITS = 11
_BINS = 1 << _DIGIT_BITS
_LARGEST = (2 - 2.0**-23) * 2.0**127
_FIRST_TOP_K_REACH, _LAST_TOP_K_REACH = 8.0, 32.0
# Far wider than the rounding of a sum of weights in float32.
_MARGIN = 0.99


def sample(
    launch: Launch,
    out: Pointer,
    logits: Pointer,
    width: Value,
    temperatures: Pointer,
    top_ks: Pointer,
    top_ps: Pointer,
    min_ps: Pointer,
    keys: Pointer,
    scratch: Pointer,
) -> None:
    """`scratch` has a row for each thread, of at least twice `width` rounded up to whole vectors."""
    row = launch.task(launch.tokens)
    source, result = logits.row(row), out.row(row)
    temperature, top_k, top_p, min_p, key = (
        rule.row(row)[0] for rule in (temperatures, top_ks, top_ps, min_ps, keys)
    )
    peaks, broken = Variable(vector(-math.inf)), Variable(lane_numbers() < 0)
    for span in spans(width):
        items = span.keep(source.load(span), -math.inf)
        peaks.set(maximum(peaks, items))
        broken.set(broken | items.differs(items))
    peak = peaks.fold(maximum)
    with when(broken.any() | (peak - peak).differs(0.0)):
        result[0] = -1
        leave()
    with when(temperature.equals(0.0)):
        for span in spans(width):
            found = span.keep(source.load(span), -math.inf).equals(peak)
            with when(found.any()):
                result[0] = span.start + select(found, lane_numbers(), target().lanes).fold(minimum).to(I64)
                leave()

    def gap_of(logit: Value) -> Value:
        return intrinsic("fabs", (peak - logit) / temperature)

    def gaps_of(span: Span) -> Value:
        return gap_of(span.keep(source.load(span), -math.inf))

    has_top_k, has_top_p = (top_k > 0) & (top_k < width), top_p < 1.0
    # Together, the tokens beyond this weigh less than what top-p leaves out.
    nucleus = _log(width.to(F32) / (1.0 - top_p)) + 1.0
    reach = Variable(select(has_top_k, _FIRST_TOP_K_REACH, select(has_top_p, nucleus, _LARGEST)))
    reach.set(minimum(reach, 1.0 - _log(min_p)))
    candidates, collecting = _Candidates(scratch.row(launch.thread), width), Variable(1)
    with as_long_as(lambda: collecting > 0):
        candidates.collect(gaps_of, reach, min_p)
        collecting.set(select(has_top_k & (candidates.count < top_k) & (reach < _LARGEST), 1, 0))
        reach.set(select(reach < _LAST_TOP_K_REACH, reach * 2.0, _LARGEST))
    with when(has_top_k):
        candidates.cut(lambda _: vector(1.0), lambda _: top_k.to(F64))
    winner = result[0] = _draw(candidates, key)
    # A winner that top-p keeps would also win among the tokens that top-p keeps. Most do, by a clear margin.
    with when(has_top_p), when(candidates.share_below(gap_of(source[winner])) >= top_p * _MARGIN):
        rest = Variable(vector(value(0.0, F64)))
        with when(~has_top_k):
            for span in spans(width):
                gaps = gaps_of(span)
                weights = exp(-gaps)
                rest.add(select((gaps <= nucleus) | (weights < min_p), 0.0, weights).to(F64))
        candidates.cut(lambda gap: exp(-gap), lambda mass: (mass + rest.sum()) * top_p.to(F64))
        result[0] = _draw(candidates, key)


class _Candidates:
    """The tokens whose gaps' bits are at most `limit`, in whole vectors that may hold others too."""

    def __init__(self, scratch: Pointer, width: Value) -> None:
        self._width, self._vectors = width, Variable(0)
        self._gaps, self._starts = scratch, (scratch + (value(scratch.stride) >> 1)).cast("int32")
        self.limit, self.count = Variable(0), Variable(0)

    def collect(self, gaps_of: Callable[[Span], Value], reach: Value, min_p: Value) -> None:
        counts = Variable(vector(value(0, I32)))
        self._vectors.set(0)
        for span in spans(self._width):
            gaps = Variable(gaps_of(span))
            with when((gaps <= reach).any()):
                with when(min_p > 0.0):
                    gaps.set(select(exp(-gaps) < min_p, math.inf, gaps))
                self._gaps.store(self._vectors * target().lanes, gaps)
                self._starts[self._vectors] = span.start
                self._vectors.add(1)
                counts.add((gaps <= reach).to(I32, signed=False))
        self.limit.set(reach.bits_as(I32).to(I64))
        self.count.set(counts.sum().to(I64))

    def __iter__(self) -> Iterator[tuple[Value, Value]]:
        """Loop over the vectors: each one's first token, and its gaps."""
        for index in loop(0, self._vectors):
            yield self._starts[index], self._gaps.load(index * target().lanes)

    def share_below(self, gap: Value) -> Value:
        """About how much of the weight lies with smaller gaps."""
        below, total = Variable(vector(0.0)), Variable(vector(0.0))
        for _, gaps in self:
            weights = select(gaps.bits_as(I32) <= self.limit, exp(-gaps), 0.0)
            below.add(select(gaps < gap, weights, 0.0))
            total.add(weights)
        return below.sum() / total.sum()

    def cut(self, weigh: Callable[[Value], Value], wanted: Callable[[Value], Value]) -> None:
        """Lower the limit to the least gap at which the weights so far reach `wanted(all the weights)`."""
        lanes = target().lanes
        bins, digits, weights = local(1, _BINS, "float64"), local(1, lanes, "int32"), local(1, lanes)
        prefix, missing = Variable(0), Variable(value(0.0, F64))
        for level in loop(0, 3):
            shift = (2 - level) * _DIGIT_BITS
            for at in loop(0, _BINS, lanes):
                bins.store(at, value(0.0, F64))
            least, most = Variable(vector(value(_BINS - 1, I32))), Variable(vector(value(0, I32)))
            for _, gaps in self:
                bits = gaps.bits_as(I32)
                inside = (bits <= self.limit) & (bits >> shift >> _DIGIT_BITS).equals(prefix)
                with when(inside.any()):
                    found = (bits >> shift) & (_BINS - 1)
                    least.set(select(inside, minimum(least, found), least))
                    most.set(select(inside, maximum(most, found), most))
                    digits.store(0, found)
                    weights.store(0, select(inside, weigh(gaps), 0.0))
                    for lane in range(lanes):
                        digit = digits[lane]
                        bins[digit] = bins[digit] + weights[lane].to(F64)
            chosen, total, highest = (
                Variable(least.fold(minimum).to(I64)),
                Variable(value(0.0, F64)),
                Variable(0),
            )
            for index in loop(chosen, most.fold(maximum).to(I64) + 1):
                total.add(bins[index])
                highest.set(select(bins[index] > 0.0, index, highest))
            missing.set(select(level.equals(0), wanted(total), missing))
            with as_long_as(lambda: (chosen < highest) & (bins[chosen] < missing)):  # noqa: B023
                missing.add(-bins[chosen])
                chosen.add(1)
            prefix.set((prefix << _DIGIT_BITS) | chosen)
        self.limit.set(prefix)


def _log(x: Value) -> Value:
    return Value(call("logf", F32, x.ir))


def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13)) * (0xC2B2AE35 - 2**32)
    return x ^ (x >> 16)


def _draw(candidates: _Candidates, key: Value) -> Value:
    """The token with the largest score + noise. Only those that might lead get their exact noise."""
    lanes = target().lanes
    best, winner = Variable(-math.inf), Variable(-1)
    for at, gap in candidates:
        kept = gap.bits_as(I32) <= candidates.limit
        with when(kept.any()):
            bits = _mix(_mix((lane_numbers() + at) ^ key) + (key >> 32))
            tail = minimum(((bits >> 1).to(F32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
            # The noise is below -log(tail), and a float's bits, read as a number, are below its logarithm.
            ceiling = fma(tail.bits_as(I32).to(F32), -math.log(2) / 2**23, 127 * math.log(2) + 1e-3)
            hopes = select(kept, ceiling - gap, -math.inf)
            with when((hopes > best).any()):
                for lane in loop(0, lanes):
                    with when(hopes[lane] > best):
                        wait = -Value(call("log1pf", F32, (-tail[lane]).ir))
                        total = -gap[lane] - _log(wait)
                        with when(total > best):
                            best.set(total)
                            winner.set(at + lane)
    return winner
