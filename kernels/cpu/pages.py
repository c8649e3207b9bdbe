"""The layout of a KV page, and the kernel that rotates queries and keys and fills the pages.

Keys are `[kv heads, strips, head size, HALF]`: a strip holds HALF keys side by side, so that a
query meets them as it would a panel of weights. Values are `[kv heads, page size, value width]`.
"""

from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.memory import round_up
from warmkv.kernels.cpu.native import Pointer, inline
from warmkv.kernels.cpu.norm import normalize
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load_up_to, store, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES
from warmkv.kernels.interface import Batch, Heads, Pages, Rotation


def page_shapes(heads: Heads, page_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    strips, value_width = -(-page_size // HALF), round_up(heads.size, LANES)
    return (heads.kv, strips, heads.size, HALF), (heads.kv, page_size, value_width)


class Paged(NamedTuple):
    """A batch and the pages of one layer, as kernels that read or write them take it."""

    qkv: Pointer
    query_heads: int
    kv_heads: int
    head_size: int
    keys: Pointer
    values: Pointer
    page_shift: int  # a page holds 1 << page_shift tokens
    strips: int
    value_width: int
    positions: Pointer
    sequence_ids: Pointer
    page_table: Pointer
    table_width: int


def paged(qkv: Tensor, heads: Heads, pages: Pages, batch: Batch) -> Paged:
    return Paged(
        qkv,
        *heads,
        pages.keys,
        pages.values,
        pages.page_size.bit_length() - 1,
        pages.keys.shape[2],
        pages.values.shape[3],
        batch.positions,
        batch.sequence_ids,
        batch.page_table,
        batch.page_table.stride(0),
    )


@inline
def table_of(p: Paged, token: int) -> Pointer:
    return p.page_table + p.sequence_ids[token] * p.table_width


@inline
def head_of(p: Paged, token: int, head: int) -> Pointer:
    return p.qkv + (token * (p.query_heads + 2 * p.kv_heads) + head) * p.head_size


@inline
def key_at(p: Paged, table: Pointer, head: int, position: int) -> Pointer:
    """The key's first element. The next one is HALF further on."""
    page, slot = table[position >> p.page_shift], position & ((1 << p.page_shift) - 1)
    strip = (page * p.kv_heads + head) * p.strips + slot // HALF
    return p.keys + (strip * p.head_size * HALF + slot % HALF)


@inline
def value_at(p: Paged, table: Pointer, head: int, position: int) -> Pointer:
    page, slot = table[position >> p.page_shift], position & ((1 << p.page_shift) - 1)
    return p.values + (((page * p.kv_heads + head) << p.page_shift) + slot) * p.value_width


class RotateAndStore(NamedTuple):
    paged: Paged
    angles: Pointer
    query_norm: Pointer
    key_norm: Pointer
    query_epsilon: float
    key_epsilon: float


def rotate_and_store(target: Paged, rotation: Rotation, tokens: int) -> Call:
    query_norm, query_epsilon = rotation.query_norm or (None, 0)
    key_norm, key_epsilon = rotation.key_norm or (None, 0)
    arguments = RotateAndStore(
        target, rotation.table, query_norm, key_norm, float(query_epsilon), float(key_epsilon)
    )
    return _rotate_and_store.call(arguments, tokens)


@inline
def _rotate(head: Pointer, size: int, angles: Pointer, norm: Pointer, epsilon: float) -> None:
    if norm is not None:
        normalize(head, head, norm, epsilon, size)
    half = size // 2
    for i in range(0, half, LANES):
        rest = half - i
        cos, sin = load_up_to(angles + i, rest, 0.0), load_up_to(angles + (half + i), rest, 0.0)
        first, second = load_up_to(head + i, rest, 0.0), load_up_to(head + (half + i), rest, 0.0)
        store_up_to(head + i, first * cos - second * sin, rest)
        store_up_to(head + (half + i), second * cos + first * sin, rest)


@Kernel
def _rotate_and_store(arguments: Any, token: int, previous_task: int, scratch: Pointer) -> None:
    a: RotateAndStore = arguments[0]
    p, size = a.paged, a.paged.head_size
    position, table = p.positions[token], table_of(p, token)
    angles = a.angles + position * size
    for head in range(p.query_heads):
        _rotate(head_of(p, token, head), size, angles, a.query_norm, a.query_epsilon)
    for head in range(p.kv_heads):
        key, key_slot = head_of(p, token, p.query_heads + head), key_at(p, table, head, position)
        _rotate(key, size, angles, a.key_norm, a.key_epsilon)
        for i in range(size):
            key_slot[i * HALF] = key[i]
        value, value_slot = key + p.kv_heads * size, value_at(p, table, head, position)
        for i in range(0, size, LANES):
            store(value_slot + i, load_up_to(value + i, size - i, 0.0))
