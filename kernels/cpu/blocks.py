"""A batch and its KV blocks as kernels take them, and the rotation before keys are stored.

In every arithmetic, keys are `[kv heads, strips, rows, HALF]`: a strip holds HALF keys side by
side, so that a query meets them as it would a panel of weights.
"""

from typing import NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.memory import round_up
from warmkv.kernels.cpu.native import Pointer, inline
from warmkv.kernels.cpu.rowwise import norm_arguments, normalized
from warmkv.kernels.cpu.storage import load_up_to, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES
from warmkv.kernels.interface import Batch, Heads, KVBlocks, Rotation


class Paged(NamedTuple):
    """A batch and the blocks of one layer."""

    qkv: Pointer
    qkv_stride: int
    query_heads: int
    kv_heads: int
    head_size: int
    keys: Pointer
    values: Pointer
    key_stride: int  # from block to block
    value_stride: int
    block_shift: int  # a block holds 1 << block_shift tokens
    strips: int
    strip_rows: int
    value_width: int  # the head size, in whole vectors
    positions: Pointer
    sequence_ids: Pointer
    block_table: Pointer
    table_width: int


def paged(qkv: Tensor, heads: Heads, kv: KVBlocks, batch: Batch) -> Paged:
    _, _, strips, strip_rows, _ = kv.keys.shape
    return Paged(
        qkv,
        qkv.stride(0),
        *heads,
        kv.keys,
        kv.values,
        kv.keys.stride(0),
        kv.values.stride(0),
        kv.block_size.bit_length() - 1,
        strips,
        strip_rows,
        round_up(heads.size, LANES),
        batch.positions,
        batch.sequence_ids,
        batch.block_table,
        batch.block_table.stride(0),
    )


@inline
def table_of(p: Paged, token: int) -> Pointer:
    return p.block_table + p.sequence_ids[token] * p.table_width


@inline
def head_of(p: Paged, token: int, head: int) -> Pointer:
    return p.qkv + (token * p.qkv_stride + head * p.head_size)


@inline
def key_at(p: Paged, table: Pointer, head: int, position: int) -> Pointer:
    """The key's first element. The next one is HALF further on."""
    block, slot = table[position >> p.block_shift], position & ((1 << p.block_shift) - 1)
    strip = head * p.strips + slot // HALF
    return p.keys + (block * p.key_stride + strip * p.strip_rows * HALF + slot % HALF)


class Rotate(NamedTuple):
    paged: Paged
    angles: Pointer
    rotated: int  # elements of a head
    query_norm: Pointer
    query_epsilon: float
    key_norm: Pointer
    key_epsilon: float
    value_norm: Pointer
    value_epsilon: float


def rotation_of(target: Paged, rotation: Rotation) -> Rotate:
    norms = *norm_arguments(rotation.query_norm), *norm_arguments(rotation.key_norm)
    return Rotate(
        target,
        rotation.table,
        rotation.table.shape[1],
        *norms,
        *norm_arguments(rotation.value_norm),
    )


@inline
def rotate_token(r: Rotate, token: int) -> None:
    """Rotate its queries and keys in place, and normalize its values."""
    p, size = r.paged, r.paged.head_size
    angles = r.angles + p.positions[token] * r.rotated
    for head in range(p.query_heads):
        query = head_of(p, token, head)
        _rotate(normalized(query, query, r.query_norm, r.query_epsilon, size), r.rotated, angles)
    for head in range(p.query_heads, p.query_heads + p.kv_heads):
        key = head_of(p, token, head)
        _rotate(normalized(key, key, r.key_norm, r.key_epsilon, size), r.rotated, angles)
        value = key + p.kv_heads * size
        normalized(value, value, r.value_norm, r.value_epsilon, size)


@inline
def _rotate(head: Pointer, size: int, angles: Pointer) -> None:
    half = size // 2
    for i in range(0, half, LANES):
        rest = half - i
        cos, sin = load_up_to(angles + i, rest, 0.0), load_up_to(angles + (half + i), rest, 0.0)
        first, second = load_up_to(head + i, rest, 0.0), load_up_to(head + (half + i), rest, 0.0)
        store_up_to(head + i, first * cos - second * sin, rest)
        store_up_to(head + (half + i), second * cos + first * sin, rest)
