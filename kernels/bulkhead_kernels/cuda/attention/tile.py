"""One tile's softmax over a range of its context."""

import math

import triton
import triton.language as tl

from bulkhead_kernels.cuda.attention.work import oldest_seen

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def read_cached(slots, held, dtype: tl.constexpr, e4m3: tl.constexpr):
    """Keys or values. Bytes are e4m3 numbers; unless the chip has `e4m3`, they come back divided by 256."""
    stored = tl.load(slots, held, 0)
    if stored.dtype == tl.int8:
        if e4m3:
            stored = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # e4m3's bits, moved into a float16, are its value over 256, subnormals too. The exponent's
            # top bit is a copy of the sign, and must be set for NaN alone, whose sum carries into it.
            bits = stored.to(tl.int16) << 7
            stored = (bits ^ ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True)
    return stored.to(dtype)


@triton.jit
def sweep(
    q, keys, values, scales, table, table_mask, low, high, earliest, latest, position, newest,
    window, aligned: tl.constexpr, scale, soft_cap, sink, head_size: tl.constexpr, block_size: tl.constexpr,
    block_stride: tl.constexpr, span: tl.constexpr, e4m3: tl.constexpr,
):  # fmt: skip
    """Each row's mean value over [low, high), and the log2 of its mass: 0 and -inf if it sees nothing.

    `position` has the rows' own and `newest` the last that each sees, all from `earliest` to `latest`.
    Nothing outside the range is read, so neither stale blocks nor stale slots can leak. The range ends with
    a whole span, or after `latest`. `sink` is one more score for each row, with a value of zero.
    """
    gain = 1.0
    scale = tl.full((q.shape[0],), scale, tl.float32)
    if keys.dtype.element_ty == tl.int8:
        if not e4m3:
            scale *= 256.0
            gain *= 256.0
        if q.dtype != tl.float32:
            # e4m3 converts cheaply only to float16. A power of two brings each query into that range.
            largest = tl.maximum(tl.max(tl.abs(q.to(tl.float32)), 1), 1e-10)
            power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            q = (q * (1 / power)[:, None]).to(tl.float16)
            scale *= power
    if scales is not None:
        scale *= tl.load(scales)
        gain *= tl.load(scales + 1)
    if soft_cap is not None:
        steepness = scale[:, None] * (2 * _LOG2_E / soft_cap)
        scale = tl.full((q.shape[0],), soft_cap, tl.float32)
    scale *= _LOG2_E

    dims = tl.arange(0, q.shape[1])[None, :]
    # A finite floor keeps a row that has seen nothing from computing inf - inf.
    peak = tl.full((q.shape[0],), -1e30, tl.float32)
    mass = tl.full((q.shape[0],), 0.0, tl.float32)
    if sink is not None:
        peak = tl.maximum(peak, sink * _LOG2_E)
        mass = tl.where(peak > -1e30, 1.0, 0.0)
    if window is not None:
        oldest, last_oldest = oldest_seen(position, window, aligned), oldest_seen(latest, window, aligned)
    total = tl.full(q.shape, 0.0, tl.float32)
    for base in range(low, high, span):
        seen = base + tl.arange(0, span)
        entry = seen.to(tl.uint32) // block_size
        if window is not None:
            entry &= table_mask.to(tl.uint32)
        block = tl.load(table + entry, seen < high, 0).to(tl.int64)
        slots = block * block_stride + seen.to(tl.uint32) % block_size * head_size
        held = (seen < high)[:, None] & (dims < head_size)
        k = read_cached(keys + slots[:, None] + dims, held, q.dtype, e4m3)
        v = read_cached(values + slots[:, None] + dims, held, q.dtype, e4m3)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if soft_cap is not None:
            scores = 1 - 2 / (tl.exp2(scores * steepness) + 1)
        # A branch, since a loop of their own for the edges would drain the pipeline of loads.
        edge = base + span - 1 > earliest
        if window is not None:
            edge |= base < last_oldest
        if edge:
            visible = seen[None, :] <= newest[:, None]
            if window is not None:
                visible &= seen[None, :] >= oldest[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale[:, None] - higher[:, None])
        fade = tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(q.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = higher
    return total * tl.where(mass == 0, 0.0, gain / mass)[:, None], peak + tl.log2(mass)
