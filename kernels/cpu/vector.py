"""Arithmetic on vectors. The right-hand operands may also be floats."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types

from warmkv.kernels.cpu.native import (
    I32,
    VECTOR,
    Vector,
    VectorType,
    call_llvm,
    inline,
    primitive,
)
from warmkv.kernels.cpu.target import HALF, HAS_FMA, LANES


def lanes_of(builder: ir.IRBuilder, vector: ir.Value, lanes: Iterable[int]) -> ir.Value:
    picks = list(lanes)
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(picks))(picks))


def join(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    count = 2 * low.type.count
    return builder.shuffle_vector(low, high, ir.VectorType(I32, count)(list(range(count))))


def spread(builder: ir.IRBuilder, value: ir.Value, count: int = LANES) -> ir.Value:
    """A number in every lane; a vector as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return lanes_of(builder, single, [0] * count)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Always fused or never, so that two copies of a loop cannot round differently."""
    a, b, c = (spread(builder, operand) for operand in (a, b, c))
    if HAS_FMA:
        return call_llvm(builder, f"llvm.fma.v{LANES}f32", a.type, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _lanewise(combine: Callable[..., ir.Value], *operators: Callable[..., Any]) -> Any:
    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        return combine(builder, left, spread(builder, right))

    return primitive(VECTOR, operators=operators, on=VectorType)(emit)


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        while half := vector.type.count // 2:
            low, high = range(half), range(half, 2 * half)
            vector = combine(
                builder, lanes_of(builder, vector, low), lanes_of(builder, vector, high)
            )
        return builder.extract_element(vector, I32(0))

    return primitive(types.float32)(emit)


_lanewise(ir.IRBuilder.fadd, operator.add, operator.iadd)
_lanewise(ir.IRBuilder.fsub, operator.sub)
_lanewise(ir.IRBuilder.fmul, operator.mul)
_lanewise(ir.IRBuilder.fdiv, operator.truediv)
maximum = _lanewise(_emit_maximum)
sum_lanes = _reduction(ir.IRBuilder.fadd)
max_lane = _reduction(_emit_maximum)
splat = primitive(VECTOR)(spread)
fma = primitive(VECTOR)(emit_fma)


@primitive(VECTOR)
def where_below(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    """`(x, limit, a, b)`: lane by lane, `a if x < limit else b`."""
    x, limit, below, otherwise = (spread(builder, operand) for operand in operands)
    return builder.select(builder.fcmp_ordered("<", x, limit), below, otherwise)


@primitive(VECTOR)
def swap_halves(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return lanes_of(builder, vector, [*range(HALF, LANES), *range(HALF)])


@primitive(VECTOR)
def _low_bits_as_exponent(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    words = ir.VectorType(I32, LANES)
    return builder.bitcast(builder.shl(builder.bitcast(vector, words), words(23)), vector.type)


# Adding this rounds to an integer, and leaves it in the low bits with float32's exponent bias.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # short enough that multiples of it are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = tuple(1 / math.factorial(power) for power in range(6, -1, -1))


@inline
def exp(x: Vector) -> Vector:
    """To a relative 3e-7 up to 88, and exactly 1 at 0.

    It is 0 under -60, where products with it could be subnormal, and those are very slow.
    """
    rounded = fma(x, _LOG2_E, _ROUNDER)
    powers_of_two = rounded - _ROUNDER
    rest = fma(powers_of_two, -_LN2_LOW, fma(powers_of_two, -_LN2_HIGH, x))
    series = splat(_TAYLOR[0])
    for coefficient in _TAYLOR[1:]:
        series = fma(series, rest, coefficient)
    return where_below(x, -60.0, 0.0, series * _low_bits_as_exponent(rounded))


_EXP2_SERIES = (0.0095828558, 0.055906468, 0.24024099, 0.69312419, 1.0)  # minimax, from -0.5 to 0.5


@inline
def rough_exp2(x: Vector) -> Vector:
    """`2**x` to a relative 3e-6, and exactly 1 at 0. Under -126 the result means nothing."""
    rounded = x + _ROUNDER
    rest = x - (rounded - _ROUNDER)
    series = splat(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = fma(series, rest, coefficient)
    return series * _low_bits_as_exponent(rounded)


@inline
def times_sigmoid(x: Vector, z: Vector) -> Vector:
    """`x * sigmoid(z)`."""
    return x / (exp(where_below(z, -80.0, 80.0, z * -1.0)) + 1.0)


@inline
def soft_capped(x: Vector, cap: float) -> Vector:
    """`cap * tanh(x / cap)`."""
    return times_sigmoid(splat(2 * cap), x * (2 / cap)) - cap


_ATANH_SERIES = tuple(2 / power for power in range(15, 0, -2))


@inline
def softplus(x: Vector) -> Vector:
    """`log(1 + exp(x))`, from `log(1 + y) = 2 * atanh(y / (2 + y))`. NaN stays NaN."""
    small = exp(where_below(x, 0.0, x, x * -1.0))
    ratio = small / (small + 2.0)
    series = splat(_ATANH_SERIES[0])
    for coefficient in _ATANH_SERIES[1:]:
        series = fma(series, ratio * ratio, coefficient)
    return fma(series, ratio, where_below(x, 0.0, 0.0, x))
