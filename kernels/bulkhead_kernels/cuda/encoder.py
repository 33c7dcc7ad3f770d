"""Attention for encoders, straight from the packed queries, keys and values."""

import math

import triton
import triton.language as tl
from torch import Tensor

from bulkhead_kernels.cuda.chip import Chip, cdiv, follow, padded

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    qkv, angles, stride, angle_stride, tokens,
    heads: tl.constexpr, half: tl.constexpr, down: tl.constexpr, across: tl.constexpr, chained: tl.constexpr,
):  # fmt: skip
    """Each row of the tile is one query or key head of one token."""
    if chained:
        follow()
    index = tl.program_id(0) * down + tl.arange(0, down)[:, None]
    token, dims = (index // heads).to(tl.int64), tl.arange(0, across)[None, :]
    live = (token < tokens) & (dims < half)
    place = qkv + token * stride + index % heads * (2 * half) + dims
    a, b = tl.load(place, live).to(tl.float32), tl.load(place + half, live).to(tl.float32)
    angles += token * angle_stride + dims
    cos, sin = tl.load(angles, live), tl.load(angles + half, live)
    tl.store(place, a * cos - b * sin, live)
    tl.store(place + half, b * cos + a * sin, live)


@triton.jit(do_not_specialize=["firsts", "ends", "tokens"])
def _encoder_attend(
    out, qkv, firsts, ends, out_stride, stride, tokens, scale,
    heads: tl.constexpr, kv_heads: tl.constexpr, head_size: tl.constexpr,
    down: tl.constexpr, span: tl.constexpr, across: tl.constexpr, chained: tl.constexpr,
):  # fmt: skip
    """A program takes one head of `down` tokens, one input at a time: a zero weight would let NaN through."""
    if chained:
        follow()
    head, begin = tl.program_id(1), tl.program_id(0) * down
    stop = tl.minimum(begin + down, tokens)
    keys = qkv + (heads + head // (heads // kv_heads)) * head_size
    scale *= _LOG2_E
    while tl.condition(begin < stop, disable_licm=True):
        token, dims = begin + tl.arange(0, down), tl.arange(0, across)[None, :]
        first, end = (
            tl.load(firsts + token, token < stop, tokens),
            tl.load(ends + token, token < stop, tokens),
        )
        least_end = tl.load(ends + begin)
        mine = first < least_end
        after = begin + tl.maximum(tl.sum(mine.to(tl.int32)), 1)
        low, last_first, high = (
            tl.load(firsts + begin),
            tl.load(firsts + after - 1),
            tl.load(ends + after - 1),
        )
        line, live = token.to(tl.int64)[:, None], mine[:, None] & (dims < head_size)
        q = tl.load(qkv + line * stride + head * head_size + dims, live, 0.0)
        # A finite floor keeps a row that has seen nothing from computing inf - inf.
        peak = tl.full((down,), -1e30, tl.float32)
        mass = tl.full((down,), 0.0, tl.float32)
        total = tl.full((down, across), 0.0, tl.float32)
        for base in range(low, high, span):
            seen = base + tl.arange(0, span)
            place = keys + seen.to(tl.int64)[:, None] * stride + dims
            held = (seen < high)[:, None] & (dims < head_size)
            k, v = tl.load(place, held, 0.0), tl.load(place + kv_heads * head_size, held, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if (base < last_first) | (base + span > least_end):
                visible = (seen[None, :] >= first[:, None]) & (seen[None, :] < end[:, None])
                scores = tl.where(visible, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - higher[:, None])
            fade = tl.exp2(peak - higher)
            mass = mass * fade + tl.sum(weights, 1)
            total = tl.dot(weights.to(q.dtype), v, total * fade[:, None], input_precision="ieee")
            peak = higher
        mean = total * (1 / tl.where(mine, mass, 1.0))[:, None]
        tl.store(out + line * out_stride + head * head_size + dims, mean, live)
        begin = after


def _tiling(chip: Chip, across: int, item_bytes: int) -> dict[str, int]:
    if chip.interpreted:
        return {"down": 128, "span": 128}
    if item_bytes == 4:  # No matrix instruction is exact in float32, and unrolled products must stay small.
        return {"down": 16, "span": 32 if across <= 128 else 16, "num_warps": 4, "num_stages": 2}
    return {
        "down": 64,
        "span": 64 if across <= 128 else 32,
        "num_warps": 4,
        "num_stages": 3 if chip.roomy else 2,
    }


def encoder_attention(
    chip: Chip,
    out: Tensor,
    qkv: Tensor,
    heads: int,
    kv_heads: int,
    firsts: Tensor,
    ends: Tensor,
    scale: float,
    angles: Tensor | None,
) -> None:
    tokens, size = len(out), out.shape[1] // heads
    if size > 256:
        raise ValueError(f"the encoder's heads have size {size} and the CUDA kernels take up to 256")
    if angles is not None:
        across = padded(size // 2)
        down = max(1, chip.elements // across)
        chip.launch(
            _rotate, (cdiv(tokens * (heads + kv_heads), down),),
            qkv, angles, qkv.stride(0), angles.stride(0), tokens,
            heads=heads + kv_heads, half=size // 2, down=down, across=across,
        )  # fmt: skip
    across = max(padded(size), 16)
    tiling = _tiling(chip, across, qkv.element_size())
    chip.launch(
        _encoder_attend, (cdiv(tokens, tiling["down"]), heads),
        out, qkv, firsts, ends, out.stride(0), qkv.stride(0), tokens, float(scale),
        heads=heads, kv_heads=kv_heads, head_size=size, across=across, **tiling,
    )  # fmt: skip
