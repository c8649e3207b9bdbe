"""Loads and stores, which convert between float32 in registers and each type in memory."""

import operator

from llvmlite import ir
from numba import types

from warmkv.kernels.cpu.native import (
    F32,
    I8,
    I16,
    I32,
    VECTOR,
    Address,
    Pointer,
    PointerType,
    Vector,
    inline,
    primitive,
)
from warmkv.kernels.cpu.target import HALF, HAS_FLOAT16, LANES
from warmkv.kernels.cpu.vector import join, lanes_of, splat, spread

FLOAT16_MAX = 65504.0


def emit_load(builder: ir.IRBuilder, pointer: Address, count: int = LANES) -> ir.Value:
    """bfloat16 and 4-bit types keep lanes `i` and `i + HALF` in one word, which unpacks cheapest.

    e4m3 and e2m1 come out too small by their `FLOAT16_GAIN`.
    """

    def read(element: ir.Type, elements: int) -> ir.Value:
        return builder.load(pointer.to(builder, ir.VectorType(element, elements)), align=1)

    floats, words = ir.VectorType(F32, count), ir.VectorType(I32, count // 2)
    shorts = ir.VectorType(I16, count)
    match pointer.storage:
        case "float32":
            return read(F32, count)
        case "float16":
            return _from_float16(builder, read(I16, count))
        case "uint8":
            return builder.uitofp(read(I8, count), floats)
        case "bfloat16":
            pairs = read(I32, count // 2)
            low, high = builder.shl(pairs, words(16)), builder.and_(pairs, words(0xFFFF0000))
            return builder.bitcast(join(builder, low, high), floats)
        case "uint4":
            pairs = builder.zext(read(I8, count // 2), words)
            low, high = builder.and_(pairs, words(15)), builder.lshr(pairs, words(4))
            return builder.sitofp(join(builder, low, high), floats)
        case "e4m3":
            return _as_float16(builder, builder.zext(read(I8, count), shorts), 8, mantissa_bits=3)
        case "e2m1":
            both = read(I8, count // 2)
            codes = join(builder, both, builder.lshr(both, both.type(4)))
            return _as_float16(builder, builder.zext(codes, shorts), 4, mantissa_bits=1)
    raise TypeError(f"No vector load for {pointer.storage}.")


def emit_store(builder: ir.IRBuilder, pointer: Address, floats: ir.Value) -> None:
    assert pointer.storage in ("float32", "float16")
    stored = floats if pointer.storage == "float32" else _to_float16(builder, floats)
    builder.store(stored, pointer.to(builder, stored.type), align=1)


def _as_float16(builder: ir.IRBuilder, codes: ir.Value, bits: int, mantissa_bits: int) -> ir.Value:
    shorts, sign_bit = codes.type, 1 << bits - 1
    sign = builder.shl(builder.and_(codes, shorts(sign_bit)), shorts(16 - bits))
    size = builder.shl(builder.and_(codes, shorts(sign_bit - 1)), shorts(10 - mantissa_bits))
    return _from_float16(builder, builder.or_(sign, size))


def _from_float16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    floats, words, halves = (ir.VectorType(t, bits.type.count) for t in (F32, I32, ir.HalfType()))
    if HAS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, halves), floats)
    # Moved into a float32's fields, the number is too small by the difference of the biases.
    wide = builder.zext(bits, words)
    magnitude = builder.shl(builder.and_(wide, words(0x7FFF)), words(13))
    scaled = builder.fmul(builder.bitcast(magnitude, floats), floats(2.0**112))
    is_special = builder.fcmp_ordered(">", scaled, floats(FLOAT16_MAX))
    exponent = builder.select(is_special, words(0x7F800000), words(0))
    sign = builder.shl(builder.and_(wide, words(0x8000)), words(16))
    result = builder.or_(builder.bitcast(scaled, words), builder.or_(exponent, sign))
    return builder.bitcast(result, floats)


def _to_float16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Rounds to nearest even, and saturates: one infinite key would spoil a whole sequence."""
    floats = value.type
    words, shorts, halves = (ir.VectorType(t, floats.count) for t in (I32, I16, ir.HalfType()))
    for beyond, limit in ((">", floats(FLOAT16_MAX)), ("<", floats(-FLOAT16_MAX))):
        value = builder.select(builder.fcmp_ordered(beyond, value, limit), limit, value)
    if HAS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, halves), shorts)
    bits = builder.bitcast(value, words)
    magnitude = builder.and_(bits, words(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(magnitude, words(13)), words(1))
    normal = builder.lshr(
        builder.add(magnitude, builder.add(odd, words(0xFFF - (112 << 23)))), words(13)
    )
    # The last place of 0.5 is the smallest float16, so the addition does the rounding.
    shifted = builder.fadd(builder.bitcast(magnitude, floats), floats(0.5))
    tiny = builder.sub(builder.bitcast(shifted, words), words(0x3F000000))
    result = builder.select(builder.icmp_signed("<", magnitude, words(113 << 23)), tiny, normal)
    result = builder.select(builder.fcmp_unordered("uno", value, value), words(0x7E00), result)
    sign = builder.and_(builder.lshr(bits, words(16)), words(0x8000))
    return builder.trunc(builder.or_(result, sign), shorts)


@primitive(VECTOR)
def load(builder: ir.IRBuilder, pointer: Address) -> ir.Value:
    return emit_load(builder, pointer)


@primitive(VECTOR)
def load_halves(builder: ir.IRBuilder, low: Address, high: Address) -> ir.Value:
    return join(builder, emit_load(builder, low, HALF), emit_load(builder, high, HALF))


@primitive(types.none)
def store(builder: ir.IRBuilder, pointer: Address, vector: ir.Value) -> None:
    emit_store(builder, pointer, vector)


@primitive(types.none)
def store_low_half(builder: ir.IRBuilder, pointer: Address, vector: ir.Value) -> None:
    emit_store(builder, pointer, lanes_of(builder, vector, range(HALF)))


@primitive(types.none, operators=(operator.setitem,), on=PointerType)
def _write(builder: ir.IRBuilder, pointer: Address, index: ir.Value, value: ir.Value) -> None:
    element = pointer.plus(builder, index)
    if pointer.storage == "int32":
        builder.store(builder.trunc(value, I32), element.to(builder, I32))
    else:
        emit_store(builder, element, spread(builder, value, 1))


@primitive(VECTOR)
def _with_lane(builder: ir.IRBuilder, vector: ir.Value, index: ir.Value, x: ir.Value) -> ir.Value:
    return builder.insert_element(vector, x, index)


@primitive(types.float32)
def lane(builder: ir.IRBuilder, vector: ir.Value, index: ir.Value) -> ir.Value:
    return builder.extract_element(vector, index)


@inline
def load_up_to(pointer: Pointer, count: int, filler: float) -> Vector:
    """Load float32 without reading past `count` elements."""
    if count >= LANES:
        return load(pointer)
    vector = splat(filler)
    for index in range(count):
        vector = _with_lane(vector, index, pointer[index])
    return vector


@inline
def store_up_to(pointer: Pointer, vector: Vector, count: int) -> None:
    if count >= LANES:
        store(pointer, vector)
    elif count == HALF:
        store_low_half(pointer, vector)
    else:
        for index in range(count):
            pointer[index] = lane(vector, index)
