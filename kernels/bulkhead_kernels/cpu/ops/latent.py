"""The CPU set's kernels for attention over a paged cache of latent vectors, and its sparse indexer."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import indexer, latent, panels
from bulkhead_kernels.cpu.context_parts import TASKS_PER_THREAD
from bulkhead_kernels.cpu.ops.base import CpuOps, norm_arguments
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.interface.latent import LatentKernels
from bulkhead_kernels.operands import PLAIN_DTYPES, Batch, KVCache, Matrix, Norm


def _places(batch: Batch, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    expect((tokens,), batch.positions, batch.rows, dtype=torch.int32)
    expect(batch.block_tables.shape, batch.block_tables, dtype=torch.int32)
    return batch.positions, batch.rows, batch.block_tables


def _tensors(cache: KVCache) -> tuple[Tensor, Tensor, Tensor | None]:
    expect((2,), cache.scales)
    return cache.keys, cache.values, cache.scales


def _sizes(cache: KVCache) -> dict[str, int]:
    return {"block_size": cache.block_size, "key_size": cache.head_size}


class CpuLatentOps(CpuOps, LatentKernels):
    def linear_by_head(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        spec, tokens = matrix.spec, len(x)
        if spec.encoding not in PLAIN_DTYPES:
            raise ValueError(f"a product by head takes a plain matrix, not {spec.encoding}")
        head_stride = max(x.shape[1] // spec.stack, spec.inputs)
        expect((tokens, spec.stack * spec.outputs), out)
        expect((tokens, spec.stack * head_stride), x)
        arguments = (out, x, spec.stack, head_stride, *panels.arguments(matrix))
        self._launch(latent.linear_by_head, tokens, *arguments, encoding=spec.encoding)

    def rotate_and_store_latent(
        self,
        queries: Tensor,
        keys: Tensor,
        cache: KVCache,
        batch: Batch,
        rope: Tensor,
        interleaved: bool,
        latents: Tensor | None = None,
        norm: Norm | None = None,
    ) -> None:
        tokens, heads, _ = queries.shape
        expect((tokens, heads, cache.head_size), queries)
        expect((tokens, cache.head_size), keys)
        expect((tokens, cache.values.shape[2]), latents)
        expect((len(rope), min(rope.shape[1], cache.head_size) & -2), rope)
        self._launch(
            latent.rotate_and_store, tokens, queries, queries.stride(1), heads, keys, latents,
            *norm_arguments(norm, cache.values.shape[2]), rope, *_tensors(cache),
            *_places(batch, tokens), **_sizes(cache),
            latent_size=0 if latents is None or norm is None else latents.shape[1],
            rotated=rope.shape[1], interleaved=interleaved,
        )  # fmt: skip

    def latent_attention(
        self,
        out: Tensor,
        absorbed: Tensor,
        rotated: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        selection: Tensor | None = None,
    ) -> None:
        (tokens, heads, _), latent_size = rotated.shape, cache.values.shape[2]
        top_k = 0 if selection is None else selection.shape[1]
        expect((tokens, heads * latent_size), out, absorbed)
        expect((tokens, heads, cache.head_size), rotated)
        expect((tokens, top_k), selection, dtype=torch.int32)
        jobs, width = TASKS_PER_THREAD * self.threads, latent.head_lanes(heads, self._target)
        finished = torch.zeros(jobs, dtype=torch.int64, device="cpu")
        slots = self._buffer("attention parts", jobs, latent.slot_size(latent_size, width))
        self._launch(
            latent.attention, tokens, out, absorbed, rotated, rotated.stride(1), float(scale),
            selection, top_k, *_tensors(cache), *_places(batch, tokens), finished, slots, **_sizes(cache),
            latent_size=latent_size, heads=heads, sparse=selection is not None,
        )  # fmt: skip

    def select_positions(
        self, selection: Tensor, queries: Tensor, weights: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        (tokens, heads, _), top_k = queries.shape, selection.shape[1]
        expect((tokens, top_k), selection, dtype=torch.int32)
        expect((tokens, heads, cache.head_size), queries)
        expect((tokens, heads), weights)
        longest = batch.block_tables.shape[1] * cache.block_size
        ranks = self._buffer("ranks", self.threads, longest + latent.TILE, dtype=torch.int32)
        self._launch(
            indexer.select_positions, tokens, selection, top_k, queries, queries.stride(1), weights, ranks,
            cache.keys, *_places(batch, tokens), **_sizes(cache), heads=heads,
        )  # fmt: skip
