"""The layout of the KV cache, and the kernel that writes to it.

A page is 16 positions of one KV head. Values are [position, element] within it and keys are
[element, position], so that both of attention's products run along vectors with no sum across lanes.
"""

import itertools
from dataclasses import dataclass

import torch

from bulkhead_kernels.cpu.native import e4m3
from bulkhead_kernels.cpu.native.flow import loop, spans, unrolled, when
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer, local
from bulkhead_kernels.cpu.native.values import Operand, Value, Variable, lane_numbers, select, target
from bulkhead_kernels.cpu.rowwise import normalize
from bulkhead_kernels.operands import PLAIN_DTYPES, Allocate, KVCache

PAGE = 16
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, e4m3.DTYPE: 1}


@dataclass(frozen=True)
class Geometry:
    block_size: int
    kv_heads: int
    head_size: int

    @property
    def padded(self) -> int:
        """The head size in whole vectors, of any width."""
        return -(-self.head_size // PAGE) * PAGE

    def page(self, table: Pointer, mask: Value, stride: Operand, kv_head: Operand, position: Value) -> Value:
        """The offset of a position's page, among the keys and among the values. Blocks lie `stride` apart."""
        block, within = table[(position // self.block_size) & mask], position % self.block_size
        return block * stride + (kv_head * self.block_size + (within & -PAGE)) * self.padded


def lay_out(blocks: int, geometry: Geometry, dtype: torch.dtype, allocate: Allocate) -> KVCache:
    if geometry.block_size % PAGE or dtype not in (*PLAIN_DTYPES.values(), torch.float8_e4m3fn):
        raise ValueError(f"a KV cache cannot have blocks of {geometry.block_size} positions of {dtype}")
    pages = (blocks, geometry.kv_heads, geometry.block_size // PAGE)
    keys = allocate((*pages, geometry.padded, PAGE), dtype)
    values = allocate((*pages, PAGE, geometry.padded), dtype)
    return KVCache(keys, values, geometry.block_size, geometry.kv_heads, geometry.head_size)


def scale_of(scales: Pointer, index: int) -> Value:
    """An fp8 cache's scale for its keys (0) or its values (1)."""
    scale = Variable(1.0)
    with when(scales.given):
        scale.set(scales[index])
    return scale


def rope_and_store(
    launch: Launch,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    scales: Pointer,
    positions: Pointer,
    rows: Pointer,
    tables: Pointer,
    table_mask: Value,
    rope: Pointer,
    rope_rows: Pointer,
    query_weight: Pointer,
    query_bias: Pointer,
    query_eps: Value,
    key_weight: Pointer,
    key_bias: Pointer,
    key_eps: Value,
    value_weight: Pointer,
    value_bias: Pointer,
    value_eps: Value,
    query_scales: Pointer,
    *,
    geometry: Geometry,
    heads: int,
    parts: str,
    rotated: int,
    interleaved: bool,
    order: int,
    centered: tuple[bool, bool],
) -> None:
    size, kv_heads = geometry.head_size, geometry.kv_heads
    narrowed, normed = local(1, geometry.padded, keys.dtype), local(1, geometry.padded)
    rotate = _rotate_neighbours if interleaved else rotate_halves
    bits = f"int{8 * ELEMENT_BYTES[keys.dtype]}"

    def stored(x: Value, index: int) -> Value:
        return e4m3.narrow(x / scale_of(scales, index)) if keys.dtype == e4m3.DTYPE else x

    for token in launch.rows((heads + 16 * kv_heads) * size):
        position, row = positions[token], qkv.row(token)
        angles = rope.row(rope_rows[token])
        for head in loop(0, heads):
            query = row + head * size
            with when(query_weight.given):
                normalize(query, query, size, query_weight, query_bias, query_eps, centered[0])
            rotate(query, angles, rotated // 2)
            with when(query_scales.given):
                for span in spans(size):
                    query.store(span, query.load(span) * query_scales.row(position)[0])
            _hadamard(query, size, order, 1.0)
        for head in () if parts == "q" else loop(0, kv_heads):
            key, slot = row + (heads + head) * size, position % PAGE
            page = geometry.page(tables.row(rows[token]), table_mask, keys.stride, head, position)
            # The value goes first, since it may be the key as it came.
            given = key + kv_heads * size if parts == "qkv" else key
            with when(value_weight.given):
                normalize(normed, given, size, value_weight, value_bias, value_eps, False)
            source = Pointer.at(select(value_weight.given, normed.address, given.address), "float32")
            for span in spans(size):
                (values + page + slot * geometry.padded).store(span.start, stored(source.load(span), 1))
            with when(key_weight.given):
                normalize(key, key, size, key_weight, key_bias, key_eps, centered[1])
            rotate(key, angles, rotated // 2)
            _hadamard(key, size, order, 1 / order)
            for span in spans(size):
                narrowed.store(span.start, stored(key.load(span), 0))
            for element in itertools.chain.from_iterable(unrolled(0, size, 8)):
                keys.cast(bits)[page + element * PAGE + slot] = narrowed.cast(bits)[element]


def _hadamard(head: Pointer, size: int, order: int, factor: float) -> None:
    if order == 1:
        return
    lanes, distances = target().lanes, [1 << stage for stage in range(order.bit_length() - 1)]
    for span in spans(size):
        x = head.load(span) * factor
        for distance in (each for each in distances if each < lanes):
            partner = x.shuffle([lane ^ distance for lane in range(lanes)])
            x = select((lane_numbers() & distance).equals(0), x + partner, partner - x)
        head.store(span, x)
    for distance in (each for each in distances if each >= lanes):
        for first in loop(0, size, 2 * distance):
            for at in loop(first, first + distance, lanes):
                a, b = head.load(at), head.load(at + distance)
                head.store(at, a + b)
                head.store(at + distance, a - b)


def rotate_halves(head: Pointer, angles: Pointer, half: int) -> None:
    for span in spans(half):
        a, b = head.load(span), (head + half).load(span)
        cos, sin = angles.load(span), (angles + half).load(span)
        head.store(span, a * cos - b * sin)
        (head + half).store(span, b * cos + a * sin)


def _rotate_neighbours(head: Pointer, angles: Pointer, half: int) -> None:
    for pair in loop(0, half):
        a, b, cos, sin = head[2 * pair], head[2 * pair + 1], angles[pair], angles[half + pair]
        head[2 * pair], head[2 * pair + 1] = a * cos - b * sin, b * cos + a * sin
