"""KV blocks of floats. Values are `[kv heads, block size, value width]`."""

from typing import Any

from warmkv.kernels.cpu.blocks import Paged, Rotate, head_of, key_at, rotate_token, table_of
from warmkv.kernels.cpu.memory import round_up
from warmkv.kernels.cpu.native import Pointer, inline
from warmkv.kernels.cpu.program import Kernel
from warmkv.kernels.cpu.storage import load_up_to, store
from warmkv.kernels.cpu.target import HALF, LANES
from warmkv.kernels.interface import BlockShapes, Heads


def block_shapes(heads: Heads, block_size: int) -> BlockShapes:
    strips, value_width = -(-block_size // HALF), round_up(heads.size, LANES)
    return (heads.kv, strips, heads.size, HALF), (heads.kv, block_size, value_width)


@inline
def value_at(p: Paged, table: Pointer, head: int, position: int) -> Pointer:
    block, slot = table[position >> p.block_shift], position & ((1 << p.block_shift) - 1)
    return p.values + (block * p.value_stride + ((head << p.block_shift) + slot) * p.value_width)


@Kernel
def rotate_and_store(arguments: Any, token: int, previous_task: int, scratch: Pointer) -> None:
    r: Rotate = arguments[0]
    p, size = r.paged, r.paged.head_size
    position, table = p.positions[token], table_of(p, token)
    rotate_token(r, token)
    for head in range(p.kv_heads):
        key, key_slot = head_of(p, token, p.query_heads + head), key_at(p, table, head, position)
        for i in range(size):
            key_slot[i * HALF] = key[i]
        value, value_slot = key + p.kv_heads * size, value_at(p, table, head, position)
        for i in range(0, size, LANES):
            store(value_slot + i, load_up_to(value + i, size - i, 0.0))
