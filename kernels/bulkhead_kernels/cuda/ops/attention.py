"""The CUDA set's kernels for attention over a paged cache of keys and values."""

import torch
from torch import Tensor

from bulkhead_kernels.cuda import attention, split_norm
from bulkhead_kernels.cuda.ops.base import CudaOps, require_plain
from bulkhead_kernels.cuda.rope import rope_and_store
from bulkhead_kernels.interface.attention import USUAL_HEADS, AttentionKernels, HeadOptions
from bulkhead_kernels.operands import (
    Allocate,
    Batch,
    KVCache,
    Norm,
)


class CudaAttentionOps(CudaOps, AttentionKernels):
    def kv_cache(
        self,
        blocks: int,
        block_size: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        allocate: Allocate,
    ) -> KVCache:
        if dtype != torch.float8_e4m3fn:
            require_plain(dtype, "the KV cache")
        if head_size > 512:
            raise ValueError(f"the model's heads have size {head_size} and the CUDA kernels take up to 512")
        keys, values = (allocate((blocks, kv_heads, block_size, head_size), dtype) for _ in range(2))
        return KVCache(keys, values, block_size, kv_heads, head_size)

    def rope_and_store(
        self,
        qkv: Tensor,
        cache: KVCache,
        batch: Batch,
        rope: Tensor | None,
        head_norms: tuple[Norm, Norm] | None = None,
        options: HeadOptions = USUAL_HEADS,
    ) -> None:
        rope_and_store(self.chip, qkv, cache, batch, rope, head_norms, options)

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
        scoring = (scale, window, soft_cap, chunked, sinks, last_seen)
        attention.attention(self.chip, out, queries, cache, batch, *scoring)

    def sum_squares(self, out: Tensor, x: Tensor, factor: float) -> None:
        split_norm.sum_squares(self.chip, out, x, factor)

    def finish_norm(self, x: Tensor, mean_squares: Tensor, norm: Norm) -> None:
        split_norm.finish_norm(self.chip, x, mean_squares, norm)
