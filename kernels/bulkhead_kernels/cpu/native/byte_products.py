"""Products of unsigned and signed bytes, four to a 32-bit lane.

With VNNI a lane's total is one 32-bit sum. Without, it is two 16-bit sums that wrap, each over one pair of
every four bytes, and a pair's own sum saturates. Each instruction has a twin in plain IR, so that a processor
can run the forms and widths that it lacks.
"""

from llvmlite import ir

from bulkhead_kernels.cpu.native.values import (
    I8,
    I16,
    I32,
    Value,
    call,
    intrinsic,
    pair_products,
    select,
    shaped,
    target,
    value,
    vector,
)

_PAIR_SUMS = {8: ("avx2", "avx2.pmadd.ub.sw"), 16: ("avx512bw", "avx512.pmaddubs.w.512")}
_LOOK_UPS = {8: ("avx2", "avx2.pshuf.b"), 16: ("avx512bw", "avx512.pshuf.b.512")}
_QUAD_SUMS = {8: ("avxvnni", "avx512.vpdpbusd.256"), 16: ("avx512vnni", "avx512.vpdpbusd.512")}


def add_products(total: Value, unsigned: Value, signed: Value) -> Value:
    if not target().vnni:
        return (total.recut(I16) + pair_sums(unsigned, signed)).recut(I32)
    if name := _native(_QUAD_SUMS, total):
        return Value(call(name, total.type, total.ir, unsigned.ir, signed.ir))
    even, odd = (pair_products(a.recut(I32), b.recut(I32)) for a, b in _factors(unsigned, signed))
    return total + even + odd


def pair_sums(unsigned: Value, signed: Value) -> Value:
    """In lanes of 16 bits."""
    if name := _native(_PAIR_SUMS, signed):
        return Value(call(name, shaped(I16, 2 * signed.lanes), unsigned.recut(I8).ir, signed.recut(I8).ir))
    return intrinsic("sadd.sat", *(a * b for a, b in _factors(unsigned, signed)))


def look_up(table: list[int], codes: Value) -> Value:
    """Each byte, which is under 16, is replaced by that entry of the table."""
    indices = codes.recut(I8)
    if name := _native(_LOOK_UPS, codes):
        entries = ir.Constant(indices.type, table * (indices.lanes // len(table)))
        return Value(call(name, indices.type, entries, indices.ir)).recut(I32)
    found = vector(value(0, I8), indices.lanes)
    for index, entry in enumerate(table):
        found = select(indices.equals(index), value(entry, I8), found)
    return found.recut(I32)


def _native(instructions: dict[int, tuple[str, str]], operand: Value) -> str | None:
    feature, name = instructions.get(operand.lanes, ("", ""))
    return f"llvm.x86.{name}" if name and target().has(feature) else None


def widened(total: Value) -> Value:
    """Each lane's total as one 32-bit number."""
    return total if target().vnni else pair_products(total, vector(value(0x10001, I32)).opaque())


def _factors(unsigned: Value, signed: Value) -> list[tuple[Value, Value]]:
    """The even bytes of both, and the odd ones, in 16 bits."""
    a, b = unsigned.recut(I16), signed.recut(I16)
    return [(a & 0xFF, (b << 8).signed_shift(8)), (a >> 8, b.signed_shift(8))]
