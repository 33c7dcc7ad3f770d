"""Traced numbers: Python's operators on them emit LLVM instructions.

No instruction carries a fast-math flag, so LLVM never reorders a sum. Scalar integers have 64 bits.
A scalar or a Python number that meets a vector is repeated across its lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir

from bulkhead_kernels.cpu.native.target import CpuTarget

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
ADDRESS, VOID = ir.PointerType(), ir.VoidType()

Operand: TypeAlias = "Value | int | float"

_tracing: ContextVar[tuple[Any, CpuTarget]] = ContextVar("tracing")


@contextmanager
def tracing(function: Any, machine: CpuTarget) -> Iterator[None]:
    """Emit into `function`. Its first block is kept for stack slots."""
    slots, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(slots).branch(body)
    token = _tracing.set((ir.IRBuilder(body), machine))
    try:
        yield
    finally:
        _tracing.reset(token)


def builder() -> Any:
    return _tracing.get()[0]


def target() -> CpuTarget:
    return _tracing.get()[1]


def stack_slot(kind: Any, count: int = 1) -> Any:
    slots = ir.IRBuilder()
    slots.position_at_start(builder().function.entry_basic_block)
    slot = slots.alloca(kind, count)
    slot.type = ADDRESS
    return slot


def call(name: str, result: Any, *arguments: Any, fixed: int | None = None) -> Any:
    """Call an intrinsic or a C function. A variadic one has `fixed` named parameters."""
    module = builder().module
    if name not in module.globals:
        kinds = [argument.type for argument in arguments[:fixed]]
        ir.Function(module, ir.FunctionType(result, kinds, var_arg=fixed is not None), name)
    return builder().call(module.globals[name], arguments)


def shaped(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _arithmetic(integer: str, real: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = _alike(other, self) if swap else _alike(self, other)
        return Value(getattr(builder(), real if a.is_real else integer)(a.ir, b.ir))

    return apply


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = _alike(self, other)
        real = builder().fcmp_unordered if sign == "!=" else builder().fcmp_ordered
        return Value((real if a.is_real else builder().icmp_signed)(sign, a.ir, b.ir))

    return apply


class Value:
    """A scalar or a vector. `//` and `%` round towards zero, and `>>` shifts zeros in."""

    def __init__(self, held: Any) -> None:
        self._held = held
        self.type = held.type

    @property
    def ir(self) -> Any:
        return self._held

    @property
    def lanes(self) -> int:
        return self.type.count if isinstance(self.type, ir.VectorType) else 0

    @property
    def element(self) -> Any:
        return self.type.element if self.lanes else self.type

    @property
    def is_real(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{self.element.intrinsic_name}"

    __add__, __radd__ = _arithmetic("add", "fadd"), _arithmetic("add", "fadd", swap=True)
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __mul__, __rmul__ = _arithmetic("mul", "fmul"), _arithmetic("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("sdiv"), _arithmetic("sdiv", swap=True)
    __mod__ = _arithmetic("srem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    signed_shift = _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet: use `when` or `select`")

    def __getitem__(self, lane: Operand) -> Value:
        return Value(builder().extract_element(self.ir, value(lane).ir))

    def to(self, element: Any, signed: bool = True) -> Value:
        """The same number in another type."""
        if element == self.element:
            return Value(self.ir)
        if not isinstance(element, ir.IntType):
            wider = element == F64 or self.element == F16
            name = ("fpext" if wider else "fptrunc") if self.is_real else "sitofp"
        else:
            name = "trunc" if element.width < self.element.width else "sext" if signed else "zext"
        return Value(getattr(builder(), name)(self.ir, shaped(element, self.lanes)))

    def bits_as(self, element: Any) -> Value:
        return Value(builder().bitcast(self.ir, shaped(element, self.lanes)))

    def recut(self, element: Any) -> Value:
        """The same bits of a vector of integers, in more or fewer lanes."""
        lanes = self.lanes * self.element.width // element.width
        return Value(builder().bitcast(self.ir, shaped(element, lanes)))

    def settled(self) -> Value:
        """The same vector, computed by now. LLVM would regroup a sum of integers and run out of registers."""
        return self._through_asm(side_effect=True)

    def opaque(self) -> Value:
        """The same vector, of which LLVM knows nothing. It would trade one product with ones for shifts."""
        return self._through_asm(side_effect=False)

    def _through_asm(self, side_effect: bool) -> Value:
        identity, register = ir.FunctionType(self.type, [self.type]), "=v,0" if target().is_x86 else "=w,0"
        if not target().fits(self.lanes):
            return Value(self.ir)
        return Value(builder().asm(identity, "", register, [self.ir], side_effect=side_effect))

    def shuffle(self, picks: list[int]) -> Value:
        mask = ir.Constant(shaped(I32, len(picks)), picks)
        return Value(builder().shuffle_vector(self.ir, ir.Constant(self.type, ir.Undefined), mask))

    def fold_to(self, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes that lie a multiple of `lanes` apart, as a fixed tree of halves."""
        rest = self
        while rest.lanes > lanes:
            picks = list(range(rest.lanes))
            rest = combine(rest.shuffle(picks[: rest.lanes // 2]), rest.shuffle(picks[rest.lanes // 2 :]))
        return rest

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        return self.fold_to(1, combine)[0]

    def sum(self) -> Value:
        return self.fold(lambda a, b: a + b)

    def any(self) -> Value:
        return Value(call(f"llvm.vector.reduce.or.{self.suffix}", I1, self.ir))


class Variable(Value):
    """A value that loops and branches can change. Each use reads it anew."""

    def __init__(self, initial: Operand) -> None:
        super().__init__(value(initial).ir)
        self._slot = stack_slot(self.type)
        builder().store(self._held, self._slot)

    @property
    def ir(self) -> Any:
        return builder().load(self._slot, typ=self.type)

    def set(self, new: Operand) -> None:
        builder().store(_alike(new, self)[0].ir, self._slot)

    def add(self, amount: Operand) -> None:
        self.set(self + amount)


def value(operand: Operand, element: Any = None) -> Value:
    """Trace a Python number, or take a variable's present value."""
    if isinstance(operand, Value):
        return Value(operand.ir)
    element = element or (F32 if isinstance(operand, float) else I64)
    return Value(ir.Constant(element, operand if isinstance(element, ir.IntType) else float(operand)))


def vector(operand: Operand, lanes: int = 0) -> Value:
    """Repeat a scalar across the lanes."""
    scalar = value(operand)
    if scalar.lanes:
        return scalar
    single = ir.Constant(shaped(scalar.type, 1), ir.Undefined)
    return Value(builder().insert_element(single, scalar.ir, I32(0))).shuffle([0] * (lanes or target().lanes))


def lane_numbers(lanes: int = 0) -> Value:
    numbers = list(range(lanes or target().lanes))
    return Value(ir.Constant(shaped(I32, len(numbers)), numbers))


def _alike(*operands: Operand) -> list[Value]:
    traced = [operand for operand in operands if isinstance(operand, Value)] or [value(operands[0])]
    model = max(traced, key=lambda each: each.lanes)
    values = [value(operand, model.element) for operand in operands]
    return [vector(each.to(model.element), model.lanes) for each in values] if model.lanes else values


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    a, b = _alike(yes, no)
    if condition.lanes:
        a, b = vector(a, condition.lanes), vector(b, condition.lanes)
    return Value(builder().select(condition.ir, a.ir, b.ir))


def maximum(a: Operand, b: Operand) -> Value:
    """Gives `a` if either is NaN, and so does `minimum`."""
    x, y = _alike(a, b)
    return select(y > x, y, x)


def minimum(a: Operand, b: Operand) -> Value:
    x, y = _alike(a, b)
    return select(y < x, y, x)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once wherever the processor can."""
    return intrinsic("fmuladd", a, b, c)


def pair_products(a: Value, b: Value) -> Value:
    """Take each 32-bit lane as two signed halves, and add their two products: x86 does so in one step."""
    count = 2 * a.lanes
    products = a.recut(I16).to(I32) * b.recut(I16).to(I32)
    return products.shuffle(list(range(0, count, 2))) + products.shuffle(list(range(1, count, 2)))


def intrinsic(name: str, *operands: Operand) -> Value:
    values = _alike(*operands)
    return Value(call(f"llvm.{name}.{values[0].suffix}", values[0].type, *(each.ir for each in values)))


def ceil_div(a: Value, b: Operand) -> Value:
    return (a + b - 1) // b
