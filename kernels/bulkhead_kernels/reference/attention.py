"""The reference set's kernels for attention over a paged cache of keys and values."""

import torch
from torch import Tensor

from bulkhead_kernels.fp8_cache import hadamard_order
from bulkhead_kernels.interface.attention import USUAL_HEADS, AttentionKernels, HeadOptions
from bulkhead_kernels.operands import (
    Allocate,
    Batch,
    KVCache,
    Norm,
)
from bulkhead_kernels.reference.rowwise import normalize


def rotate(heads: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    turned, rest = heads[..., : 2 * half], heads[..., 2 * half :]
    shape, across_pair = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = turned.unflatten(-1, shape).unbind(across_pair)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], across_pair).flatten(-2)
    return torch.cat([turned, rest], dim=-1)


def _hadamard(x: Tensor, order: int) -> Tensor:
    """In stages of sums and differences, nearest pairs first, so that all sets get the same bits."""
    for stage in range(order.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x


def _scales(cache: KVCache) -> tuple[Tensor | float, Tensor | float]:
    return (1.0, 1.0) if cache.scales is None else (cache.scales[:1], cache.scales[1:])


def _stored(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    if dtype == torch.float8_e4m3fn:
        x = (x / scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


def _oldest_seen(positions: Tensor, window: int, chunked: bool) -> Tensor:
    if not window:
        return torch.zeros_like(positions)
    return positions - positions % window if chunked else (positions - window + 1).clamp(min=0)


class ReferenceAttentionOps(AttentionKernels):
    def kv_cache(
        self,
        blocks: int,
        block_size: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        allocate: Allocate,
    ) -> KVCache:
        shape = (blocks, block_size, kv_heads, head_size)
        return KVCache(allocate(shape, dtype), allocate(shape, dtype), block_size, kv_heads, head_size)

    def rope_and_store(
        self,
        qkv: Tensor,
        cache: KVCache,
        batch: Batch,
        rope: Tensor | None,
        head_norms: tuple[Norm, Norm] | None = None,
        options: HeadOptions = USUAL_HEADS,
    ) -> None:
        heads = qkv.float().unflatten(1, (-1, cache.head_size))
        count = options.query_heads(qkv.shape[1], cache)
        queries, others = heads[:, :count], heads[:, count:]
        keys, values = others[:, : cache.kv_heads], others[:, -cache.kv_heads :]
        positions = batch.positions.long()
        if head_norms:
            queries, keys = normalize(queries, head_norms[0]), normalize(keys, head_norms[1])
        if options.value_norm:
            values = normalize(values, options.value_norm)
        if rope is not None:
            angles = rope[positions if options.rope_rows is None else options.rope_rows.long()]
            queries, keys = (rotate(x, angles, options.interleaved) for x in (queries, keys))
        if options.query_scales is not None:
            queries = queries * options.query_scales[positions, None]
        if (order := hadamard_order(cache)) > 1:
            queries, keys = _hadamard(queries, order), _hadamard(keys, order) / order
        qkv[:, : queries[0].numel()] = queries.flatten(1).clone()  # They may still be a view of `qkv`.
        if options.parts == "q":
            return
        blocks = batch.block_tables[
            batch.rows.long(), (positions // cache.block_size) & batch.table_mask
        ].long()
        for tensor, x, scale in zip((cache.keys, cache.values), (keys, values), _scales(cache), strict=True):
            tensor[blocks, positions % cache.block_size] = _stored(x, tensor.dtype, scale)

    def attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int = 0,
        soft_cap: float = 0.0,
        chunked: bool = False,
        sinks: Tensor | None = None,
        last_seen: Tensor | None = None,
    ) -> None:
        starts, (key_scale, value_scale) = batch.starts.tolist(), _scales(cache)
        for tokens in map(slice, starts, starts[1:]):
            if tokens.start == tokens.stop:
                continue
            positions = batch.positions[tokens]
            oldest = _oldest_seen(positions, window, chunked)
            seen = torch.arange(int(oldest[0]), int(positions[-1]) + 1, device=positions.device)
            entries = (seen // cache.block_size) & batch.table_mask
            blocks = batch.block_tables[batch.rows[tokens.start], entries].long()
            keys = cache.keys[blocks, seen % cache.block_size].float() * key_scale
            values = cache.values[blocks, seen % cache.block_size].float() * value_scale
            grouped = queries[tokens].float().unflatten(1, (cache.kv_heads, -1, cache.head_size))
            scores = torch.einsum("tkgd,skd->kgts", grouped, keys) * scale
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            newest = positions if last_seen is None else last_seen[tokens]
            scores.masked_fill_((seen > newest[:, None]) | (seen < oldest[:, None]), -torch.inf)
            if sinks is not None:
                scores = torch.cat(
                    [scores, sinks.view(cache.kv_heads, -1, 1, 1).expand_as(scores[..., :1])], -1
                )
            weights = scores.softmax(-1)[..., : len(seen)]
            out[tokens] = torch.einsum("kgts,skd->tkgd", weights, values).flatten(1)

    def sum_squares(self, out: Tensor, x: Tensor, factor: float) -> None:
        out.copy_(x.float().square().sum(1, keepdim=True) * factor)

    def finish_norm(self, x: Tensor, mean_squares: Tensor, norm: Norm) -> None:
        x.copy_(x.float() * torch.rsqrt(mean_squares + norm.eps) * norm.weight)
