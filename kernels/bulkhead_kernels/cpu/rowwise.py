"""Kernels that treat each token's row by itself."""

import itertools

from bulkhead_kernels.cpu.functions import ACTIVATIONS
from bulkhead_kernels.cpu.interleaving import GROUP, side_by_side, span_groups
from bulkhead_kernels.cpu.native.flow import loop, spans, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer, local
from bulkhead_kernels.cpu.native.values import (
    F32,
    Operand,
    Value,
    Variable,
    fma,
    intrinsic,
    minimum,
    value,
    vector,
)
from bulkhead_kernels.operands import Activation

_RANKS_AT_ONCE = 4


def normalize(
    out: Pointer, x: Pointer, width: Operand, weight: Pointer, bias: Pointer, eps: Value, centered: bool
) -> None:
    count, mean = value(width).to(F32), value(0.0)
    if centered:
        total = Variable(vector(0.0))
        for span in spans(width):
            total.add(x.load(span))
        mean = total.sum() / count
    squares = [Variable(vector(0.0)) for _ in range(GROUP)]
    for group in span_groups(width):
        for span, sums in zip(group, squares, strict=False):
            deviation = span.keep(x.load(span) - mean, 0.0)
            sums.set(fma(deviation, deviation, sums))
    factor = 1.0 / intrinsic("sqrt", sum(squares[1:], value(squares[0])).sum() / count + eps)
    for span in itertools.chain.from_iterable(span_groups(width)):
        out.store(span, (x.load(span) - mean) * factor * weight.load(span))
    with when(bias.given):
        _add_row(out, bias, width)


def _add_row(out: Pointer, x: Pointer, width: Operand) -> None:
    for span in itertools.chain.from_iterable(span_groups(width)):
        out.store(span, out.load(span) + x.load(span))


def norm(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    residual: Pointer,
    width: Value,
    weight: Pointer,
    bias: Pointer,
    eps: Value,
    *,
    centered: bool,
) -> None:
    for token in launch.rows(width):
        source = Variable(x.row(token).address)
        with when(residual.given):
            _add_row(residual.row(token), x.row(token), width)
            source.set(residual.row(token).address)
        normalize(out.row(token), Pointer.at(source, "float32"), width, weight, bias, eps, centered)


def add(launch: Launch, out: Pointer, x: Pointer, width: Value) -> None:
    for token in launch.rows(width):
        _add_row(out.row(token), x.row(token), width)


def permute(launch: Launch, out: Pointer, x: Pointer, order: Pointer, width: Value) -> None:
    for token in launch.rows(width * 4):
        for column in loop(0, width):
            out.row(token)[column] = x.row(token)[order[column]]


def activate(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    width: Value,
    per_token: Value,
    *,
    activation: Activation,
    gated: bool,
) -> None:
    for row in launch.rows(width * 2, per_token):
        for group in span_groups(width):
            results = side_by_side(ACTIVATIONS[activation], [x.row(row).load(span) for span in group])
            for span, result in zip(group, results, strict=True):
                out.row(row).store(span, result * (x.row(row) + width).load(span) if gated else result)


def multiply(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    gate: Pointer,
    weight: Pointer,
    factor: Value,
    width: Value,
    *,
    activation: Activation | None,
    narrow: bool,
) -> None:
    for token in launch.rows(width * 2):
        for span in spans(width):
            product = Variable(x.row(token).load(span))
            with when(gate.given):
                gates = vector(gate.row(token)[0]) if narrow else gate.row(token).load(span)
                product.set(product * (ACTIVATIONS[activation](gates) if activation else gates))
            with when(weight.given):
                product.set(product * weight.load(span))
            out.row(token).store(span, product * factor)


def group_norm(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    gate: Pointer,
    width: Value,
    group: Value,
    weight: Pointer,
    bias: Pointer,
    eps: Value,
    *,
    gate_first: bool,
) -> None:
    def apply_gate(out: Pointer, x: Pointer, gate: Pointer) -> None:
        for span in spans(width):
            out.store(span, x.load(span) * ACTIVATIONS["silu"](gate.load(span)))

    for token in launch.rows(width * 3):
        target, source = out.row(token), x.row(token)
        if gate_first:
            apply_gate(target, source, gate.row(token))
            source = target
        for first in loop(0, width, group):
            normalize(target + first, source + first, group, weight + first, bias, eps, centered=False)
        if not gate_first:
            with when(gate.given):
                apply_gate(target, target, gate.row(token))


def lora(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    down: Pointer,
    up: Pointer,
    ranks: Pointer,
    slots: Pointer,
    inputs: Value,
    outputs: Value,
    down_stride: Value,
    up_stride: Value,
    *,
    max_rank: int,
) -> None:
    hidden = local(1, max_rank + _RANKS_AT_ONCE)
    for token in launch.rows((inputs + outputs) * max_rank):
        slot = slots[token]
        with when(slot >= 0), when(ranks[slot] > 0):
            rank = minimum(ranks[slot], max_rank)
            for first in loop(0, rank, _RANKS_AT_ONCE):
                rows = [
                    down.row(slot) + minimum(first + n, rank - 1) * down_stride for n in range(_RANKS_AT_ONCE)
                ]
                sums = [Variable(vector(0.0)) for _ in rows]
                for span in spans(inputs):
                    for row, total in zip(rows, sums, strict=True):
                        total.set(fma(row.load(span), x.row(token).load(span), total))
                for n, total in enumerate(sums):
                    hidden[first + n] = total.sum()
            for span in spans(outputs):
                change = Variable(vector(0.0))
                for index in loop(0, rank):
                    change.set(fma((up.row(slot) + index * up_stride).load(span), hidden[index], change))
                out.row(token).store(span, out.row(token).load(span) + change)


def post(launch: Launch, cell: Pointer, number: Value) -> None:
    launch.task(1)
    cell.atomic("xchg", number)
