"""The fused kernels between matmuls. A program sees one token, so batches cannot matter."""

import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels.interface import Batch, Heads, KVBlocks, Norm, Rotation

GATE_TILE = 1024


def add_norm(out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
    tokens, features = residual.shape
    padded = triton.next_power_of_2(features)
    _add_norm[tokens,](
        *(out, residual, delta, norm.weight, norm.epsilon, features, padded),
        num_warps=min(max(padded // 512, 1), 16),
    )


def silu_multiply(out: Tensor, gate_up: Tensor) -> None:
    tokens, features = out.shape
    _silu_multiply[tokens, triton.cdiv(features, GATE_TILE)](out, gate_up, features, GATE_TILE)


def rotate_and_store(
    qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
) -> None:
    group = heads.query // heads.kv
    _rotate_and_store[len(qkv), heads.kv](
        *(qkv, kv.keys, kv.values, rotation.table),
        *(rotation.query_norm or (None, 0.0)),
        *(rotation.key_norm or (None, 0.0)),
        *(batch.positions, batch.sequence_ids, batch.block_table, batch.block_table.stride(0)),
        group=group,
        padded_group=triton.next_power_of_2(group),
        half=heads.size // 2,
        padded_half=triton.next_power_of_2(heads.size // 2),
        block_size=kv.block_size,
        num_warps=1,  # a second could read a query that the first has already rotated
    )


@triton.jit
def _add_norm(
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    features: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    columns = tl.arange(0, padded)
    offsets, inside = tl.program_id(0).to(tl.int64) * features + columns, columns < features
    x = tl.load(residual + offsets, inside, 0.0)
    if delta is not None:
        x = (x.to(tl.float32) + tl.load(delta + offsets, inside, 0.0).to(tl.float32)).to(x.dtype)
    wide = x.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide) / features + epsilon)
    # The sum is a barrier: every thread has now read what these stores overwrite.
    if delta is not None:
        tl.store(residual + offsets, x, inside)
    tl.store(out + offsets, normed * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _silu_multiply(
    out: tl.tensor, gate_up: tl.tensor, features: tl.tensor, tile: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * features
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < features
    gate = tl.load(gate_up + 2 * row + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + features + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row + columns, gate * tl.sigmoid(gate) * up, inside)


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
    positions: tl.tensor,
    sequence_ids: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    group: tl.constexpr,
    padded_group: tl.constexpr,
    half: tl.constexpr,
    padded_half: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """One KV head of one token, and that head's group of queries."""
    token, kv_head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    position = tl.load(positions + token).to(tl.int64)
    table = block_table + tl.load(sequence_ids + token).to(tl.int64) * table_stride
    slot = tl.load(table + position // block_size).to(tl.int64) * block_size + position % block_size
    size: tl.constexpr = 2 * half
    members, dims = tl.arange(0, padded_group)[:, None], tl.arange(0, padded_half)[None, :]
    inside = dims < half
    cos = tl.load(angles + position * size + dims, inside, 0.0)
    sin = tl.load(angles + position * size + half + dims, inside, 0.0)

    row = qkv + token * (group + 2) * kv_heads * size + dims
    queries, in_group = row + (kv_head * group + members) * size, inside & (members < group)
    _rotate(queries, queries, in_group, cos, sin, query_norm, query_epsilon, half)
    key, cached = row + (kv_heads * group + kv_head) * size, (slot * kv_heads + kv_head) * size
    _rotate(keys + cached + dims, key, inside, cos, sin, key_norm, key_epsilon, half)
    for start in tl.static_range(0, size, half):
        value = tl.load(key + kv_heads * size + start, inside)
        tl.store(values + cached + start + dims, value, inside)


@triton.jit
def _rotate(
    target: tl.tensor,  # [heads, padded half], pointing at the first halves
    source: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    half: tl.constexpr,
) -> None:
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + half, inside, 0.0).to(tl.float32)
    if norm is not None:
        dims = tl.arange(0, first.shape[1])[None, :]
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        scale = tl.rsqrt(squares / (2 * half) + epsilon)
        first *= scale * tl.load(norm + dims, dims < half, 0.0).to(tl.float32)
        second *= scale * tl.load(norm + half + dims, dims < half, 0.0).to(tl.float32)
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + half, second * cos + first * sin, inside)
