"""Cases for RoPE, the cache write and attention."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bulkhead_kernels.checks.trial import Case, Trial, freed_behind_window
from bulkhead_kernels.interface.attention import USUAL_HEADS, HeadOptions
from bulkhead_kernels.operands import Batch, KVCache

_MIXED = (range(37, 38), range(0, 70), range(150, 169), range(0, 1), range(16, 18), range(47, 48))
_DECODE = (range(0, 1), range(15, 16), range(16, 17), range(300, 301))
_DRAFTS = (range(700, 705), range(126, 134), range(9, 10), range(255, 257))
_CHUNKS = (range(20), range(40, 41), range(1700, 1720), range(1100, 1112))


def _in_a_graph(batch: Batch, padding: int) -> Batch:
    """With `padding` tokens in no sequence, as many empty sequences, and only a bound on the longest."""
    positions, rows, starts = batch.positions, batch.rows, batch.starts
    return replace(
        batch,
        positions=torch.cat([positions, positions.new_zeros(padding)]),
        rows=torch.cat([rows, rows.new_zeros(padding)]),
        starts=torch.cat([starts, starts[-1:].expand(padding)]),
        longest=len(positions) + padding,
    )


def _among_others(trial: Trial, cache: KVCache) -> tuple[KVCache, list[Tensor]]:
    """The same stale cache in pages that also hold other layers, and the bytes of those."""
    size = cache.keys[0].numel() * cache.keys.element_size()
    pages = trial.allocate((2, len(cache.keys), 2 * size + 256), torch.uint8).fill_(0xFF)
    keys, values = (
        mine.view(like.dtype).view(like.shape)
        for mine, like in zip(pages[..., -size:], (cache.keys, cache.values), strict=True)
    )
    return replace(cache, keys=keys, values=values), [pages[..., :-size]]


def seeing_ahead(spans: Sequence[range], run: int) -> list[int]:
    """A `last_seen` in which each sequence's tokens see each other in runs of this length."""
    return [min(at - (at - s.start) % run + run, s.stop) - 1 for s in spans for at in s]


def _attention(
    trial: Trial,
    spans: Sequence[range] = _MIXED,
    heads: int = 6,
    kv_heads: int = 2,
    head_size: int = 64,
    block_size: int = 16,
    rotated: int | None = None,
    normed: bool = False,
    window: int = 0,
    soft_cap: float = 0.0,
    padding: int = 0,
    fp8: bool = False,
    scales: Sequence[float] = (),
    strided: bool = False,
    chunked: bool = False,
    sinks: bool = False,
    options: HeadOptions = USUAL_HEADS,
    normed_values: bool = False,
    scaled_queries: bool = False,
    image_tokens: int = 0,
) -> list[Tensor]:
    """The layout of a cache is private, so attention is also what checks the keys and values in it."""
    if fp8:
        # Keys that were rotated differ in the last bit between kernel sets, and might round apart.
        trial.storage, rotated = torch.float8_e4m3fn, 0
    tables, blocks = trial.scattered_tables([span.stop for span in spans], block_size)
    cache = trial.stale_cache(blocks, block_size, kv_heads, head_size)
    cache, other_layers = _among_others(trial, cache) if strided else (cache, [])
    if scales:
        cache = replace(cache, scales=trial.put(scales, torch.float32))
    angles = 3 * trial.normal(
        max(span.stop for span in spans), (head_size if rotated is None else rotated) // 2
    )
    rope = None if rotated == 0 else trial.put(torch.cat([angles.cos(), angles.sin()], 1), torch.float32)
    norms = (trial.norm(head_size), trial.norm(head_size)) if normed else None
    if normed_values:
        options = replace(options, value_norm=trial.norm(head_size))
    if scaled_queries:
        options = replace(
            options, query_scales=trial.put(1 + trial.normal(len(angles), 1) / 4, torch.float32)
        )
    for step in ([range(span.start) for span in spans], spans):
        if any(step):
            batch = trial.batch(tables, step)
            if window and step is spans:
                batch = freed_behind_window(batch, spans, block_size, window)
            if options.parts == "q":
                shared = trial.rows(len(batch.positions), 3 * kv_heads * head_size)
                trial.kernels.rope_and_store(shared, cache, batch, rope, norms)
            qkv = trial.rows(len(batch.positions), (heads + (len(options.parts) - 1) * kv_heads) * head_size)
            trial.kernels.rope_and_store(qkv, cache, batch, rope, norms, options)
    tokens, queries = len(qkv), qkv[:, : heads * head_size]
    if padding:
        batch, queries = _in_a_graph(batch, padding), trial.blank(tokens + padding, heads * head_size)
        queries[:tokens] = qkv[:, : heads * head_size]
    out = trial.blank(*queries.shape)
    # Some outweigh a long context, and some not even one key.
    scores = trial.put(3 + 4 * trial.normal(heads), torch.float32) if sinks else None
    scale = 1.5 / math.sqrt(head_size)
    last_seen = trial.put(seeing_ahead(spans, image_tokens), torch.int32) if image_tokens else None
    trial.kernels.attention(out, queries, cache, batch, scale, window, soft_cap, chunked, scores, last_seen)
    return [each[:tokens].unflatten(1, (heads, -1)) for each in (queries, out)] + other_layers


def _split_norm(trial: Trial) -> list[Tensor]:
    x, sums = trial.rows(9, 1100, spread=3.0), trial.put(torch.ones(9, 2), torch.float32)
    trial.kernels.sum_squares(sums[:, 1:], x, 1 / 3000)
    trial.kernels.finish_norm(x, sums[:, 1:], trial.norm(1100))
    return [sums, x]


CASES: dict[str, Case] = {
    "split-norm": _split_norm,
    "attention-mixed": _attention,
    "attention-decode": partial(_attention, spans=_DECODE, heads=8, head_size=128),
    "attention-one-long-context": partial(_attention, spans=[range(1100, 1101)], heads=7, kv_heads=1),
    "attention-chunk-of-a-long-prompt": partial(_attention, spans=[range(600, 605)], heads=3, kv_heads=1),
    "attention-long-prompt-beside-decodes": partial(_attention, spans=[*_DECODE, range(700)], heads=10),
    "attention-many-sequences": partial(
        _attention, spans=[range(n % 5, n % 5 + 1 + (n % 50 == 9)) for n in range(270)], heads=2, kv_heads=1
    ),
    "attention-group-of-35": partial(_attention, spans=_DECODE, heads=35, kv_heads=1, head_size=16),
    "attention-ungrouped-unrotated": partial(_attention, heads=3, kv_heads=3, rotated=0, block_size=48),
    "attention-size80-partly-rotated": partial(_attention, head_size=80, rotated=20, block_size=32),
    "attention-size96-window": partial(_attention, head_size=96, window=21),
    "attention-images-window": partial(
        _attention, spans=[*_MIXED[2:], range(50, 250)], heads=2, window=90, image_tokens=150
    ),
    "attention-decode-window": partial(_attention, spans=_DECODE, window=16),
    "attention-size256-capped-normed": partial(_attention, heads=2, head_size=256, soft_cap=2.0, normed=True),
    "attention-graph-of-drafts": partial(_attention, spans=_DRAFTS, heads=4, kv_heads=1, padding=5),
    "attention-graph-of-chunks": partial(_attention, spans=_CHUNKS, heads=7, kv_heads=1, padding=1),
    "attention-graph-long-window": partial(
        _attention, spans=(*_CHUNKS[2:], _DRAFTS[0]), heads=4, kv_heads=1, window=1030, padding=3
    ),
    "attention-fp8-decode": partial(_attention, spans=_DECODE, heads=8, head_size=128, fp8=True),
    "attention-fp8-scaled-window-capped": partial(
        _attention, head_size=80, window=100, soft_cap=3.0, fp8=True, scales=(0.005, 3.0)
    ),
    "attention-strided-sinks-window": partial(_attention, strided=True, sinks=True, window=21),
    "attention-sinks-in-pieces": partial(
        _attention, spans=_CHUNKS, heads=4, kv_heads=1, head_size=16, sinks=True
    ),
    "attention-chunked-interleaved": partial(
        _attention, window=40, chunked=True, rotated=48, normed=True, options=HeadOptions(interleaved=True)
    ),
    "attention-chunked-in-pieces": partial(
        _attention,
        spans=[range(1190, 1250), range(1197, 1202)],
        heads=4,
        kv_heads=1,
        head_size=16,
        window=1200,
        chunked=True,
    ),
    "attention-size512-keys-as-values": partial(
        _attention,
        spans=_MIXED[2:],
        heads=4,
        head_size=512,
        normed=True,
        normed_values=True,
        options=HeadOptions("qk"),
    ),
    "attention-fp8-size512-strided": partial(
        _attention, spans=_MIXED[2:], heads=2, kv_heads=1, head_size=512, fp8=True, strided=True
    ),
    "attention-shared-cache-scaled-queries": partial(
        _attention, spans=_MIXED[2:], normed=True, scaled_queries=True, options=HeadOptions("q")
    ),
}
