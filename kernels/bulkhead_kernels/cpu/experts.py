"""The grouped product: sort the choices by expert, multiply each expert's rows together, and combine.

A choice is one of a token's `top_k` experts, and has one row in the sorted activations. A band is a run of
those rows with one expert: (expert, first row, rows). Row 0 of `bands` holds their number.
"""

from bulkhead_kernels.cpu.functions import sigmoid
from bulkhead_kernels.cpu.native.flow import loop, spans, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer, local
from bulkhead_kernels.cpu.native.values import Value, Variable, fma, maximum, minimum, vector
from bulkhead_kernels.cpu.tiling import TASK_ROWS


def sort(
    launch: Launch, places: Pointer, bands: Pointer, chosen: Pointer, top_k: Value, *, experts: int
) -> None:
    launch.task(1)
    cursors, choices = local(1, experts, "int64"), launch.tokens * top_k
    for expert in loop(0, experts):
        cursors[expert] = 0
    for choice in loop(0, choices):
        cursors[chosen[choice]] = cursors[chosen[choice]] + 1
    first, count = Variable(0), Variable(0)
    for expert in loop(0, experts):
        end = first + cursors[expert]
        for start in loop(first, end, TASK_ROWS):
            count.add(1)
            band = bands.row(count)
            band[0], band[1], band[2] = expert, start, minimum(end - start, TASK_ROWS)
        cursors[expert] = first
        first.set(end)
    bands[0] = count
    for choice in loop(0, choices):
        places[choice] = cursors[chosen[choice]]
        cursors[chosen[choice]] = places[choice] + 1


def scatter(
    launch: Launch, out: Pointer, x: Pointer, places: Pointer, weights: Pointer, top_k: Value, width: Value
) -> None:
    for choice in launch.rows(width, top_k):
        place, source, weight = out.row(places[choice]), x.row(choice // top_k), _weight(weights, choice)
        for span in spans(width):
            place.store(span, source.load(span) * weight)


def _weight(weights: Pointer, choice: Value) -> Value:
    weight = Variable(1.0)
    with when(weights.given):
        weight.set(weights[choice])
    return weight


def clamped_swiglu(
    launch: Launch, out: Pointer, x: Pointer, width: Value, top_k: Value, limit: Value, alpha: Value
) -> None:
    for row in launch.rows(width * 2, top_k):
        for span in spans(width):
            gate = minimum(x.row(row).load(span), limit)
            up = maximum(minimum((x.row(row) + width).load(span), limit), -limit)
            out.row(row).store(span, gate * sigmoid(gate * alpha) * (up + 1.0))


def combine(
    launch: Launch,
    out: Pointer,
    results: Pointer,
    places: Pointer,
    weights: Pointer,
    top_k: Value,
    width: Value,
    *,
    add: bool,
) -> None:
    for token in launch.rows(width * top_k):
        for span in spans(width):
            total = Variable(out.row(token).load(span) if add else vector(0.0))
            for choice in loop(token * top_k, (token + 1) * top_k):
                total.set(fma(results.row(places[choice]).load(span), _weight(weights, choice), total))
            out.row(token).store(span, total)
