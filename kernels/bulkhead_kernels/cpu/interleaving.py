"""Several vectors at a time, for work that is a long chain of dependent steps on each."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from bulkhead_kernels.cpu.native.flow import Span, loop, spans
from bulkhead_kernels.cpu.native.values import I32, Operand, Value, builder, shaped, target, value

GROUP = 4


def span_groups(width: Operand) -> Iterator[list[Span]]:
    """Cover a row with lists of `GROUP` spans, and then its end with one span to a list."""
    lanes = target().lanes
    whole = value(width) & -(GROUP * lanes)
    for first in loop(0, whole, GROUP * lanes):
        yield [Span(first + n * lanes) for n in range(GROUP)]
    for span in spans(width - whole):
        yield [Span(whole + span.start, span.mask)]


def side_by_side(function: Callable[[Value], Value], vectors: list[Value]) -> list[Value]:
    """Apply a function of each lane to one long vector, which LLVM splits so that the chains alternate."""
    lanes, result = vectors[0].lanes, function(_joined(vectors))
    return [result.shuffle(list(range(at, at + lanes))) for at in range(0, result.lanes, lanes)]


def _joined(vectors: list[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _joined(vectors[: len(vectors) // 2]), _joined(vectors[len(vectors) // 2 :])
    picks = ir.Constant(shaped(I32, 2 * low.lanes), list(range(2 * low.lanes)))
    return Value(builder().shuffle_vector(low.ir, high.ir, picks))
