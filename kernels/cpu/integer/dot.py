"""The integer tile: dot products of the short integers in 32-bit words, summed in 32 bits."""

from llvmlite import ir
from numba import types

from warmkv.kernels.cpu.native import (
    BITS,
    F32,
    I16,
    I32,
    I64,
    VECTOR,
    WORDS,
    Address,
    call_llvm,
    primitive,
)
from warmkv.kernels.cpu.target import HALF, HAS_INTEGER_DOT, HAS_VNNI, LANES
from warmkv.kernels.cpu.tile import Rows, each_row
from warmkv.kernels.cpu.vector import join, lanes_of, spread

_REGISTER, _PAIRS = ir.VectorType(I32, HALF), ir.VectorType(I16, 2 * HALF)
_PMADDWD = "llvm.x86.avx512.pmaddw.d.512" if HALF == 16 else "llvm.x86.avx2.pmadd.wd"
# The forms that saturate, though no sum gets that far: LLVM would split the others in two.
_VNNI = {"int16": "vpdpwssds", "int8": "vpdpbusds"}


def _emit_dot(
    builder: ir.IRBuilder, storage: str, sums: ir.Value, columns: ir.Value, row: ir.Value
) -> ir.Value:
    """One register. In 8 bits, `columns` are unsigned."""
    if HAS_VNNI:
        name = f"llvm.x86.avx512.{_VNNI[storage]}.{32 * HALF}"
        return call_llvm(builder, name, _REGISTER, sums, columns, row)
    assert storage == "int16"
    pairs = [builder.bitcast(operand, _PAIRS) for operand in (columns, row)]
    if HAS_INTEGER_DOT:
        return builder.add(sums, call_llvm(builder, _PMADDWD, _REGISTER, *pairs))
    # Any other CPU gets here only for an 8-bit KV cache.
    products = builder.mul(*(builder.sext(it, ir.VectorType(I32, LANES)) for it in pairs))
    even, odd = (lanes_of(builder, products, range(first, LANES, 2)) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def emit_dots(
    builder: ir.IRBuilder, tile: Rows, first: Address, stride: ir.Value, columns: ir.Value
) -> Rows:
    """Add to each row the dot products of the word at `first + row * stride` with `columns`."""
    halves, result = (range(HALF), range(HALF, LANES)), []
    for sums, address in each_row(builder, tile, first, stride):
        row = spread(builder, builder.load(address.to(builder, I32), align=1), HALF)
        parts = [(lanes_of(builder, sums, it), lanes_of(builder, columns, it)) for it in halves]
        low, high = (_emit_dot(builder, first.storage, *part, row) for part in parts)
        result.append(join(builder, low, high))
    return result


add_dots = primitive(lambda tile, *_: tile)(emit_dots)


@primitive(lambda like: types.UniTuple(WORDS, like.count))
def no_dots(builder: ir.IRBuilder, like: Rows) -> Rows:
    """An integer tile of zeros, as tall as `like`."""
    return [ir.VectorType(I32, LANES)(None)] * len(like)


@primitive(lambda tile: types.UniTuple(VECTOR, tile.count))
def as_floats(builder: ir.IRBuilder, tile: Rows) -> Rows:
    return [builder.sitofp(sums, ir.VectorType(F32, LANES)) for sums in tile]


@primitive(types.int64)
def per_word(builder: ir.IRBuilder, pointer: Address) -> ir.Value:
    return I64(32 // BITS[pointer.storage])


def emit_load_words(builder: ir.IRBuilder, pointer: Address, count: int = LANES) -> ir.Value:
    return builder.load(pointer.to(builder, ir.VectorType(I32, count)), align=1)


@primitive(WORDS)
def load_words(builder: ir.IRBuilder, pointer: Address) -> ir.Value:
    return emit_load_words(builder, pointer)
