"""Elementary functions on traced vectors, good to about float32's last bits. All pass NaN on."""

import math
from collections.abc import Callable

from bulkhead_kernels.cpu.native.values import F32, I32, Value, fma, intrinsic, maximum, minimum, select
from bulkhead_kernels.operands import Activation

LOG2_E = 1 / math.log(2)
ROUNDER = 1.5 * 2**23
"""Adding this rounds to an integer, and leaves that integer in the low bits."""

_EXPONENT_ROUNDER = ROUNDER + 127
# Fitted on [-0.5, 0.5], to a relative error of 1e-7.
_EXP2_TERMS = (1.0, 0.693146978, 0.24022242, 0.055507338, 0.00967151833, 0.00132647234)
# Abramowitz and Stegun, formula 7.1.26.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _polynomial(x: Value, terms: tuple[float, ...]) -> Value:
    total = fma(x, terms[-1], terms[-2])
    for term in reversed(terms[:-2]):
        total = fma(total, x, term)
    return total


def exp2(x: Value) -> Value:
    """For x up to 127. It is exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(x, -127.0)
    shifted = x + _EXPONENT_ROUNDER
    return _polynomial(x - (shifted - _EXPONENT_ROUNDER), _EXP2_TERMS) * (shifted.bits_as(I32) << 23).bits_as(
        F32
    )


def nearest_even(x: Value) -> Value:
    """The nearest even whole number, for x of up to 2**22 in size."""
    return x + 1.5 * 2**24 - 1.5 * 2**24


def exp2_less(x: Value, even: Value) -> Value:
    """`exp2(x - even)` with no rounding of the difference, so another `even` changes only the exponent."""
    x, rounder = maximum(x, even - 127.0), _EXPONENT_ROUNDER - even
    shifted = x + rounder
    return _polynomial(x - (shifted - rounder), _EXP2_TERMS) * (shifted.bits_as(I32) << 23).bits_as(F32)


def exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def tanh(x: Value) -> Value:
    # Near 0 the closed form cancels, and a soft cap would multiply that error.
    series = x * _polynomial(x * x, (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return select(intrinsic("fabs", x) < 0.25, series, 1.0 - 2.0 / (exp(minimum(x + x, 88.0)) + 1.0))


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(minimum(-x, 88.0)) + 1.0)


def _times_sigmoid(x: Value, of: Value) -> Value:
    return x / (exp(minimum(-of, 88.0)) + 1.0)


def _gelu(x: Value) -> Value:
    z = intrinsic("fabs", x) * math.sqrt(0.5)
    tail = _polynomial(1.0 / fma(z, _ERFC_SLOPE, 1.0), _ERFC_TERMS) * exp(-z * z) * 0.5
    return x * select(x < 0.0, tail, 1.0 - tail)


ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: _times_sigmoid(x, x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi)),
    "relu": lambda x: maximum(x, 0.0),
    "relu2": lambda x: maximum(x, 0.0) * maximum(x, 0.0),
    "sigmoid": sigmoid,
}
