"""Kernels that make one pass over rows of activations."""

import triton
import triton.language as tl
from torch import Tensor

from bulkhead_kernels.cuda.chip import Chip, cdiv, follow, only_if, padded
from bulkhead_kernels.operands import Activation, Norm


@triton.jit
def cells(tokens, width: tl.constexpr, down: tl.constexpr, across: tl.constexpr):
    """This program's rows and columns under `Chip.tile`, and which cells exist."""
    rows = tl.program_id(0).to(tl.int64) * down + tl.arange(0, down)[:, None]
    columns = tl.program_id(1) * across + tl.arange(0, across)[None, :]
    return rows, columns, (rows < tokens) & (columns < width)


@triton.jit(do_not_specialize=["tokens"])
def _norm(
    out, x, residual, weight, bias, out_stride, x_stride, residual_stride, tokens, eps,
    centered: tl.constexpr, keep: tl.constexpr, width: tl.constexpr, down: tl.constexpr, across: tl.constexpr,
    chained: tl.constexpr,
):  # fmt: skip
    if chained:
        follow()
    rows, columns, live = cells(tokens, width, down, across)
    gain = tl.load(weight + columns, columns < width)
    total = tl.load(x + rows * x_stride + columns, live, 0.0)
    if residual is not None:
        stream = residual + rows * residual_stride + columns
        total = (total.to(tl.float32) + tl.load(stream, live, 0.0)).to(residual.dtype.element_ty)
    y = total.to(tl.float32)
    if centered:
        y = tl.where(live, y - tl.sum(y, 1)[:, None] / width, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 1) / width + eps)[:, None] * gain
    if bias is not None:
        y += tl.load(bias + columns, columns < width)
    if keep:
        tl.store(stream, total, live)
    tl.store(out + rows * out_stride + columns, y, live)


def norm(chip: Chip, out: Tensor, x: Tensor, rule: Norm, residual: Tensor | None) -> None:
    tokens, width = x.shape
    across = padded(width)
    down = max(1, chip.elements // across)
    # Nothing orders two threads' stores to one address, so the sum is not stored where `out` will be.
    keep = residual is not None and residual.data_ptr() != out.data_ptr()
    chip.launch(
        _norm, (cdiv(tokens, down),),
        out, x, residual, rule.weight, rule.bias,
        out.stride(0), x.stride(0), 0 if residual is None else residual.stride(0), tokens, float(rule.eps),
        centered=rule.centered, keep=keep, width=width, down=down, across=across,
        num_warps=min(max(across // 512, 4), 16),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _add(
    out, x, out_stride, x_stride, tokens,
    width: tl.constexpr, down: tl.constexpr, across: tl.constexpr, chained: tl.constexpr,
):  # fmt: skip
    if chained:
        follow()
    rows, columns, live = cells(tokens, width, down, across)
    target = out + rows * out_stride + columns
    tl.store(
        target, tl.load(target, live).to(tl.float32) + tl.load(x + rows * x_stride + columns, live), live
    )


def add(chip: Chip, out: Tensor, x: Tensor) -> None:
    grid, tile = chip.tile(*out.shape)
    chip.launch(_add, grid, out, x, out.stride(0), x.stride(0), out.shape[0], **tile)


@triton.jit(do_not_specialize=["tokens"])
def _permute(
    out, x, order, out_stride, x_stride, tokens,
    width: tl.constexpr, down: tl.constexpr, across: tl.constexpr, chained: tl.constexpr,
):  # fmt: skip
    if chained:
        follow()
    rows, columns, live = cells(tokens, width, down, across)
    sources = tl.load(order + columns, columns < width, 0)
    tl.store(out + rows * out_stride + columns, tl.load(x + rows * x_stride + sources, live), live)


def permute(chip: Chip, out: Tensor, x: Tensor, order: Tensor) -> None:
    grid, tile = chip.tile(*out.shape)
    chip.launch(_permute, grid, out, x, order, out.stride(0), x.stride(0), out.shape[0], **tile)


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    out, x, out_stride, x_stride, tokens, activation: tl.constexpr, gated: tl.constexpr,
    width: tl.constexpr, down: tl.constexpr, across: tl.constexpr, chained: tl.constexpr,
):  # fmt: skip
    if chained:
        follow()
    rows, columns, live = cells(tokens, width, down, across)
    source = x + rows * x_stride + columns
    y = tl.load(source, live).to(tl.float32)
    if activation == "silu":
        y = y / (1 + tl.exp(-y))
    elif activation == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif activation == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))
    else:
        tl.static_assert(activation == "relu", "unknown activation")
        y = tl.where(y < 0, 0.0, y)  # Unlike a maximum, this keeps a NaN.
    if gated:
        y *= tl.load(source + width, live)
    tl.store(out + rows * out_stride + columns, y, live)


def activate(chip: Chip, out: Tensor, x: Tensor, activation: Activation) -> None:
    tokens, width = out.shape
    grid, tile = chip.tile(tokens, width)
    chip.launch(
        _activate, grid, out, x, out.stride(0), x.stride(0), tokens,
        activation=activation, gated=x.shape[1] == 2 * width, **tile,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "count"])
def _sum_parts(
    out, parts, bias, out_stride, tokens, count,
    most: tl.constexpr, width: tl.constexpr, down: tl.constexpr, across: tl.constexpr, chained: tl.constexpr,
):  # fmt: skip
    if chained:
        follow()
    rows, columns, live = cells(tokens, width, down, across)
    total = tl.full((down, across), 0.0, tl.float32)
    for part in tl.static_range(most):
        total += tl.load(parts + (rows * count + part) * width + columns, only_if(part < count, live), 0.0)
    if bias is not None:
        total += tl.load(bias + columns, columns < width)
    tl.store(out + rows * out_stride + columns, total, live)


def sum_parts(chip: Chip, out: Tensor, parts: Tensor, most: int, bias: Tensor | None = None) -> None:
    """out = parts.sum(1) + bias, for contiguous `parts` of [tokens, at most `most`, width]."""
    grid, tile = chip.tile(*out.shape)
    chip.launch(_sum_parts, grid, out, parts, bias, out.stride(0), *parts.shape[:2], most=most, **tile)
