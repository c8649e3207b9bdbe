"""KV blocks of 16- or 8-bit integers in pairs, with a scale for each key and value in each head.

A key strip has a row for each pair of elements, then the keys' scales and the values' as floats.
Values are `[kv heads, value width / LANES, block size / 2, LANES]`, and there a pair is
one element of two neighbouring tokens.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from warmkv.kernels.cpu.blocks import Paged, Rotate, head_of, key_at, rotate_token, table_of
from warmkv.kernels.cpu.integer.dot import emit_load_words, per_word
from warmkv.kernels.cpu.integer.rounding import round_group, scale_by_length, scale_by_peak
from warmkv.kernels.cpu.native import (
    BITS,
    I8,
    I16,
    I32,
    WORDS,
    Address,
    Pointer,
    as_float32,
    as_int16,
    inline,
    primitive,
)
from warmkv.kernels.cpu.program import Kernel
from warmkv.kernels.cpu.target import HALF, LANES
from warmkv.kernels.cpu.vector import join
from warmkv.kernels.interface import BlockShapes, Heads

INT16_PAIRS, INT8_PAIRS = PAIRS = torch.int32, torch.int16  # the blocks' dtypes
_TOP_VALUE = 4095  # so one element of a span's 256 values has a length under 2**16
_TOP_BYTE = 127


def block_shapes(heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
    strips, vectors = -(-block_size // HALF), -(-heads.size // LANES)
    keys = heads.kv, strips, heads.size // 2 + 2 * 4 // dtype.itemsize, HALF
    return keys, (heads.kv, vectors, -(-block_size // 2), LANES)


@inline
def scales_of(p: Paged, key: Pointer, lane: int) -> Pointer:
    """The scale of a key in that lane of its strip. Its value's is HALF further on."""
    return as_float32(key + (p.head_size // 2 * HALF - lane)) + lane


def _emit_load_pairs(builder: ir.IRBuilder, pairs: Address, count: int) -> ir.Value:
    if pairs.storage == "int32":
        return emit_load_words(builder, pairs, count)
    narrow = builder.load(pairs.to(builder, ir.VectorType(I8, 2 * count)), align=1)
    return builder.bitcast(
        builder.sext(narrow, ir.VectorType(I16, 2 * count)), ir.VectorType(I32, count)
    )


@primitive(WORDS)
def load_pairs(builder: ir.IRBuilder, pairs: Address) -> ir.Value:
    """As 16-bit integers."""
    return _emit_load_pairs(builder, pairs, LANES)


@primitive(WORDS)
def load_pair_halves(builder: ir.IRBuilder, low: Address, high: Address) -> ir.Value:
    return join(builder, *(_emit_load_pairs(builder, half, HALF) for half in (low, high)))


@inline
def pairs_in_block(p: Paged) -> int:
    return ((1 << p.block_shift) + 1) >> 1


@inline
def value_at(p: Paged, table: Pointer, head: int, position: int, column: int) -> Pointer:
    """LANES elements from `column` on, of the pair of tokens that includes `position`."""
    block, slot = table[position >> p.block_shift], position & ((1 << p.block_shift) - 1)
    first = block * p.value_stride + (head * p.value_width + column) * pairs_in_block(p)
    return p.values + (first + (slot >> 1) * LANES)


@primitive(types.none)
def _store_in_pair(builder: ir.IRBuilder, pair: Address, index: ir.Value, short: Address) -> None:
    """Half of a pair alone, since another thread may be writing the other half."""
    element, value = ir.IntType(BITS[pair.storage] // 2), builder.load(short.to(builder, I16))
    place = builder.gep(pair.to(builder, element), [index])
    builder.store(value if element.width == 16 else builder.trunc(value, element), place)


@primitive(types.none)
def _clear_pair(builder: ir.IRBuilder, pair: Address) -> None:
    element = ir.IntType(BITS[pair.storage])
    builder.store(element(0), pair.to(builder, element))


@Kernel
def rotate_and_store(arguments: Any, token: int, previous_task: int, scratch: Pointer) -> None:
    r: Rotate = arguments[0]
    p, size, rounded = r.paged, r.paged.head_size, as_int16(scratch)
    position, table = p.positions[token], table_of(p, token)
    lane = position & (min(1 << p.block_shift, HALF) - 1)
    rotate_token(r, token)
    for head in range(p.kv_heads):
        key, strip = head_of(p, token, p.query_heads + head), key_at(p, table, head, position)
        value, scales = key + p.kv_heads * size, scales_of(p, strip, lane)
        if per_word(p.keys) == 1:
            scales[0], scales[HALF] = (
                scale_by_length(key, size),
                scale_by_peak(value, size, _TOP_VALUE),
            )
        else:
            scales[0], scales[HALF] = (
                scale_by_peak(key, size, _TOP_BYTE),
                scale_by_peak(value, size, _TOP_BYTE),
            )

        round_group(rounded, key, size, scales[0])
        for pair in range(size // 2):
            for index in range(2):
                _store_in_pair(strip + pair * HALF, index, rounded + (2 * pair + index))

        round_group(rounded, value, size, scales[HALF])
        for column in range(0, size, LANES):
            pairs = value_at(p, table, head, position, column)
            if p.block_shift == 0:  # no token will fill the pair's other half
                for i in range(LANES):
                    _clear_pair(pairs + i)
            for i in range(LANES):
                _store_in_pair(pairs + i, position & min(p.block_shift, 1), rounded + (column + i))
