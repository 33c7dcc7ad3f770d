"""Known answers for `rope_and_store` and the `attention` after it, since only that can read a cache.

A step keeps the sizes of the model's call, and gets sequences of uneven lengths. Their contexts are made
of blocks from one pool. The reference computes a few tokens of a few sequences.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from itertools import accumulate, cycle
from typing import Any

import torch
from torch import Tensor

from bulkhead_kernels.checks.cases.attention import seeing_ahead
from bulkhead_kernels.checks.known_answers.calls import Call, layout
from bulkhead_kernels.checks.known_answers.check import Check, Errors, Probe, Subject
from bulkhead_kernels.checks.known_answers.periodic import WEIGHT_PERIOD, repeat_into, worst_error
from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.interface.attention import HeadOptions
from bulkhead_kernels.operands import Batch, KVCache, Norm
from bulkhead_kernels.reference import ReferenceKernels

_CONTEXTS = (0, 331, 15, 16, 77, 600, 128)
_STORED_TOKENS = 200
"""Of one sequence, by the reference. Attention is causal, so the later ones do not matter to these."""
_COMPARED_TOKENS = 4
_IMAGE_TOKENS = 40
"""It divides `_STORED_TOKENS`, so that no stored token sees a later one."""


def _counts(batch: Batch, max_model_len: int) -> list[int]:
    """Tokens of each sequence, within the batch's bounds: decodes, a few drafts, and then prompts."""
    tokens, longest = len(batch.positions), min(batch.longest, max_model_len)
    sequences = min(len(batch.starts) - 1, max(-(-tokens // longest), 1 + tokens // 3))
    counts, left = [], tokens - sequences
    for _ in range(sequences):
        counts.append(1 + min(left, longest - 1))
        left -= counts[-1] - 1
    if len(counts) > 2 and counts[-2] == 1 and counts[0] > 4:
        counts[-2], counts[0] = 3, counts[0] - 2
    return counts[::-1]


def _batch(spans: list[tuple[int, range]], tables: Tensor, like: Batch) -> Batch:
    """On the host, from each sequence's row and positions."""
    positions = torch.tensor([position for _, span in spans for position in span], dtype=torch.int32)
    rows = torch.tensor([row for row, span in spans for _ in span], dtype=torch.int32)
    counts = [len(span) for _, span in spans]
    starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
    return Batch(positions, rows, tables, starts, max(counts), like.table_mask)


def _bytes(cache: KVCache) -> tuple[Tensor, Tensor]:
    return cache.keys.view(torch.uint8), cache.values.view(torch.uint8)


def _keys_and_values(store: Call, tokens: int, seed: int) -> Tensor:
    qkv, cache, options = (store.arguments[name] for name in ("qkv", "cache", "options"))
    width = (1 if options.parts == "qk" else 2) * cache.kv_heads * cache.head_size
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed)).to(qkv.dtype)


class _Side:
    """One kernel set, with a layer's constants and the pool of contexts in its own memory and layout."""

    def __init__(self, kernels: Kernels, store: Call, pool_blocks: int) -> None:
        self.kernels, self._like = kernels, store.arguments["cache"]
        random = torch.Generator().manual_seed(3)
        rope, norms, options = (store.arguments[name] for name in ("rope", "head_norms", "options"))
        self._rope = None if rope is None else rope.to(kernels.device)

        def near_one(like: Tensor) -> Tensor:
            return (1 + torch.randn(like.shape, generator=random) / 4).to(kernels.device)

        def with_gain(norm: Norm) -> Norm:
            return replace(norm, weight=near_one(norm.weight))

        self._norms = norms and tuple(map(with_gain, norms))
        self._options = replace(
            options,
            value_norm=options.value_norm and with_gain(options.value_norm),
            query_scales=None if options.query_scales is None else near_one(options.query_scales),
        )
        self._scales = None if self._like.scales is None else torch.tensor([1 / 8, 1 / 32]).to(kernels.device)
        self.pool = self._empty(pool_blocks)

    def _empty(self, blocks: int) -> KVCache:
        def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            # Blocks lie as far apart as the model's, with NaN between them.
            size = math.prod(shape[1:]) * dtype.itemsize
            stride = max(size, like.keys.stride(0) * dtype.itemsize)
            pages = torch.full((shape[0], stride), 0xFF, dtype=torch.uint8, device=self.kernels.device)
            return pages[:, :size].view(dtype).view(shape)

        like = self._like
        sizes = (blocks, like.block_size, like.kv_heads, like.head_size)
        return replace(self.kernels.kv_cache(*sizes, like.keys.dtype, allocate), scales=self._scales)

    def fill(self, cache: KVCache, keys_and_values: Tensor, query_width: int, batch: Batch) -> None:
        """Store these as the layer does, or as the one whose cache it reads. Both are on the host."""
        tokens, width = keys_and_values.shape
        qkv = torch.zeros(tokens, query_width + width, dtype=self.kernels.dtype, device=self.kernels.device)
        qkv[:, query_width:].copy_(keys_and_values)
        moved: list[Any] = [t.to(qkv.device) if isinstance(t, Tensor) else t for t in vars(batch).values()]
        options = replace(self._options, parts="qkv") if self._options.parts == "q" else self._options
        self._store(qkv, cache, Batch(*moved), options)

    def _store(self, qkv: Tensor, cache: KVCache, batch: Batch, options: HeadOptions) -> None:
        if options.rope_rows is not None and self._rope is not None:
            options = replace(options, rope_rows=(batch.positions + 5) % len(self._rope))
        self.kernels.rope_and_store(qkv, cache, batch, self._rope, self._norms, options)

    def cache(self, blocks: int, begun: list[int]) -> KVCache:
        """The pool, then blocks of NaN. Those that a context has `begun` get a block of the pool."""
        cache, copies = self._empty(blocks), torch.tensor(begun).to(self.kernels.device)
        for tensor, pool in zip(_bytes(cache), _bytes(self.pool), strict=True):
            tensor[: len(pool)].copy_(pool)
            tensor[len(pool) :].fill_(0xFF)
            tensor.index_copy_(0, copies, pool.index_select(0, copies % len(pool)))
        return cache

    def store(self, qkv: Tensor, cache: KVCache, batch: Batch) -> None:
        self._store(qkv, cache, batch, self._options)


class AttentionCheck(Check):
    KERNELS = ("rope_and_store", "attention")

    def __init__(self, subject: Subject) -> None:
        self._kernels, self._max_model_len, self._tick = subject.kernels, subject.max_model_len, subject.tick
        self._context = min(subject.context, subject.max_model_len)
        self._sides: dict[Hashable, tuple[_Side, _Side]] = {}
        self._stores: list[Call] = []

    def probe(self, call: Call) -> Probe | None:
        if call.name == "rope_and_store":
            self._stores.append(call)
            return None
        store = self._stores.pop()
        return Probe((call.layout, store.layout), lambda: self._errors(store, call))

    def finish(self) -> None:
        assert not self._stores, "no attention read what was stored"

    def _pool_blocks(self, cache: KVCache) -> int:
        return -(-self._context // cache.block_size)

    def _prepared(self, store: Call) -> tuple[_Side, _Side]:
        qkv, cache, batch, rope, norms, options = store.arguments.values()
        if options.rope_rows is not None:
            # Both may have a row for each token, and a side makes its own rows.
            rope, options = rope[:1], replace(options, rope_rows=options.rope_rows[:1])
        key = qkv.shape[1], layout(cache), layout((rope, norms, options))
        if key not in self._sides:
            blocks, heads = (
                self._pool_blocks(cache),
                store.arguments["options"].query_heads(qkv.shape[1], cache),
            )
            span = range(min(cache.block_size, self._max_model_len))
            tables = torch.arange(blocks, dtype=torch.int32)[:, None]
            whole = _batch([(block, span) for block in range(blocks)], tables, batch)
            values = _keys_and_values(store, len(whole.rows), seed=4)
            device = _Side(self._kernels, store, blocks)
            host = _Side(ReferenceKernels(self._kernels.dtype), store, blocks)
            device.fill(device.pool, values, heads * cache.head_size, whole)
            host.fill(host.pool, values, cache.head_size, whole)
            self._sides[key] = device, host
            self._tick()
        return self._sides[key]

    def _spans(self, batch: Batch, window: int) -> list[range]:
        """The first sequence has the long context, which may double to get past a window."""
        counts = _counts(batch, self._max_model_len)
        short = (context % self._context for context in cycle(_CONTEXTS))
        past_window = window + 37 if window < 2 * self._context else 0
        contexts = [max(self._context, past_window), *(next(short) for _ in counts[1:])]
        firsts = [min(c, self._max_model_len - count) for c, count in zip(contexts, counts, strict=True)]
        return [range(first, first + count) for first, count in zip(firsts, counts, strict=True)]

    def _tables(self, spans: list[range], order: list[int], cache: KVCache, batch: Batch) -> list[Tensor]:
        """Block tables with a last row for padding, and the blocks that each row writes, given in `order`."""
        size, pool = cache.block_size, self._pool_blocks(cache)
        width = min(batch.block_tables.shape[1], -(-max(span.stop for span in spans) // size))
        random = torch.Generator().manual_seed(5)
        tables = torch.randint(pool, (len(spans) + 1, width), generator=random, dtype=torch.int32)
        written, free = [tables] * len(tables), pool
        for row in order:
            span = spans[row] if row < len(spans) else range(1)
            entries = torch.arange(span.start // size, -(-span.stop // size))
            written[row] = torch.arange(free, free + len(entries), dtype=torch.int32)
            tables[row, entries & batch.table_mask], free = written[row], free + len(entries)
        return [tables, *written]

    def _errors(self, store: Call, attend: Call) -> Errors:
        qkv, like, batch = (store.arguments[name] for name in ("qkv", "cache", "batch"))
        out, queries, _, _, scale, window, soft_cap, chunked, sinks, last_seen = attend.arguments.values()
        device, host = self._prepared(store)
        spans = self._spans(batch, window)
        sampled = sorted({0, 1 % len(spans), len(spans) // 2, len(spans) - 1})
        # The sampled rows get the first blocks, so the reference's cache can end after theirs.
        order = [*sampled, *(row for row in range(len(spans) + 1) if row not in sampled)]
        tables, *written = self._tables(spans, order, like, batch)
        step = _batch(list(enumerate(spans)), tables, batch)
        self._write(batch, step)
        period = torch.randn(WEIGHT_PERIOD, qkv.shape[1], generator=torch.Generator().manual_seed(6))
        # Scores spread by 1.5: enough for one key to matter, and too little to magnify their rounding.
        period[:, : queries.shape[1]] *= 1.5 / (scale * math.sqrt(like.head_size))
        period = period.to(qkv.dtype)

        repeat_into(qkv, period.to(qkv.device))
        out.fill_(math.nan)
        cache = device.cache(int(written[-1][-1]) + 1, [int(blocks[0]) for blocks in written])
        shared = None
        if store.arguments["options"].parts == "q":
            shared = _keys_and_values(store, len(step.rows), seed=7)
            device.fill(cache, shared, queries.shape[1], step)
        if sinks is not None:
            # Each is worth between one key and a thousand.
            sinks = 1 + 7 * torch.rand(len(sinks), generator=torch.Generator().manual_seed(8))
        ahead = None
        if last_seen is not None:
            ahead = torch.tensor(seeing_ahead(spans, _IMAGE_TOKENS), dtype=torch.int32)
            last_seen = torch.nn.functional.pad(ahead, (0, len(last_seen) - len(ahead))).to(qkv.device)
        device.store(qkv, cache, batch)
        attend.run(cache=cache, sinks=None if sinks is None else sinks.to(qkv.device), last_seen=last_seen)

        def tokens(parts: list[tuple[int, range]]) -> list[int]:
            starts = step.starts.tolist()
            return [starts[row] + at - spans[row].start for row, span in parts for at in span]

        stored = [(row, spans[row][:_STORED_TOKENS]) for row in sampled]
        compared = [(row, span[-_COMPARED_TOKENS:]) for row, span in stored]
        cache = host.cache(int(written[sampled[-1]][-1]) + 1, [int(written[row][0]) for row in sampled])
        rotated = period[torch.tensor(tokens(stored)) % WEIGHT_PERIOD]
        if shared is not None:
            host.fill(cache, shared[tokens(stored)], like.head_size, _batch(stored, tables, batch))
        host.store(rotated, cache, _batch(stored, tables, batch))
        rotated = rotated[list(map(tokens(stored).index, tokens(compared))), : queries.shape[1]]
        attended = torch.empty_like(rotated)
        scoring = (
            scale,
            window,
            soft_cap,
            chunked,
            sinks,
            None if ahead is None else ahead[tokens(compared)],
        )
        host.kernels.attention(attended, rotated, cache, _batch(compared, tables, batch), *scoring)

        index = torch.tensor(tokens(compared)).to(qkv.device)
        for name, got, expected, dtype in (
            ("the queries after rope_and_store", queries, rotated, qkv.dtype),
            ("out", out, attended, min(qkv.dtype, like.keys.dtype, key=lambda dtype: dtype.itemsize)),
        ):
            heads = (
                rows.view(len(index), -1, like.head_size) for rows in (got[index].cpu(), expected.float())
            )
            yield name, worst_error(*heads), dtype
        if not out[: len(step.rows)].isfinite().all():
            yield "out", math.inf, out.dtype

    @staticmethod
    def _write(batch: Batch, step: Batch) -> None:
        """What `step` leaves over of `batch` is padding and empty sequences."""
        sequences, width = len(step.starts) - 1, step.block_tables.shape[1]
        batch.block_tables[: sequences + 1, :width].copy_(step.block_tables)
        for target, values, rest in (
            (batch.positions, step.positions, 0),
            (batch.rows, step.rows, sequences),
            (batch.starts, step.starts, len(step.rows)),
        ):
            target.copy_(torch.nn.functional.pad(values, (0, len(target) - len(values)), value=rest))
