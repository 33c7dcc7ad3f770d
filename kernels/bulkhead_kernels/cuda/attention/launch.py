"""Tiles, grids and scratch memory, from the sizes of the batch's tensors and whether it only decodes."""

from functools import cache as remembered

import torch
from torch import Tensor

from bulkhead_kernels.cuda.attention.attend import _attend
from bulkhead_kernels.cuda.attention.merge import NOTE, TAIL, _merge
from bulkhead_kernels.cuda.chip import Chip, cdiv, padded
from bulkhead_kernels.operands import Batch, KVCache

_FEW_PAIRS = 32
"""A sequence with no more gets narrow tiles. With four heads to a group, that is seven draft tokens."""


@remembered
def _tiling(chip: Chip, pairs: int | None, across: int, item_bytes: int, fp8: bool) -> dict[str, int]:
    """For narrow tiles of so many `pairs`, or wide ones. A span is the positions read at a time.

    The block table is read one stage ahead of the cache, so five stages keep two spans in flight.
    """
    if chip.interpreted:
        return {"pairs": pairs or 128, "span": 128}
    if item_bytes == 4:  # No matrix instruction is exact in float32, and unrolled products must stay small.
        warps, stages = (4, 3) if across <= 256 else (8, 1)
        return {"pairs": 16, "span": 32 if across <= 128 else 16, "num_warps": warps, "num_stages": stages}
    if across > 256:
        return _tiling_of_wide_heads(chip, pairs, fp8)
    span = 64 if across <= 128 else 32
    if pairs:
        registers = 168 if pairs == 16 else 255  # For `resident_programs`.
        return {"pairs": pairs, "span": span, "num_warps": 4, "num_stages": 5, "maxnreg": registers}
    warps = 8 if across <= 128 else 4
    return {"pairs": 16 * warps, "span": span, "num_warps": warps, "num_stages": 5 if chip.roomy else 3}


def _tiling_of_wide_heads(chip: Chip, pairs: int | None, fp8: bool) -> dict[str, int]:
    """With heads of 512, the sums of 64 pairs take half of a processor's registers.

    That leaves too few to convert an fp8 cache.
    """
    if pairs:
        return {"pairs": pairs, "span": 16, "num_warps": pairs // 4, "num_stages": 5}
    return {"pairs": 64 if chip.roomy and not fp8 else 32, "span": 32, "num_warps": 8, "num_stages": 3}


def resident_programs(chip: Chip, pairs: int, across: int) -> int:
    """The narrow programs that a processor holds at once. A second wave of them would run half empty."""
    most, kilobytes = (3, 75) if pairs == 16 else (2, 81)
    if across > 256:
        most, kilobytes = (2, 82) if pairs == 16 else (1, 99)
    return max(1, min(most, chip.shared_bytes // (kilobytes * 1024)))


def attention(
    chip: Chip,
    out: Tensor,
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    window: int,
    soft_cap: float,
    chunked: bool,
    sinks: Tensor | None,
    last_seen: Tensor | None,
) -> None:
    tokens, width = queries.shape
    kv_heads, keys, values = cache.kv_heads, cache.keys, cache.values
    group = width // cache.head_size // kv_heads
    across = max(padded(cache.head_size), 16)
    item_bytes = max(queries.element_size(), keys.element_size())
    if fp8 := keys.dtype == torch.float8_e4m3fn:  # sm_80 has no such type.
        keys, values = keys.view(torch.int8), values.view(torch.int8)
    decoding = batch.longest == 1
    narrow_tiling = _tiling(chip, 16 if decoding and group <= 16 else _FEW_PAIRS, across, item_bytes, fp8)
    wide_tiling = _tiling(chip, None, across, item_bytes, fp8)

    # Programs, slots and rows are counted for one KV head. The narrow launch has the first slots.
    resident = resident_programs(chip, narrow_tiling["pairs"], across)
    narrow_programs = max(1, resident * chip.processors // kv_heads)
    two_waves = max(1, 2 * chip.processors // kv_heads)
    narrow_slots, wide_slots = 2 * narrow_programs, 0 if decoding else 2 * two_waves
    narrow_rows = narrow_slots * narrow_tiling["pairs"]
    rows = narrow_rows + wide_slots * wide_tiling["pairs"]
    partials = out.new_empty((rows * kv_heads, across + TAIL.value), dtype=torch.float32)
    notes = out.new_empty(((narrow_slots + wide_slots) * kv_heads, NOTE.value), dtype=torch.int32)
    heads = {"group": group, "kv_heads": kv_heads, "head_size": cache.head_size, "across": across}

    def attend(wide: bool, programs: int, slots: int, first_slot: int, first_row: int) -> None:
        chip.launch(
            _attend, (programs * kv_heads,),
            out, partials, notes, queries, keys, values, cache.scales, sinks, last_seen,
            batch.positions, batch.rows, batch.block_tables, batch.starts,
            out.stride(0), queries.stride(0), batch.block_tables.stride(0), batch.table_mask,
            batch.starts.shape[0] - 1, slots, first_slot, first_row * kv_heads,
            window or None, float(scale), float(soft_cap) or None,
            wide=wide, few=max(1, _FEW_PAIRS // group), e4m3=chip.capability >= 89, aligned=chunked,
            block_size=cache.block_size, block_stride=keys.stride(0),
            **heads, **(wide_tiling if wide else narrow_tiling),
        )  # fmt: skip

    if not decoding:
        # An idle wide program still takes a whole processor, so the grid leaves out the part-filled
        # tile that each sequence may have, and programs go round again for those.
        tiles = cdiv(tokens * group, wide_tiling["pairs"])
        attend(True, cdiv(tiles, two_waves) * two_waves, wide_slots, narrow_slots, narrow_rows)
    attend(False, narrow_programs, narrow_slots, 0, 0)
    deep, down = (2, 128) if chip.interpreted else (min(16, 2048 // across), 4)
    chip.launch(_merge, (len(notes),), out, partials, notes, out.stride(0), deep=deep, down=down, **heads)
