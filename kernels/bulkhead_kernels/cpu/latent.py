"""Latent attention: the products by head, the cache write, and attention itself.

All heads read the same cached rows, so vectors run along the heads, and a cached number is repeated across
the lanes. The cache can then keep each position's row together, which a selection needs, and the softmax has
no sum across lanes. A job is some heads of one token, so no result depends on the other tokens. If jobs are
too few for the threads, each part of a context is a task.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from bulkhead_kernels.cpu.context_parts import PARTS, TASKS_PER_THREAD, ContextParts
from bulkhead_kernels.cpu.functions import LOG2_E, exp2
from bulkhead_kernels.cpu.gemm import accumulate, multiply_strip
from bulkhead_kernels.cpu.native import e4m3
from bulkhead_kernels.cpu.native.flow import leave, loop, spans, unrolled, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import CACHE_LINE, Pointer, local
from bulkhead_kernels.cpu.native.target import CpuTarget
from bulkhead_kernels.cpu.native.values import (
    F32,
    I32,
    Operand,
    Value,
    Variable,
    ceil_div,
    fma,
    lane_numbers,
    maximum,
    minimum,
    select,
    target,
    value,
    vector,
)
from bulkhead_kernels.cpu.paging import scale_of
from bulkhead_kernels.cpu.panels import Panels
from bulkhead_kernels.cpu.rowwise import normalize
from bulkhead_kernels.cpu.tiling import TASK_ROWS
from bulkhead_kernels.operands import Encoding

TILE = 6
CHUNK = 8 * TILE
"""Positions that are widened to float32 at a time."""

_STRIPE = 5 * CHUNK
_UNROLL = 2
_SPARE_REGISTERS = 4
_LOWEST = -3e38


def linear_by_head(
    launch: Launch,
    out: Pointer,
    x: Pointer,
    heads: Value,
    head_stride: Value,
    *given: Pointer | Value,
    encoding: Encoding,
) -> None:
    matrix = Panels.of(encoding, given)
    bands = ceil_div(launch.tokens, TASK_ROWS)
    task = launch.task(heads * bands * matrix.strips)
    head, first = task // (bands * matrix.strips), task // matrix.strips % bands * TASK_ROWS
    out, x = out.row(first) + head * matrix.outputs, x.row(first) + head * head_stride
    multiply_strip(
        out, x, minimum(launch.tokens - first, TASK_ROWS), matrix, head, task % matrix.strips, None
    )


@dataclass(frozen=True)
class Paged:
    """One sequence's rows in a tensor of the cache."""

    stored: Pointer
    size: int
    table: Pointer
    block_size: int

    def row(self, position: Value) -> Pointer:
        block = self.stored.row(self.table[position // self.block_size])
        return block + position % self.block_size * self.size

    def widen(self, out: Pointer, position: Value) -> None:
        row = self.row(position)
        for span in spans(self.size):
            items = row.load(span)
            out.store(span, _from_e4m3(items) if row.dtype == e4m3.DTYPE else items)

    def prefetch(self, position: Value) -> None:
        row = self.row(position)
        for address in loop(row.address, (row + self.size).address, CACHE_LINE):
            Pointer.at(address, "int8").prefetch()


def _from_e4m3(byte: Value) -> Value:
    """No subnormal float32 arises on the way, since arithmetic on those is slow."""
    size = byte & 0x7F
    normal = ((size << 20) + (120 << 23)).bits_as(F32)
    items = select(size < 8, size.to(F32) * 2.0**-9, select(size.equals(0x7F), float("nan"), normal))
    return (items.bits_as(I32) | ((byte & 0x80) << 24)).bits_as(F32)


def rotate_and_store(
    launch: Launch,
    queries: Pointer,
    head_stride: Value,
    heads: Value,
    keys: Pointer,
    latents: Pointer,
    weight: Pointer,
    bias: Pointer,
    eps: Value,
    rope: Pointer,
    cached_keys: Pointer,
    cached_latents: Pointer,
    scales: Pointer,
    positions: Pointer,
    rows: Pointer,
    tables: Pointer,
    *,
    block_size: int,
    key_size: int,
    latent_size: int,
    rotated: int,
    interleaved: bool,
) -> None:
    half, lanes = rotated // 2, target().lanes
    key, latent, cosines, sines = (local(1, size) for size in (key_size, latent_size, rotated, rotated))

    def rotate(head: Pointer) -> None:
        for span in spans(rotated if interleaved else half):
            a, cos, sin = head.load(span), cosines.load(span), sines.load(span)
            if interleaved:
                partner = a.shuffle([lane ^ 1 for lane in range(lanes)])
                head.store(span, a * cos + select((lane_numbers() & 1).equals(0), -partner, partner) * sin)
            else:
                b = (head + half).load(span)
                head.store(span, a * cos - b * sin)
                (head + half).store(span, b * cos + a * sin)

    for token in launch.rows(heads * rotated + 4 * (key_size + latent_size)):
        position, table = positions[token], tables.row(rows[token])
        for element in loop(0, rotated if interleaved else half):
            angle = rope.row(position) + (element >> 1 if interleaved else element)
            cosines[element], sines[element] = angle[0], angle[half]
        for head in loop(0, heads):
            rotate(queries.row(token) + head * head_stride)
        for span in spans(key_size):
            key.store(span, keys.row(token).load(span))
        rotate(key)
        slot = Paged(cached_keys, key_size, table, block_size).row(position)
        for span in spans(key_size):
            slot.store(span, key.load(span))
        if latent_size:
            normalize(latent, latents.row(token), latent_size, weight, bias, eps, centered=False)
            slot = Paged(cached_latents, latent_size, table, block_size).row(position)
            for span in spans(latent_size):
                items = latent.load(span)
                slot.store(
                    span, e4m3.narrow(items / scale_of(scales, 1)) if slot.dtype == e4m3.DTYPE else items
                )


def head_lanes(heads: int, machine: CpuTarget | None = None) -> int:
    """How many heads a tile has: whole vectors."""
    machine = machine or target()
    return min(machine.tile_vectors(TILE, _SPARE_REGISTERS), -(-heads // machine.lanes)) * machine.lanes


def slot_size(latent_size: int, width: int) -> int:
    """Each part has a row for each element, then one of the weights' sums, and one of the highest scores."""
    return PARTS * (latent_size + 2) * width


def transpose_heads(
    out: Pointer, width: int, heads: Operand, size: int, read: Callable[[Value, Value], Value]
) -> None:
    """Set [size, width] `out` to `read(head, element)`, and to zero from `heads` on."""
    for element in loop(0, size):
        for at in range(0, width, target().lanes):
            out.row(element).store(at, 0.0)
    for head in loop(0, heads):
        for element in loop(0, size):
            out.row(element)[head] = read(head, element)


def score_tile(cached: Pointer, queries: Pointer, size: int, width: int) -> list[list[Variable]]:
    """The products of `TILE` cached rows with `width` columns of the transposed queries."""
    columns = range(0, width, target().lanes)
    totals = [[Variable(vector(0.0)) for _ in columns] for _ in range(TILE)]
    for elements in unrolled(0, size, _UNROLL):
        for element in elements:
            factors = [cached.row(n) + element for n in range(TILE)]
            accumulate(totals, factors, (queries.row(element).load(at) for at in columns))
    return totals


def _element_tiles(size: int) -> Iterator[tuple[Operand, int]]:
    whole = size - size % TILE
    for first in loop(0, whole, TILE):
        yield first, TILE
    if size > whole:
        yield whole, size - whole


def attention(
    launch: Launch,
    out: Pointer,
    absorbed: Pointer,
    rotated: Pointer,
    head_stride: Value,
    scale: Value,
    selection: Pointer,
    top_k: Value,
    cached_keys: Pointer,
    cached_latents: Pointer,
    scales: Pointer,
    positions: Pointer,
    rows: Pointer,
    tables: Pointer,
    finished: Pointer,
    slots: Pointer,
    *,
    block_size: int,
    key_size: int,
    latent_size: int,
    heads: int,
    sparse: bool,
) -> None:
    """`finished` and `slots` have `TASKS_PER_THREAD` rows a thread. `finished` is zero before and after."""

    def length_of(token: Value) -> Value:
        return minimum(positions[token] + 1, top_k) if sparse else positions[token] + 1

    width, size = head_lanes(heads), latent_size + key_size
    groups, columns = -(-heads // width), range(0, width, target().lanes)
    jobs, pieces = launch.tokens * groups, Variable(1)
    with when((launch.threads > 1) & (jobs < TASKS_PER_THREAD * launch.threads)):
        for token in loop(0, launch.tokens):
            pieces.set(maximum(pieces, ContextParts(value(0), length_of(token) - 1, _STRIPE).count))
    task, split = launch.task(jobs * pieces), pieces > 1
    job, piece = task // pieces, task % pieces
    token, first_head = job // groups, job % groups * width
    length = length_of(token)
    parts = ContextParts(value(0), length - 1, _STRIPE)
    with when(piece >= parts.count):
        leave()
    mine, table = minimum(heads - first_head, width), tables.row(rows[token])
    keys, latents = (
        Paged(cached_keys, key_size, table, block_size),
        Paged(cached_latents, latent_size, table, block_size),
    )

    def position(index: Value) -> Value:
        inside = minimum(index, length - 1)
        return selection.row(token)[inside] if sparse else inside

    def softmax(index: Value) -> Pointer:
        slot = slots.row(select(split, job, launch.thread))
        return replace(slot + index * (slot_size(latent_size, width) // PARTS), stride=width)

    queries, cached, scores = local(size, width), local(CHUNK, size), local(CHUNK, width)
    absorbed, rotated = (
        absorbed.row(token) + first_head * latent_size,
        rotated.row(token) + first_head * head_stride,
    )
    scale *= LOG2_E
    gain = scale_of(scales, 1) if cached_latents.dtype == e4m3.DTYPE else 1.0
    transpose_heads(
        queries, width, mine, latent_size, lambda head, at: absorbed[head * latent_size + at] * gain * scale
    )
    transpose_heads(
        queries.row(latent_size),
        width,
        mine,
        key_size,
        lambda head, at: rotated[head * head_stride + at] * scale,
    )

    for index in loop(piece, select(split, piece + 1, parts.count)):
        outputs = softmax(index)
        for at in loop(0, latent_size * width, target().lanes):
            outputs.store(at, 0.0)
        peaks, masses = [Variable(vector(_LOWEST)) for _ in columns], [Variable(vector(0.0)) for _ in columns]
        for chunk in _chunks(parts.start(index), length):
            count = minimum(length - chunk, CHUNK)
            for first in loop(0, count, TILE):
                # A short tile repeats the last position, and those scores are never read.
                for n in loop(first, first + TILE):
                    latents.widen(cached.row(n), position(chunk + n))
                    keys.widen(cached.row(n) + latent_size, position(chunk + n))
                    latents.prefetch(position(chunk + n + TILE))
                    keys.prefetch(position(chunk + n + TILE))
                for offset, totals in enumerate(score_tile(cached.row(first), queries, size, width)):
                    for column, total in zip(columns, totals, strict=True):
                        scores.row(first + offset).store(column, total)
            decays = [
                _weigh(scores + column, count, peak, mass)
                for column, peak, mass in zip(columns, peaks, masses, strict=True)
            ]
            for element, height in _element_tiles(latent_size):
                _mix(outputs.row(element), height, decays, cached + element, scores, count)
        for column, peak, mass in zip(columns, peaks, masses, strict=True):
            outputs.row(latent_size).store(column, mass)
            outputs.row(latent_size + 1).store(column, peak)

    # Of the tasks that share a context, the last to get here merges its parts.
    with when(split):
        with when((finished + job).atomic("add", 1) < parts.count - 1):
            leave()
        finished[job] = 0
    outputs = softmax(value(0))
    for lane in loop(0, width, target().lanes):
        for index in loop(1, parts.count):
            _merge(outputs + lane, softmax(index) + lane, latent_size + 1)
        scores.store(lane, gain / outputs.row(latent_size).load(lane))
    for head in loop(0, mine):
        result, factor = out.row(token) + (first_head + head) * latent_size, scores[head]
        for element in loop(0, latent_size):
            result[element] = outputs.row(element)[head] * factor


def _chunks(start: Value, length: Value) -> Iterator[Value]:
    """Loop over those of the part that begins at `start`."""
    for stripe in loop(start, length, PARTS * _STRIPE):
        yield from loop(stripe, minimum(stripe + _STRIPE, length), CHUNK)


def _merge(total: Pointer, part: Pointer, sums: int) -> None:
    """Add a vector of heads' sums over one part to `total`. The row after the sums has the highest scores."""
    peak = maximum(total.row(sums).load(), part.row(sums).load())
    decay, weight = (exp2(each.row(sums).load() - peak) for each in (total, part))
    total.row(sums).store(0, peak)
    for row in loop(0, sums):
        total.row(row).store(0, fma(part.row(row).load(), weight, total.row(row).load() * decay))


def _weigh(scores: Pointer, count: Value, peak: Variable, mass: Variable) -> Value:
    """Turn a vector of heads' scores into weights, and give the factor by which their earlier sums decay."""
    highest = Variable(peak)
    for n in loop(0, count):
        highest.set(maximum(highest, scores.row(n).load()))
    decay = exp2(peak - highest)
    peak.set(highest)
    added = Variable(vector(0.0))
    for n in loop(0, count):
        weights = exp2(scores.row(n).load() - peak)
        scores.row(n).store(0, weights)
        added.add(weights)
    mass.set(fma(mass, decay, added))
    return decay


def _mix(
    outputs: Pointer, height: int, decays: list[Value], cached: Pointer, weights: Pointer, count: Value
) -> None:
    """Add a chunk's weighted latents to `height` rows of the transposed outputs."""
    columns = range(0, len(decays) * target().lanes, target().lanes)
    totals = [
        [Variable(outputs.row(n).load(at) * decay) for at, decay in zip(columns, decays, strict=True)]
        for n in range(height)
    ]
    for indices in unrolled(0, count, _UNROLL):
        for index in indices:
            factors = [cached.row(index) + n for n in range(height)]
            accumulate(totals, factors, (weights.row(index).load(at) for at in columns))
    for n, sums in enumerate(totals):
        for at, total in zip(columns, sums, strict=True):
            outputs.row(n).store(at, total)
