"""KV blocks on a GPU, and the rotation before keys are stored.

A block of keys, or of values, is `[block size, KV heads, head size]`. In 8 bits, a float32 scale
for each token and head follows that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels.interface import Batch, Heads, KVBlocks, Rotation

TOP_CODE = tl.constexpr(127)
LEAST_PEAK = tl.constexpr(1e-16)


def block_shape(heads: Heads, block_size: int, dtype: torch.dtype) -> tuple[int, ...]:
    if dtype != torch.int8:
        return block_size, heads.kv, heads.size
    return (16 * triton.cdiv(block_size * heads.kv * (heads.size + 4), 16),)


def rotate_and_store(
    qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
) -> None:
    group, rotated = heads.query // heads.kv, rotation.table.shape[1]
    _rotate_and_store[len(qkv), heads.kv](
        *(qkv, kv.keys, kv.values, rotation.table if rotated else None),
        *(rotation.query_norm or (None, 0.0)),
        *(rotation.key_norm or (None, 0.0)),
        *(rotation.value_norm or (None, 0.0)),
        *(batch.positions, batch.sequence_ids, batch.block_table, batch.block_table.stride(0)),
        qkv_stride=qkv.stride(0),
        stores=qkv.shape[1] > heads.query * heads.size,
        kv_heads=heads.kv,
        group=group,
        padded_group=triton.next_power_of_2(group),
        size=heads.size,
        padded_size=triton.next_power_of_2(heads.size),
        half=rotated // 2,
        block_size=kv.block_size,
        block_stride=kv.keys.stride(0),
        num_warps=min(triton.next_power_of_2(triton.cdiv(group * heads.size, 512)), 8),
    )


@triton.jit
def load_heads(
    pool: tl.tensor,
    blocks: tl.tensor,  # [keys, 1], as the offset of each one's block
    heads: tl.tensor,  # [keys, 1], counting through the block
    wanted: tl.tensor,  # [keys, 1]
    like: tl.tensor,  # has the result's type and padded size
    size: tl.constexpr,
    block_heads: tl.constexpr,
) -> tl.tensor:
    """Keys or values, and zeros where they are not wanted."""
    dims = tl.arange(0, like.shape[1])[None, :]
    loaded = tl.load(pool + (blocks + heads * size + dims), wanted & (dims < size), 0)
    if pool.dtype.element_ty == tl.int8:
        scales = tl.load(_scales(pool + blocks, size, block_heads) + heads, wanted, 0.0)
        loaded = (loaded.to(tl.float32) * scales).to(like.dtype)
    return loaded


@triton.jit
def _scales(block: tl.tensor, size: tl.constexpr, block_heads: tl.constexpr) -> tl.tensor:
    return (block + (block_heads * size + 3) // 4 * 4).to(tl.pointer_type(tl.float32))


@triton.jit
def _store_head(
    block: tl.tensor, head: tl.tensor, x: tl.tensor, size: tl.constexpr, block_heads: tl.constexpr
) -> None:
    """`x` is `[1, padded size]` float32, with zeros as padding. NaN ends up in the scale."""
    dims = tl.arange(0, x.shape[1])[None, :]
    if block.dtype.element_ty == tl.int8:
        scale = (tl.maximum(tl.max(tl.abs(x)), LEAST_PEAK) + tl.sum(x * 0)) / TOP_CODE
        tl.store(_scales(block, size, block_heads) + head, scale)
        x = tl.floor(x / scale + 0.5)
    tl.store(block + head * size + dims, x.to(block.dtype.element_ty), dims < size)


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["positions", "sequence_ids"],
)
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    query_epsilon: tl.tensor,
    key_norm: tl.tensor,
    key_epsilon: tl.tensor,
    value_norm: tl.tensor,
    value_epsilon: tl.tensor,
    positions: tl.tensor,
    sequence_ids: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    qkv_stride: tl.constexpr,
    stores: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    padded_group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    half: tl.constexpr,  # of the rotated elements
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
) -> None:
    """One KV head of one token, and that head's group of queries."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + token).to(tl.int64)
    table = block_table + tl.load(sequence_ids + token).to(tl.int64) * table_stride
    block = tl.load(table + position // block_size).to(tl.int64) * block_stride
    head = position % block_size * kv_heads + kv_head
    members, dims = tl.arange(0, padded_group)[:, None], tl.arange(0, padded_size)[None, :]
    inside, row = dims < size, qkv + token * qkv_stride

    queries, in_group = row + (kv_head * group + members) * size, inside & (members < group)
    rotated = _rotate(
        queries, dims, in_group, angles, position, query_norm, query_epsilon, size, half
    )
    tl.debug_barrier()  # each element is also read for its partner
    tl.store(queries + dims, rotated, in_group)
    if stores:
        key = row + (kv_heads * group + kv_head) * size
        rotated = _rotate(key, dims, inside, angles, position, key_norm, key_epsilon, size, half)
        _store_head(keys + block, head, rotated, size, block_size * kv_heads)
        value = _rotate(
            key + kv_heads * size, dims, inside, None, position, value_norm, value_epsilon, size, 0
        )
        _store_head(values + block, head, value, size, block_size * kv_heads)


@triton.jit
def _rotate(
    heads: tl.tensor,  # pointers to their starts
    dims: tl.tensor,
    inside: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    size: tl.constexpr,
    half: tl.constexpr,
) -> tl.tensor:
    is_first, turns = dims < half, dims < 2 * half
    partners = tl.where(is_first, dims + half, dims - half)
    own = tl.load(heads + dims, inside, 0.0).to(tl.float32)
    other = tl.load(heads + partners, inside & turns, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / size + epsilon)
        own *= scale * tl.load(norm + dims, dims < size, 0.0).to(tl.float32)
        other *= scale * tl.load(norm + partners, turns, 0.0).to(tl.float32)
    if angles is not None:
        pairs = angles + position * 2 * half + tl.where(is_first, dims, partners)
        cos, sin = tl.load(pairs, turns, 1.0), tl.load(pairs + half, turns, 0.0)
        own = own * cos + tl.where(is_first, -other, other) * sin
    return own
