"""Elementary functions of float64 vectors. Those of the C library are scalar, and differ between systems."""

import math
from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import codegen, inline_function, intrinsic, types
from kdnn._kernels.protocols import Vector
from kdnn._kernels.simd.vector import convert, full, maximum, reinterpret, square_root, to_bits, where

MANTISSA_BITS, EXPONENT_BIAS = 52, 1023

_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
# Adding this rounds to an integer, which is then in the low bits of the sum.
_ROUNDING_OFFSET = 1.5 * 2.0**MANTISSA_BITS
_MIN_EXPONENT = -1000.0
# Taylor coefficients, highest degree first.
_LOG2_SERIES = tuple(2 / (math.log(2) * n) for n in range(21, 0, -2))
_EXP2_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(13, -1, -1))
_SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(10, -1, -1))
_ARCSINE_SERIES = tuple(math.comb(2 * n, n) / (4**n * (2 * n + 1)) for n in range(23, -1, -1))


@intrinsic
def _evaluate_polynomial(x: Any, coefficients: Any) -> Any:
    """Horner's rule on the even and the odd coefficients separately, which halves the dependency chain."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        square, halves = builder.fmul(arguments[0], arguments[0]), [None, None]
        for index in range(coefficients.count):
            coefficient = builder.extract_value(arguments[1], index)
            term = codegen.emit_broadcast(context, builder, coefficient, types.float64, x)
            parity = (coefficients.count - 1 - index) % 2
            previous = halves[parity]
            halves[parity] = term if previous is None else builder.fadd(builder.fmul(previous, square), term)
        return builder.fadd(builder.fmul(halves[1], arguments[0]), halves[0])

    return x(x, coefficients), emit_code


@inline_function
def get_exponent(value: float) -> int:
    """Return floor(log2(value)) for a positive, normal float64, and -1023 for 0."""
    return (reinterpret(np.float64(value), np.int64) >> MANTISSA_BITS) - EXPONENT_BIAS


@inline_function
def make_power_of_two(exponent: int) -> float:
    return reinterpret((exponent + EXPONENT_BIAS) << MANTISSA_BITS, np.float64)


@inline_function
def compute_log2(x: Vector) -> Vector:
    # With x = mantissa * 2**exponent and the mantissa within a factor of sqrt(2) of 1, the artanh series is short.
    raw_bits = reinterpret(x, np.int64)
    exponent = (raw_bits - _SQRT_HALF_BITS) >> MANTISSA_BITS
    mantissa = reinterpret(raw_bits - (exponent << MANTISSA_BITS), np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return convert(convert(exponent, np.int32), np.float64) + ratio * _evaluate_polynomial(ratio * ratio, _LOG2_SERIES)


@inline_function
def compute_exp2(x: Vector) -> Vector:
    """Return 2**x, or 0 where x is at most -1000. The result must not overflow."""
    x = maximum(x, _MIN_EXPONENT)
    shifted = x + _ROUNDING_OFFSET
    fraction = _evaluate_polynomial(x - (shifted - _ROUNDING_OFFSET), _EXP2_SERIES)
    scaled = reinterpret(fraction, np.int64) + (reinterpret(shifted, np.int64) << MANTISSA_BITS)
    return where(x > _MIN_EXPONENT, reinterpret(scaled, np.float64), 0.0)


@inline_function
def compute_power(x: Vector, exponent: float) -> Vector:
    """Return x**exponent for x >= 0, to within a few ulps of max(1, result). The result must not overflow."""
    if exponent <= 16 and exponent == int(exponent):
        result = full(1.0)
        for _ in range(int(exponent)):
            result *= x
        return result
    return compute_exp2(compute_log2(x) * exponent)


@inline_function
def compute_sine(x: Vector) -> Vector:
    """For x in [0, pi / 2]."""
    return x * _evaluate_polynomial(x * x, _SINE_SERIES)


@inline_function
def compute_arcsine(x: Vector) -> Vector:
    """For x in [0, 1]."""
    if not to_bits(x > 0.5):
        return x * _evaluate_polynomial(x * x, _ARCSINE_SERIES)
    argument = where(x > 0.5, square_root((1.0 - x) * 0.5), x)
    angle = argument * _evaluate_polynomial(argument * argument, _ARCSINE_SERIES)
    return where(x > 0.5, math.pi / 2 - angle * 2.0, angle)
