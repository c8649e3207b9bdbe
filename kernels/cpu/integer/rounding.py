"""Rounds a group of floats to integers with one scale. NaN and infinity end up in the scale."""

import math

import numpy as np
from llvmlite import ir
from numba import types

from warmkv.kernels.cpu.native import BITS, I32, Address, Pointer, Vector, inline, primitive
from warmkv.kernels.cpu.storage import load_up_to
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.cpu.vector import fma, max_lane, maximum, splat, sum_lanes

_LENGTH = 32700  # under 2**15 even if 512 elements all round up
# Squares start from here, so that no scale is 0 and no sum is subnormal, which is very slow.
LEAST_SQUARE = 1e-32
LEAST_PEAK = 1e-16
ROUNDER = 1.5 * 2**23  # adding this rounds to an integer, and leaves that in the low bits


@inline
def scale_of_squares(squares: Vector) -> float:
    return math.sqrt(sum_lanes(squares)) * (1 / _LENGTH)


@inline
def scale_by_length(x: Pointer, count: int) -> float:
    """The scale that brings a group's Euclidean length just under 2**15."""
    squares = splat(LEAST_SQUARE)
    for i in range(0, count, LANES):
        values = load_up_to(x + i, count - i, 0.0)
        squares = fma(values, values, squares)
    return scale_of_squares(squares)


@inline
def scale_by_peak(x: Pointer, count: int, top: int) -> float:
    """The scale that brings a group's greatest magnitude to `top`."""
    peaks, nans = splat(LEAST_PEAK), splat(0.0)
    for i in range(0, count, LANES):
        values = load_up_to(x + i, count - i, 0.0)
        peaks = maximum(maximum(values, values * -1.0), peaks)
        nans = fma(values, 0.0, nans)
    scale: float = (max_lane(peaks) + sum_lanes(nans)) / np.float32(top)
    return scale


@inline
def round_group(out: Pointer, x: Pointer, count: int, scale: float) -> float:
    """Store `x / scale`, with zeros up to a whole vector. Returns the sum of those integers."""
    inverse, total = np.float32(1) / scale, splat(0.0)
    for i in range(0, count, LANES):
        rounded = fma(load_up_to(x + i, count - i, 0.0), inverse, ROUNDER)
        _store_low_bits(out + i, rounded)
        total += rounded - ROUNDER
    result: float = sum_lanes(total)
    return result


@primitive(types.none)
def _store_low_bits(builder: ir.IRBuilder, pointer: Address, floats: ir.Value) -> None:
    short = ir.VectorType(ir.IntType(BITS[pointer.storage]), LANES)
    bits = builder.trunc(builder.bitcast(floats, ir.VectorType(I32, LANES)), short)
    builder.store(bits, pointer.to(builder, short), align=1)
