"""How the programs of one KV head share its work.

Narrow tiles are bound by memory. Their spans are laid end to end and each program takes an equal stretch,
so it has at most two unfinished tiles, and two slots. Wide tiles are bound by arithmetic and share their
reads in the L2 cache, so they run side by side and whole, except that a context of more than two
`slots`-ths of all the work is cut into equal pieces.
"""

import triton
import triton.language as tl

from bulkhead_kernels.cuda.attention.merge import NOTE, TAIL, write_note
from bulkhead_kernels.cuda.attention.tile import sweep
from bulkhead_kernels.cuda.attention.work import locate, measure, oldest_seen
from bulkhead_kernels.cuda.chip import follow

_LEAST_PIECE = tl.constexpr(512)
"""Positions. In a shorter piece of a wide tile, the partials would rival the keys and values in size."""


@triton.jit(
    do_not_specialize=[
        "scales", "sinks", "last_seen", "positions", "rows", "tables", "starts",
        "table_stride", "table_mask", "sequences", "slots", "first_slot", "first_row", "window",
    ]
)  # fmt: skip
def _attend(
    out, partials, notes, queries, keys, values, scales, sinks, last_seen, positions, rows, tables, starts,
    out_stride, query_stride, table_stride, table_mask, sequences, slots, first_slot, first_row,
    window, scale, soft_cap,
    wide: tl.constexpr, few: tl.constexpr, e4m3: tl.constexpr, aligned: tl.constexpr,
    group: tl.constexpr, kv_heads: tl.constexpr, head_size: tl.constexpr, block_size: tl.constexpr,
    block_stride: tl.constexpr, pairs: tl.constexpr, span: tl.constexpr, across: tl.constexpr,
    chained: tl.constexpr,
):  # fmt: skip
    """Serves the sequences of more than `few` tokens if `wide`, and otherwise the rest."""
    if chained:
        follow()
    kv_head = tl.program_id(0) % kv_heads
    program = tl.program_id(0) // kv_heads
    programs = tl.num_programs(0) // kv_heads
    notes += (first_slot * kv_heads + kv_head) * NOTE
    first_row += kv_head * pairs
    step: tl.constexpr = kv_heads * pairs

    _, spans, _ = locate(
        None, starts, positions, sequences, window, aligned, None, wide, few, group, pairs, span
    )
    if wide:
        chunk = tl.maximum((spans + slots - 1) // slots, _LEAST_PIECE // span)
        _, stop, used = locate(
            None, starts, positions, sequences, window, aligned, chunk, wide, few, group, pairs, span
        )
        for unused in range(used + program, slots, programs):
            tl.store(notes + unused * kv_heads * NOTE, 0)
        unit = program
    else:
        chunk = (spans + programs - 1) // programs
        unit = program * chunk
        stop = tl.minimum(unit + chunk, spans)
        tl.store(notes + 2 * program * kv_heads * NOTE, 0)
        tl.store(notes + (2 * program + 1) * kv_heads * NOTE, 0)
    if unit >= stop:
        return
    if not wide:
        sequence, before, _ = locate(
            unit, starts, positions, sequences, window, aligned, None, wide, few, group, pairs, span
        )
        first, length, start, tiles, units = measure(
            starts, positions, sequence, sequences, window, aligned, None, wide, few, group, pairs, span
        )

    # Addresses that were hoisted out of this loop would take the registers of the loop within.
    while tl.condition(unit < stop, disable_licm=True):
        if wide:
            sequence, before, cut = locate(
                unit, starts, positions, sequences, window, aligned, chunk, wide, few, group, pairs, span
            )
            first, length, start, tiles, pieces = measure(
                starts, positions, sequence, sequences, window, aligned, chunk, wide, few, group, pairs, span
            )
            # A prompt's last tiles see the most context, so they start first.
            tile, piece = tiles - 1 - (unit - before) % tiles, (unit - before) // tiles
            base_slot = cut + tile * pieces
            opening_slot, slot, slot_step = base_slot, base_slot + piece, 1
        else:
            while before + tiles * units <= unit:
                before += tiles * units
                sequence += 1
                first, length, start, tiles, units = measure(
                    starts, positions, sequence, sequences, window, aligned, None,
                    wide, few, group, pairs, span,
                )  # fmt: skip
            tile = (unit - before) // units
            origin = before + tile * units
            opener = origin // chunk
            piece, pieces = program - opener, (origin + units - 1) // chunk - opener + 1
            # A program's even slot continues a tile, and its odd slot opens one.
            base_slot, opening_slot, slot_step = 2 * opener, 2 * opener + 1, 2
            slot = tl.where(piece == 0, opening_slot, 2 * program)

        begin = tile * pairs
        end = tl.minimum(begin + pairs, length * group)
        earliest, latest = start + begin // group, start + (end - 1) // group
        if last_seen is not None:
            latest = tl.load(last_seen + first + (end - 1) // group)
        if wide:
            low = oldest_seen(earliest, window, aligned)
            reach = (latest - low) // span + 1
            high = tl.minimum(low + reach * (piece + 1) // pieces * span, latest + 1)
            low += reach * piece // pieces * span
            unit += programs
        else:
            low = oldest_seen(start, window, aligned)
            high = tl.minimum(low + (stop - origin) * span, start + length)
            low += (unit - origin) * span
            unit = origin + units

        pair = begin + tl.arange(0, pairs)
        dims = tl.arange(0, across)[None, :]
        live = (pair < end)[:, None] & (dims < head_size)
        line = (first + pair // group).to(tl.int64)[:, None]
        column = (kv_head * group + pair % group)[:, None] * head_size + dims
        q = tl.load(queries + line * query_stride + column, live, 0.0)
        table = tables + tl.load(rows + first).to(tl.int64) * table_stride
        newest = start + pair // group
        if last_seen is not None:
            newest = tl.load(last_seen + first + pair // group, pair < end, 0)
        sink = None
        if sinks is not None:
            sink = tl.where(piece == 0, tl.load(sinks + kv_head * group + pair % group), -float("inf"))
        mean, log_mass = sweep(
            q, keys + kv_head * (block_size * head_size), values + kv_head * (block_size * head_size), scales,
            table, table_mask, low, high, earliest, latest, start + pair // group, newest,
            window, aligned, scale, soft_cap, sink, head_size, block_size, block_stride, span, e4m3,
        )  # fmt: skip
        if pieces == 1:
            tl.store(out + line * out_stride + column, mean, live)
        else:
            partial = partials + (first_row + slot * step + tl.arange(0, pairs)) * (across + TAIL)
            tl.store(partial[:, None] + dims, mean, live)
            tl.store(partial + across, log_mass, pair < end)
            write_note(
                notes + slot * kv_heads * NOTE, pieces, piece,
                first_row + opening_slot * step, first_row + base_slot * step, slot_step * step,
                first * group + begin, first * group + end,
            )  # fmt: skip
