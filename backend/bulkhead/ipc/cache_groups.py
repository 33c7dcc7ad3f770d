"""How layers with unlike caches share one memory.

Layers with one spec form a group, and a block holds `block_size` positions of one group. Groups differ in
their number of layers, so memory is cut into pages that divide every group's block. With 4 full and 22
windowed layers a page holds 2 layers: a full block is any 2 pages, and a windowed block any 11. Nothing is
padded, and a page that one group frees serves any other.

Where one group's heads are narrower than another's, several of its layers lie in the room of one, and its
last page may be partly empty. If no layer ever frees a position there is one group, whatever their sizes.

Pipeline stages whose layers come in different proportions each have their own pool of pages, and a block
takes pages from every pool.
"""

import math
from collections import Counter
from operator import mul
from typing import NamedTuple

from msgspec import Struct

from bulkhead.ipc.cache_spec import CacheSpec, FullAttentionSpec, keeping_everything


class CacheGroup(Struct, frozen=True):
    spec: CacheSpec
    pages: tuple[int, ...]
    """How many pages one block takes from each pool."""


class LayerSlot(NamedTuple):
    """Where one layer's keys and values lie in a block of its group."""

    group: int
    page: int
    """Which of the block's pages in the stage's pool."""
    part: int
    """Which of that page's parts. A part has room for one of the widest layers."""


class CacheLayout(NamedTuple):
    """The whole model's groups, and one stage's place in them."""

    groups: list[CacheGroup]
    """The one that keeps the most positions comes first."""
    pool: int
    layers: list[LayerSlot]


def plan_cache(specs_by_stage: list[list[CacheSpec]], stage: int, max_model_len: int) -> CacheLayout:
    stages = [[_effective(spec, max_model_len) for spec in specs] for specs in specs_by_stage]
    distinct = dict.fromkeys(spec for layers in stages for spec in layers)
    specs = sorted(distinct, key=lambda spec: _frees(spec, max_model_len))
    if not any(_frees(spec, max_model_len) for spec in specs):
        group = CacheGroup(next(iter(specs), FullAttentionSpec(0, 0)), (1,))
        return CacheLayout([group], 0, [LayerSlot(0, 0, part) for part in range(len(stages[stage]))])

    in_part = {spec: max(each.width for each in specs) // spec.width for spec in specs}
    parts_by_stage = [[-(-layers.count(spec) // in_part[spec]) for spec in specs] for layers in stages]
    # A stage may have only recurrent layers.
    pools = list(dict.fromkeys(_lowest_terms(parts) for parts in parts_by_stage if any(parts)))
    groups = [CacheGroup(spec, tuple(pool[group] for pool in pools)) for group, spec in enumerate(specs)]
    if not stages[stage]:
        return CacheLayout(groups, 0, [])

    parts = parts_by_stage[stage]
    placed: Counter[CacheSpec] = Counter()
    slots = []
    for spec in stages[stage]:
        slots.append(LayerSlot(specs.index(spec), *divmod(placed[spec] // in_part[spec], math.gcd(*parts))))
        placed[spec] += 1
    return CacheLayout(groups, pools.index(_lowest_terms(parts)), slots)


def max_blocks_held(spec: CacheSpec, length: int, step_tokens: int, block_size: int) -> int:
    """With so many of one group's blocks, a sequence of `length` that runs alone can always advance.

    A step reads from the window of its last full block on. The KV cache manager may keep two more windows:
    at the end of a shared prefix, and where the other samples of a request start.
    """
    in_step = -(-spec.max_needed(step_tokens + block_size - 1, length) // block_size) + 1
    kept = 2 * -(-spec.max_needed(1, length) // block_size)
    return min(in_step + kept, -(-length // block_size))


def blocks_for_sequence(groups: list[CacheGroup], length: int, step_tokens: int, block_size: int) -> int:
    """The same for all groups together, in blocks of all layers."""
    held = [max_blocks_held(group.spec, length, step_tokens, block_size) for group in groups]
    pools = zip(*(group.pages for group in groups), strict=True)
    return max(-(-sum(map(mul, held, pages)) // sum(pages)) for pages in pools)


def _frees(spec: CacheSpec, max_model_len: int) -> int:
    """How many positions the longest sequence no longer needs."""
    return spec.first_needed(max_model_len - 1)


def _effective(spec: CacheSpec, max_model_len: int) -> CacheSpec:
    """A window that no sequence outgrows frees nothing, and needs no group of its own."""
    return spec if _frees(spec, max_model_len) else keeping_everything(spec)


def _lowest_terms(counts: list[int]) -> tuple[int, ...]:
    divisor = math.gcd(*counts)
    return tuple(count // divisor for count in counts)
