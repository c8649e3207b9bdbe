"""KV blocks of 16-bit integers in pairs, with a scale for each token's key and value in each head.

A key strip has a row for each pair of elements, then one of the keys' scales and one of the
values'. Values are `[kv heads, value width / LANES, block size / 2, LANES]`, and there a pair is
one element of two neighbouring tokens.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from warmkv.kernels.cpu.blocks import Paged, Rotate, head_of, key_at, rotate_token, table_of
from warmkv.kernels.cpu.integer.rounding import round_group, scale_by_length, scale_by_peak
from warmkv.kernels.cpu.native import (
    I16,
    Address,
    Pointer,
    as_float32,
    as_int16,
    as_int32,
    inline,
    primitive,
)
from warmkv.kernels.cpu.program import Kernel
from warmkv.kernels.cpu.target import HALF, LANES
from warmkv.kernels.interface import BlockShapes, Heads

INT16_PAIRS = torch.int32  # the blocks' dtype
_TOP_VALUE = 4095  # so one element of a span's 256 values has a length under 2**16


def block_shapes(heads: Heads, block_size: int) -> BlockShapes:
    strips, vectors = -(-block_size // HALF), -(-heads.size // LANES)
    keys = heads.kv, strips, heads.size // 2 + 2, HALF
    return keys, (heads.kv, vectors, -(-block_size // 2), LANES)


@inline
def pairs_in_block(p: Paged) -> int:
    return ((1 << p.block_shift) + 1) >> 1


@inline
def value_at(p: Paged, table: Pointer, head: int, position: int, column: int) -> Pointer:
    """LANES elements from `column` on, of the pair of tokens that includes `position`."""
    block, slot = table[position >> p.block_shift], position & ((1 << p.block_shift) - 1)
    first = ((block * p.kv_heads + head) * p.value_width + column) * pairs_in_block(p)
    return p.values + (first + (slot >> 1) * LANES)


@primitive(types.none)
def _copy_short(builder: ir.IRBuilder, target: Address, source: Address) -> None:
    builder.store(builder.load(source.to(builder, I16)), target.to(builder, I16))


@Kernel
def rotate_and_store(arguments: Any, token: int, previous_task: int, scratch: Pointer) -> None:
    r: Rotate = arguments[0]
    p, size, rounded = r.paged, r.paged.head_size, as_int16(scratch)
    position, table = p.positions[token], table_of(p, token)
    rotate_token(r, token)
    for head in range(p.kv_heads):
        key, strip = head_of(p, token, p.query_heads + head), key_at(p, table, head, position)
        value, scales = key + p.kv_heads * size, as_float32(strip + size // 2 * HALF)
        scales[0], scales[HALF] = scale_by_length(key, size), scale_by_peak(value, size, _TOP_VALUE)

        round_group(rounded, key, size, scales[0])
        for pair in range(size // 2):
            strip[pair * HALF] = as_int32(rounded)[pair]

        round_group(rounded, value, size, scales[HALF])
        for column in range(0, size, LANES):
            pairs = value_at(p, table, head, position, column)
            if p.block_shift == 0:  # no token will fill the pair's other half
                for i in range(LANES):
                    pairs[i] = 0
            # Half a word at a time, since another thread may be writing the other half.
            halves = as_int16(pairs) + (position & min(p.block_shift, 1))
            for i in range(LANES):
                _copy_short(halves + 2 * i, rounded + (column + i))
