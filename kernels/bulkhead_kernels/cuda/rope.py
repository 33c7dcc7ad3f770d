"""Head norms, rotation and the cache write, in one pass over a step's heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bulkhead_kernels.cuda.chip import Chip, cdiv, follow, padded
from bulkhead_kernels.fp8_cache import hadamard_order
from bulkhead_kernels.interface.attention import HeadOptions
from bulkhead_kernels.operands import Batch, KVCache, Norm


@triton.jit
def _hadamard(x, stages: tl.constexpr):
    """Transforms each run of 2**stages elements."""
    second = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(stages):
        pairs = tl.reshape(x, (x.numel >> (stage + 1), 2, 1 << stage))
        difference = tl.sum(tl.where(second, -pairs, pairs), 1, keep_dims=True)
        x = tl.reshape(tl.where(second, difference, tl.sum(pairs, 1, keep_dims=True)), x.shape)
    return x


@triton.jit
def e4m3_bits(x):
    """Rounds float32 to even and saturates. NaN stays NaN.

    In integers, so that every chip and the interpreter store the same bytes: sm_80 has no e4m3.
    """
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
    normal = (size - (120 << 23) + 0x7FFFF + ((size >> 20) & 1)) >> 20
    # Beside 2**14, float32's last bit is worth what e4m3's is below its normal range.
    small = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 15
    rounded = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, tl.where(size < (121 << 23), small, normal))
    return (rounded | ((bits >> 24) & 0x80)).to(tl.int8)


@triton.jit(
    do_not_specialize=[
        "scales",
        "rope_rows",
        "positions",
        "rows",
        "tables",
        "table_stride",
        "table_mask",
        "tokens",
    ]
)
def _rope_and_store(
    qkv, keys, values, scales, rope, query_gain, key_gain, value_gain, query_scales, rope_rows,
    positions, rows, tables,
    stride, block_stride, rope_stride, table_stride, table_mask, tokens, query_eps, key_eps, value_eps,
    heads: tl.constexpr, kv_heads: tl.constexpr, head_size: tl.constexpr, rotated: tl.constexpr,
    block_size: tl.constexpr, stages: tl.constexpr, down: tl.constexpr, across: tl.constexpr,
    parts: tl.constexpr, interleaved: tl.constexpr, chained: tl.constexpr,
):  # fmt: skip
    """Each row of the tile is one head of one token: a query, a key or a value.

    A token's row has so many `parts`: queries, keys and values; no values; or only queries.
    """
    if chained:
        follow()
    index = tl.program_id(0) * down + tl.arange(0, down)[:, None]
    all_heads: tl.constexpr = heads + 2 * kv_heads if parts > 1 else heads
    token = index // all_heads
    head = index % all_heads
    is_query = head < heads
    is_value = head >= heads + kv_heads
    dims = tl.arange(0, across)[None, :]
    present = token < tokens
    live = present & (dims < head_size)

    position = tl.load(positions + token, present, 0)
    row = tl.load(rows + token, present, 0).to(tl.int64)
    entry = (position // block_size) & table_mask
    block = tl.load(tables + row * table_stride + entry, present, 0).to(tl.int64)
    source = qkv + token.to(tl.int64) * stride + head * head_size
    if parts == 2:
        source -= tl.where(is_value, kv_heads * head_size, 0)
    raw = tl.load(source + dims, live, 0.0).to(tl.float32)

    x = raw
    if query_gain is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1)[:, None] / head_size + tl.where(is_query, query_eps, key_eps))
        real = dims < head_size
        x *= shrink * tl.where(is_query, tl.load(query_gain + dims, real), tl.load(key_gain + dims, real))
    if rope is not None:
        half: tl.constexpr = rotated // 2
        turns = present & (dims < rotated)
        if interleaved:
            opposite, pair, leads = (dims ^ 1) % rotated, dims // 2, dims % 2 == 0
        else:
            opposite, pair, leads = (dims + half) % rotated, dims % half, dims < half
        partner = tl.load(source + opposite, turns, 0.0).to(tl.float32)
        if query_gain is not None:
            partner *= shrink * tl.where(
                is_query, tl.load(query_gain + opposite), tl.load(key_gain + opposite)
            )
        rope_row = position if rope_rows is None else tl.load(rope_rows + token, present, 0)
        angles = rope + rope_row.to(tl.int64) * rope_stride + pair
        cos = tl.load(angles, turns, 0.0)
        sin = tl.load(angles + half, turns, 0.0)
        x = tl.where(dims < rotated, x * cos + tl.where(leads, -partner, partner) * sin, x)
        # Queries are rewritten in place, and another thread may still have to read its partner.
        tl.debug_barrier()
    if query_scales is not None:
        x *= tl.load(query_scales + position, present & is_query, 1.0)
    if value_gain is not None:
        raw *= tl.rsqrt(tl.sum(raw * raw, 1)[:, None] / head_size + value_eps)
        raw *= tl.load(value_gain + dims, dims < head_size, 0.0)
    if stages > 0:
        x = _hadamard(x, stages) * tl.where(is_query, 1.0, 1.0 / (1 << stages))

    slot = block * block_stride + ((head - heads) % kv_heads * block_size + position % block_size) * head_size
    tl.store(source + dims, x, live & is_query)
    if keys.dtype.element_ty == tl.int8:
        x = tl.where(is_value, raw, x)
        if scales is not None:
            x = tl.div_rn(
                x, tl.broadcast_to(tl.where(is_value, tl.load(scales + 1), tl.load(scales)), x.shape)
            )
        x = e4m3_bits(x)
        raw = x
    tl.store(keys + slot + dims, x, live & (head >= heads) & (head < heads + kv_heads))
    tl.store(values + slot + dims, raw, live & is_value)


def rope_and_store(
    chip: Chip,
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    rope: Tensor | None,
    head_norms: tuple[Norm, Norm] | None,
    options: HeadOptions,
) -> None:
    tokens, width = qkv.shape
    heads, parts = options.query_heads(width, cache), len(options.parts)
    all_heads = heads + 2 * cache.kv_heads if parts > 1 else heads
    across = padded(cache.head_size)
    down = max(1, chip.elements // across)
    norms = (*(head_norms or (None, None)), options.value_norm)
    gains = [norm.weight if norm else None for norm in norms]
    eps = [float(norm.eps) if norm else 0.0 for norm in norms]
    keys, values = cache.keys, cache.values
    if keys.dtype == torch.float8_e4m3fn:
        keys, values = keys.view(torch.int8), values.view(torch.int8)
    chip.launch(
        _rope_and_store, (cdiv(tokens * all_heads, down),),
        qkv, keys, values, cache.scales, rope, *gains, options.query_scales, options.rope_rows,
        batch.positions, batch.rows, batch.block_tables,
        qkv.stride(0), keys.stride(0), 0 if rope is None else rope.stride(0), batch.block_tables.stride(0),
        batch.table_mask, tokens, *eps,
        heads=heads, kv_heads=cache.kv_heads, head_size=cache.head_size,
        rotated=0 if rope is None else rope.shape[1], block_size=cache.block_size, down=down, across=across,
        stages=hadamard_order(cache).bit_length() - 1, parts=parts, interleaved=options.interleaved,
    )  # fmt: skip
