"""Causal attention over a paged cache."""

from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from bulkhead.ipc.cache_spec import CacheSpec, ChunkedAttentionSpec, FullAttentionSpec, SlidingWindowSpec
from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import ForwardContext, LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from bulkhead.models.layers.norm import RMSNorm
from bulkhead.models.layers.rope import Rope
from bulkhead.models.parallel import scaled
from bulkhead_kernels.interface.attention import HeadOptions
from bulkhead_kernels.operands import Norm

A = TypeVar("A", bound="Attention")


class TokenMixer(Layer):
    """The part of a block in which tokens see earlier ones: attention, or a layer that takes its place."""

    def __call__(self, x: Hidden, rope: Rope | None = None) -> Hidden:
        raise NotImplementedError


@dataclass(kw_only=True)
class Attention(TokenMixer):
    """Multi-head or grouped-query attention. Ranks split its heads."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    """How many positions a token sees, its own included; 0 for all."""
    chunked: bool = False
    """The window does not slide: a token sees the positions since its last multiple."""
    sees_whole_images: bool = False
    """An image's tokens also see its later ones."""
    soft_cap: float = 0.0
    sinks: str | None = None
    """The tensor with a learned score for each head, which joins every softmax and has no value."""
    interleaved_rope: bool = False
    """RoPE turns neighbouring elements of a head against each other, and not its two halves."""
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None
    """Both or neither. They apply to each head, before RoPE."""

    qkv_modules: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three, or one that holds all three in this order."""
    out_module: str = "self_attn.o_proj"
    qkv_bias: bool = False
    out_bias: bool = False
    transposed: bool = False

    def __post_init__(self) -> None:
        self._check_norms()
        self.qkv = self._projection()
        self.out = RowParallelLinear(
            (self.out_module,),
            self.heads * self.head_size,
            (self.hidden_size,),
            bias=self.out_bias,
            transposed=self.transposed,
        )

    def as_variant(self, kind: type[A], **changes: Any) -> A:
        """A subclass with the same fields, and these."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(self)} | changes)

    def _check_norms(self) -> None:
        for norm in (self.q_norm, self.k_norm):
            if norm and norm.size != self.head_size:
                raise ValueError(f"{norm.module} applies to each head, so its size must be {self.head_size}")

    def _sections(self, heads: range, kv_heads: range) -> tuple[range, ...]:
        """Where these heads lie in each section of the projection's output."""
        keys = scaled(kv_heads, self.head_size)
        return scaled(heads, self.head_size), keys, keys

    def _projection(self) -> ColumnParallelLinear:
        sections = tuple(map(len, self._sections(range(self.heads), range(self.kv_heads))))
        return ColumnParallelLinear(
            self.qkv_modules,
            self.hidden_size,
            sections,
            bias=self.qkv_bias,
            transposed=self.transposed,
            buffer="expanded",
        )

    def split_limits(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    def load(self, context: LoadContext) -> None:
        heads, kv_heads = context.shard.heads(self.heads, self.kv_heads)
        self.qkv.load(context, self._sections(heads, kv_heads))
        self.out.load(context, scaled(heads, self.head_size))
        self._head_norms = self._load_norms(context)
        self._options = HeadOptions(interleaved=self.interleaved_rope)
        self._sinks = None
        if self.sinks:
            name, mine = context.scope + self.sinks, slice(heads.start, heads.stop)
            self._sinks = context.weights.parameter(name, (self.heads,), lambda whole: whole[mine])
        self._attended = context.add_buffer("inner", len(heads) * self.head_size)
        self._load_cache(context, len(kv_heads))

    def _load_norms(self, context: LoadContext) -> tuple[Norm, Norm] | None:
        if not (self.q_norm and self.k_norm):
            return None
        self.q_norm.load(context)
        self.k_norm.load(context)
        return self.q_norm.weights, self.k_norm.weights

    def _load_cache(self, context: LoadContext, kv_heads: int) -> None:
        self._cache = context.add_cache(self._cache_spec(kv_heads))
        self.kv_scales = self._load_kv_scales(context)

    def _load_kv_scales(self, context: LoadContext) -> Tensor | None:
        return context.weights.kv_scales(
            [context.scope + module for module in self.qkv_modules], self.kv_heads
        )

    def _cache_spec(self, kv_heads: int) -> CacheSpec:
        if not self.window:
            return FullAttentionSpec(kv_heads, self.head_size)
        kind = ChunkedAttentionSpec if self.chunked else SlidingWindowSpec
        return kind(kv_heads, self.head_size, self.window)

    def __call__(self, x: Hidden, rope: Rope | None = None) -> Hidden:
        return self.out(self._attend(x.context, self.qkv(x).tensor, rope))

    def _attend(self, context: ForwardContext, qkv: Tensor, rope: Rope | None) -> Hidden:
        cache, batch = context.caches[self._cache], context.batch.cache_batches[self._cache]
        if self.kv_scales is not None and cache.keys.dtype == torch.float8_e4m3fn:
            cache = replace(cache, scales=self.kv_scales)
        angles, rope_rows = rope.angles_and_rows(context) if rope else (None, None)
        options = self._head_options(context)
        if rope_rows is not None:
            options = replace(options, rope_rows=rope_rows)
        context.kernels.rope_and_store(qkv, cache, batch, angles, self._head_norms, options)
        attended, queries = Hidden(context, self._attended), qkv[:, : self._attended.width]
        scoring = (self.scale, self.window, self.soft_cap, self.chunked, self._sinks)
        images = context.batch.images if self.sees_whole_images else None
        last_seen = images.last_seen if images else None
        context.kernels.attention(attended.tensor, queries, cache, batch, *scoring, last_seen)
        self._done(context)
        return attended

    def _head_options(self, context: ForwardContext) -> HeadOptions:
        return self._options

    def _done(self, context: ForwardContext) -> None:
        context.done_with_cache(self._cache)
