"""Traced pointers. Loads widen what is stored to the type that it is computed in, and stores narrow it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from bulkhead_kernels.cpu.native import halves
from bulkhead_kernels.cpu.native.flow import Span
from bulkhead_kernels.cpu.native.values import (
    ADDRESS,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    VOID,
    Operand,
    Value,
    builder,
    call,
    shaped,
    stack_slot,
    target,
    value,
    vector,
)

CACHE_LINE = 64

_STORED = {
    "float64": F64,
    "float32": F32,
    "float16": I16,
    "bfloat16": I16,
    "int64": I64,
    "int32": I32,
    "int16": I16,
    "int8": I8,
    "uint8": I8,
    "float8_e4m3fn": I8,
}


@dataclass(frozen=True)
class Pointer:
    """Indexing reads and writes scalars; `load` and `store` move vectors. Offsets count elements."""

    ir: Any
    dtype: str
    stride: Operand = 0
    """Elements from one row to the next."""

    @staticmethod
    def at(address: Value, dtype: str, stride: Operand = 0) -> Pointer:
        return Pointer(builder().inttoptr(address.ir, ADDRESS), dtype, stride)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, I64))

    @property
    def given(self) -> Value:
        """False where the caller passed None."""
        return self.address.differs(0)

    def cast(self, dtype: str) -> Pointer:
        return Pointer(self.ir, dtype)

    def __add__(self, offset: Operand) -> Pointer:
        moved = builder().gep(self.ir, [value(offset).ir], source_etype=_STORED[self.dtype])
        return replace(self, ir=moved)

    def row(self, index: Operand) -> Pointer:
        return self + value(index) * self.stride

    def pinned(self) -> Pointer:
        """The same pointer in a register of its own. LLVM would derive it from others inside a loop."""
        identity = ir.FunctionType(ADDRESS, [ADDRESS])
        return replace(self, ir=builder().asm(identity, "", "=r,0", [self.ir], side_effect=False))

    def __getitem__(self, index: Operand) -> Value:
        return self._widen(Value(builder().load((self + index).ir, typ=_STORED[self.dtype])), I64)

    def __setitem__(self, index: Operand, item: Operand) -> None:
        builder().store(self._narrow(value(item)).ir, (self + index).ir)

    def load(self, at: Span | Operand = 0, lanes: int = 0) -> Value:
        """Lanes outside a span's mask are zero."""
        span = at if isinstance(at, Span) else Span(value(at))
        source, kind = (self + span.start).ir, shaped(_STORED[self.dtype], lanes or target().lanes)
        if span.mask is None:
            return self._widen(Value(builder().load(source, typ=kind, align=1)), I32)
        zeros = Value(ir.Constant(kind, None))
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        return self._widen(Value(call(name, kind, source, I32(1), span.mask.ir, zeros.ir)), I32)

    def load_pairs(self, at: Operand) -> Value:
        """Two signed bytes or 16-bit integers to each lane, as its two halves."""
        lanes = target().lanes
        stored = Value(builder().load((self + at).ir, typ=shaped(_STORED[self.dtype], 2 * lanes), align=1))
        return Value(builder().bitcast(stored.to(I16).ir, shaped(I32, lanes)))

    def repeated_word(self, at: Operand = 0) -> Value:
        """The 32 bits that start at this element, in every lane."""
        return vector((self + at).cast("int32")[0].to(I32))

    def store(self, at: Span | Operand, items: Operand) -> None:
        span = at if isinstance(at, Span) else Span(value(at))
        place, stored = (self + span.start).ir, self._narrow(vector(items))
        if span.mask is None:
            builder().store(stored.ir, place, align=1)
        else:
            call(f"llvm.masked.store.{stored.suffix}.p0", VOID, stored.ir, place, I32(1), span.mask.ir)

    def prefetch(self) -> None:
        """Start to bring this line into the second-level cache. Any address is harmless."""
        call("llvm.prefetch.p0", VOID, self.ir, I32(0), I32(2), I32(1))

    def atomic_load(self) -> Value:
        return Value(builder().load_atomic(self.ir, "seq_cst", 8, typ=I64))

    def atomic(self, operation: str, operand: Operand) -> Value:
        """Apply `add` or `xchg`, and give what was there before."""
        return Value(builder().atomic_rmw(operation, self.ir, value(operand).ir, "seq_cst"))

    def compare_and_swap(self, expected: Value, new: Value) -> Value:
        outcome = builder().cmpxchg(self.ir, expected.ir, new.ir, "seq_cst", "seq_cst")
        return Value(builder().extract_value(outcome, 1))

    def _widen(self, stored: Value, integer: Any) -> Value:
        if self.dtype in halves.WIDEN:
            return halves.WIDEN[self.dtype](stored)
        return stored if stored.is_real else stored.to(integer, signed=self.dtype != "uint8")

    def _narrow(self, items: Value) -> Value:
        if self.dtype in halves.NARROW:
            return halves.NARROW[self.dtype](items)
        return items.to(_STORED[self.dtype])


def barrier() -> None:
    """Keep later loads from moving above this point, where they would hold registers for longer."""
    builder().asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)


def local(rows: int, width: int, dtype: str = "float32") -> Pointer:
    """An array on the stack, not cleared."""
    slot = stack_slot(_STORED[dtype], rows * width)
    slot.align = CACHE_LINE
    return Pointer(slot, dtype, width)
