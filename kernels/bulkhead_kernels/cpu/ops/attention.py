"""The CPU set's kernels for attention over a paged cache of keys and values."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import attention, paging, split_norm
from bulkhead_kernels.cpu.attention_plan import Task, plan_tasks
from bulkhead_kernels.cpu.context_parts import PARTS, TASKS_PER_THREAD
from bulkhead_kernels.cpu.native.launch import Argument
from bulkhead_kernels.cpu.ops.base import CpuOps, norm_arguments
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.fp8_cache import hadamard_order
from bulkhead_kernels.interface.attention import USUAL_HEADS, AttentionKernels, HeadOptions
from bulkhead_kernels.operands import (
    Allocate,
    Batch,
    KVCache,
    Norm,
)


def _cache_arguments(cache: KVCache, batch: Batch, tokens: int) -> tuple[Argument, ...]:
    expect((tokens,), batch.positions, batch.rows, dtype=torch.int32)
    expect(batch.block_tables.shape, batch.block_tables, dtype=torch.int32)
    expect((2,), cache.scales)
    if cache.keys.stride(0) != cache.values.stride(0):
        raise ValueError("the blocks of a cache's keys and of its values must lie equally far apart")
    places = (batch.positions, batch.rows, batch.block_tables, batch.table_mask)
    return cache.keys, cache.values, cache.scales, *places


def _geometry(cache: KVCache) -> paging.Geometry:
    return paging.Geometry(cache.block_size, cache.kv_heads, cache.head_size)


class CpuAttentionOps(CpuOps, AttentionKernels):
    def kv_cache(
        self,
        blocks: int,
        block_size: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        allocate: Allocate,
    ) -> KVCache:
        return paging.lay_out(blocks, paging.Geometry(block_size, kv_heads, head_size), dtype, allocate)

    def rope_and_store(
        self,
        qkv: Tensor,
        cache: KVCache,
        batch: Batch,
        rope: Tensor | None,
        head_norms: tuple[Norm, Norm] | None = None,
        options: HeadOptions = USUAL_HEADS,
    ) -> None:
        tokens, size = len(qkv), cache.head_size
        heads = max(options.query_heads(qkv.shape[1], cache), 0)
        expect((tokens, (heads + (len(options.parts) - 1) * cache.kv_heads) * size), qkv)
        if options.query_scales is not None:
            expect((len(options.query_scales), 1), options.query_scales)
        expect((tokens,), options.rope_rows, dtype=torch.int32)
        rotated = 0 if rope is None else min(rope.shape[1], size)
        if rope is not None:
            expect((len(rope), rotated), rope)
        norms = head_norms or (None, None)
        self._launch(
            paging.rope_and_store,
            tokens,
            qkv,
            *_cache_arguments(cache, batch, tokens),
            rope,
            batch.positions if options.rope_rows is None else options.rope_rows,
            *norm_arguments(norms[0], size),
            *norm_arguments(norms[1], size),
            *norm_arguments(options.value_norm, size),
            options.query_scales,
            geometry=_geometry(cache),
            heads=heads,
            parts=options.parts,
            rotated=rotated,
            interleaved=options.interleaved,
            order=hadamard_order(cache),
            centered=tuple(norm is not None and norm.centered for norm in norms),
        )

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
        tokens, kv_width = len(out), cache.kv_heads * cache.head_size
        sharing = max(out.shape[1] // kv_width, 1)
        expect((tokens, sharing * kv_width), out, queries)
        expect((sharing * cache.kv_heads,), sinks)
        expect((tokens,), last_seen, dtype=torch.int32)
        geometry, cached = _geometry(cache), _cache_arguments(cache, batch, tokens)
        last_seen = batch.positions if last_seen is None else last_seen
        shared = TASKS_PER_THREAD * self.threads
        tasks = tokens * cache.kv_heads + shared * PARTS
        plan = self._buffer("attention plan", 1 + tasks, len(Task._fields), dtype=torch.int32)
        unfinished = self._buffer("unfinished parts", shared, dtype=torch.int64)
        slots = self._buffer("attention parts", self.threads + shared, attention.slot_size(geometry, sharing))
        self._launch(
            plan_tasks, tokens, plan, unfinished, batch.positions, batch.rows, last_seen, window,
            int(chunked), cache.kv_heads, sharing,
        )  # fmt: skip
        self._launch(
            attention.attention, tokens, out, queries, *cached, float(scale), window, int(chunked),
            float(soft_cap), sinks, last_seen, plan, unfinished, slots,
            geometry=geometry, sharing=sharing, capped=bool(soft_cap),
        )  # fmt: skip

    def sum_squares(self, out: Tensor, x: Tensor, factor: float) -> None:
        tokens, width = x.shape
        expect(x.shape, x)
        expect((tokens, 1), out)
        self._launch(split_norm.sum_squares, tokens, out, x, width, float(factor))

    def finish_norm(self, x: Tensor, mean_squares: Tensor, norm: Norm) -> None:
        tokens, width = x.shape
        expect(x.shape, x)
        expect((tokens, 1), mean_squares)
        expect((width,), norm.weight)
        self._launch(split_norm.finish_norm, tokens, x, mean_squares, width, norm.weight, float(norm.eps))
