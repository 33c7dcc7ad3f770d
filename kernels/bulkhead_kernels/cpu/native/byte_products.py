"""Products of unsigned and signed bytes, four to a 32-bit lane.

With VNNI a lane's total is one 32-bit sum. Without, it is two 16-bit sums that wrap, each over one pair of
every four bytes, and a pair's own sum saturates. Each instruction has a twin in plain IR, so that a processor
can run the forms and widths that it lacks.
"""

from bulkhead_kernels.cpu.native.values import (
    I8,
    I16,
    I32,
    Value,
    call,
    maximum,
    minimum,
    pair_products,
    shaped,
    target,
    value,
    vector,
)

_PAIR_SUMS = {8: ("avx2", "avx2.pmadd.ub.sw"), 16: ("avx512bw", "avx512.pmaddubs.w.512")}
_QUAD_SUMS = {8: ("avxvnni", "avx512.vpdpbusd.256"), 16: ("avx512vnni", "avx512.vpdpbusd.512")}


def add_products(total: Value, unsigned: Value, signed: Value) -> Value:
    machine, lanes = target(), total.lanes
    feature, name = (_QUAD_SUMS if machine.vnni else _PAIR_SUMS).get(lanes, ("", ""))
    is_native = bool(name) and machine.has(feature)
    if machine.vnni:
        if is_native:
            return Value(call(f"llvm.x86.{name}", total.type, total.ir, unsigned.ir, signed.ir))
        return total + _neighbours_added(_pair_sums(unsigned, signed))
    if is_native:
        operands = (unsigned.recut(I8).ir, signed.recut(I8).ir)
        pairs = Value(call(f"llvm.x86.{name}", shaped(I16, 2 * lanes), *operands))
    else:
        pairs = maximum(minimum(_pair_sums(unsigned, signed), 2**15 - 1), -(2**15)).to(I16)
    return (total.recut(I16) + pairs).recut(I32)


def widened(total: Value) -> Value:
    """Each lane's total as one 32-bit number."""
    return total if target().vnni else pair_products(total, vector(value(0x10001, I32)).opaque())


def _pair_sums(unsigned: Value, signed: Value) -> Value:
    return _neighbours_added(unsigned.recut(I8).to(I32, signed=False) * signed.recut(I8).to(I32))


def _neighbours_added(items: Value) -> Value:
    return items.shuffle(list(range(0, items.lanes, 2))) + items.shuffle(list(range(1, items.lanes, 2)))
