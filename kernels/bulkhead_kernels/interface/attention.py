"""Kernels for attention over a paged cache of keys and values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from bulkhead_kernels.operands import (
    Allocate,
    Batch,
    KVCache,
    Norm,
)


@dataclass(frozen=True)
class HeadOptions:
    """What only some models need of `rope_and_store`."""

    parts: Literal["qkv", "qk", "q"] = "qkv"
    """What a row holds. With "qk" the keys, as they come, are the values too. With "q" nothing is stored."""
    interleaved: bool = False
    """RoPE turns element 2i of a head against element 2i + 1."""
    value_norm: Norm | None = None
    """An RMS norm of each value head."""
    query_scales: Tensor | None = None
    """Float32 [positions, 1]: a factor for the queries at each position."""
    rope_rows: Tensor | None = None
    """Int32 [tokens]: each token's row of `rope`, where that is not its position, as under M-RoPE."""

    def query_heads(self, width: int, cache: KVCache) -> int:
        """How many a row of this `width` holds."""
        return width // cache.head_size - (len(self.parts) - 1) * cache.kv_heads


USUAL_HEADS = HeadOptions()


class AttentionKernels(ABC):
    @abstractmethod
    def kv_cache(
        self,
        blocks: int,
        block_size: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        allocate: Allocate,
    ) -> KVCache:
        """Lay out one layer's cache, without touching its memory. Its size is proportional to `blocks`."""

    @abstractmethod
    def rope_and_store(
        self,
        qkv: Tensor,
        cache: KVCache,
        batch: Batch,
        rope: Tensor | None,
        head_norms: tuple[Norm, Norm] | None = None,
        options: HeadOptions = USUAL_HEADS,
    ) -> None:
        """Finish the queries in place, and write keys and values to the cache.

        `qkv` is [queries | keys | values]; only its queries have a meaning afterwards. Each query head
        and key head gets its RMS norm from `head_norms`, then its rotation. `rope` is float32
        [positions, rotated], cosines and then sines; it turns element i of a head against element
        i + rotated / 2 and leaves those from `rotated` on alone. With an fp8 cache, queries and keys then
        pass through the transform of `fp8_cache.py`.
        """

    @abstractmethod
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
        """Causal attention over the cache, which already holds this step's keys and values.

        Adjacent query heads share a KV head. With a `window`, a token sees that many positions, its
        own included, or if `chunked` those since the last multiple of `window`. With a `soft_cap` c, a
        scaled score s becomes c * tanh(s / c). `sinks` is float32, with one more score for each query head:
        it joins every softmax as it is, and has a value of zero.

        Int32 `last_seen` lets tokens see ahead, as those of one image do: it has the last position that each
        sees. That is its own or a later one of this step, and never decreases within a sequence.
        """

    @abstractmethod
    def sum_squares(self, out: Tensor, x: Tensor, factor: float) -> None:
        """Each row's sum of squares times `factor`, in float32 [tokens, 1].

        With `finish_norm`, it is an RMS norm over heads that lie on several ranks.
        """

    @abstractmethod
    def finish_norm(self, x: Tensor, mean_squares: Tensor, norm: Norm) -> None:
        """An RMS norm in place, by the float32 [tokens, 1] `mean_squares` of rows that `x` is a part of."""
