"""Conversions between float32 and the bits of the two 16-bit floats. Narrowing rounds to even."""

from bulkhead_kernels.cpu.native.values import F16, F32, I16, I32, Value, minimum, select, target


def _from_bfloat16(bits: Value) -> Value:
    return (bits.to(I32, signed=False) << 16).bits_as(F32)


def _to_bfloat16(x: Value) -> Value:
    bits = x.bits_as(I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(x.differs(x), 0x7FC0, rounded).to(I16)


def _from_float16(bits: Value) -> Value:
    if target().converts_float16:
        return bits.bits_as(F16).to(F32)
    wide = bits.to(I32, signed=False)
    size = (wide & 0x7FFF) << 13
    finite = (size.bits_as(F32) * 2.0**112).bits_as(I32)
    return (select(size >= 0x7C00 << 13, size | 0x7F800000, finite) | ((wide >> 15) << 31)).bits_as(F32)


def _to_float16(x: Value) -> Value:
    if target().converts_float16:
        return x.to(F16).bits_as(I16)
    bits = x.bits_as(I32)
    size = bits & 0x7FFFFFFF
    normal = minimum((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
    # Beside 0.5, float32's last bit is worth what float16's is below its normal range.
    small = (size.bits_as(F32) + 0.5).bits_as(I32) & 0x7FF
    rounded = select(x.differs(x), 0x7E00, select(size < 113 << 23, small, normal))
    return (rounded | ((bits >> 31) << 15)).to(I16)


WIDEN = {"bfloat16": _from_bfloat16, "float16": _from_float16}
NARROW = {"bfloat16": _to_bfloat16, "float16": _to_float16}
