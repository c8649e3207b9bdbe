"""Paged attention in Triton, for any mix of prefill and decode.

A program takes one KV head and a few consecutive tokens of one sequence, so that each key is loaded
once for a whole group of query heads. Keys come in tiles, and tiles in splits: split `s` has
`s + 1` tiles. So both the length and the number of splits grow with the root of the context, and
their edges lie at fixed positions.

A small step spreads its splits over many programs, and a second kernel folds their results in
order. Under `exact`, a large step folds the same splits in the same order within one program, so a
token's result does not depend on the step that computes it. Keys that a token cannot see, and
whole splits of them, change none of its bits.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels.cuda.blocks import load_heads
from warmkv.kernels.cuda.rowwise import soft_capped
from warmkv.kernels.interface import PLAIN_SCORING, Batch, Heads, KVBlocks, Scoring

MOST_SPLIT_HEADS = 512  # tokens times KV heads; a larger step fills the GPU without splitting
WANTED_PROGRAMS = 1024

NO_WINDOW = 2**30
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are in base 2
NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN


class Tile(NamedTuple):
    rows: int  # tokens times the query heads of a group
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    narrow: Tile
    wide: Tile
    exact: Tile  # for every step: shape decides the order of sums


TILES = Tiles(
    narrow=Tile(rows=16, keys=64, warps=4, stages=5),  # the block table takes half of the stages
    wide=Tile(rows=128, keys=64, warps=8, stages=2),
    exact=Tile(rows=32, keys=64, warps=4, stages=3),
)
LARGE_HEAD_TILES = Tiles(  # for heads above 128, within the same registers and shared memory
    narrow=Tile(rows=16, keys=32, warps=4, stages=5),
    wide=Tile(rows=64, keys=32, warps=8, stages=2),
    exact=Tile(rows=16, keys=32, warps=8, stages=3),
)


@dataclass(frozen=True)
class TritonAttention:
    exact: bool = False
    name = "Triton"

    def __call__(
        self,
        out: Tensor,
        qkv: Tensor,
        heads: Heads,
        kv: KVBlocks,
        batch: Batch,
        window: int | None,
        scoring: Scoring = PLAIN_SCORING,
    ) -> None:
        tokens, (sequences, most_blocks) = len(qkv), batch.block_table.shape
        spread = tokens * heads.kv <= MOST_SPLIT_HEADS
        narrow, wide, exact = TILES if heads.size <= 128 else LARGE_HEAD_TILES
        tile = exact if self.exact else narrow if spread or batch.longest_query == 1 else wide
        group = heads.query // heads.kv
        rows = max(tile.rows, triton.next_power_of_2(group))
        query_tiles = sequences + (tokens - sequences) // (rows // group)

        # The grid depends on shapes alone, never on context lengths, so that a graph can replay it.
        splits = (math.isqrt(8 * (most_blocks * kv.block_size // tile.keys) + 1) + 1) // 2
        workers = min(splits, triton.cdiv(WANTED_PROGRAMS, query_tiles * heads.kv)) if spread else 1
        partials = statistics = None
        if spread:
            partials = qkv.new_empty(tokens, heads.query, splits, heads.size, dtype=torch.float32)
            statistics = qkv.new_empty(tokens, heads.query, splits, 2, dtype=torch.float32)
        shared = {
            "sinks": scoring.sinks,
            "splits": splits,
            "window": window or NO_WINDOW,
            "size": heads.size,
            "padded_size": max(16, triton.next_power_of_2(heads.size)),
            "tile_keys": tile.keys,
            # The compiler could otherwise fuse the same formula differently in two kernels.
            "enable_fp_fusion": not self.exact,
        }
        _attend[query_tiles, heads.kv, workers](
            *(out, partials, statistics, qkv, kv.keys, kv.values),
            *(batch.positions, batch.query_starts, batch.block_table),
            table_stride=batch.block_table.stride(0),
            sequences=sequences,
            scale=scoring.scale_for(heads.size) * LOG2_E.value,
            soft_cap=scoring.soft_cap and scoring.soft_cap * LOG2_E.value,
            kv_heads=heads.kv,
            group=group,
            block_size=kv.block_size,
            block_stride=kv.keys.stride(0),
            tile_rows=rows,
            folds=self.exact,
            num_warps=tile.warps,
            num_stages=tile.stages,
            # Or ptxas spills to fit one more program.
            maxnreg=255 if self.exact or heads.size > 128 else None,
            **shared,
        )
        if spread:
            _merge[tokens, heads.query](
                out, partials, statistics, batch.positions, num_warps=1, **shared
            )


@triton.jit(
    do_not_specialize=["table_stride", "sequences", "splits", "window"],
    do_not_specialize_on_alignment=["positions"],
)
def _attend(
    out: tl.tensor,  # [tokens, query heads, size]
    partials: tl.tensor,  # [tokens, query heads, splits, size], or None to write `out`
    statistics: tl.tensor,  # [tokens, query heads, splits, 2]: greatest score, sum of weights
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    sinks: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    folds: tl.constexpr,
) -> None:
    sequence, first_token, stop_token = _find_tokens(query_starts, sequences, tile_rows // group)
    if first_token >= stop_token:
        return
    kv_head, rows, dims = tl.program_id(1), tl.arange(0, tile_rows), tl.arange(0, padded_size)
    is_real = first_token + rows // group < stop_token
    in_tile = tl.minimum(rows // group, stop_token - first_token - 1)  # spare rows repeat the last
    token = (first_token + in_tile).to(tl.int64)
    head = kv_head * group + rows % group
    in_head = dims[None, :] < size
    query_row = token * (group + 2) * kv_heads + head
    queries = tl.load(qkv + query_row[:, None] * size + dims[None, :], in_head, 0.0)
    out_row = token * group * kv_heads + head

    first_position = tl.load(positions + first_token)
    stop_key = first_position + stop_token - first_token
    first_tile = tl.maximum(first_position - window + 1, 0) // tile_keys
    stop_tile = tl.cdiv(stop_key, tile_keys)
    table = block_table + sequence.to(tl.int64) * table_stride
    context = (keys, values, kv_head, table, stop_key)
    asking = (queries, first_position + in_tile, window, scale)

    if partials is None and not folds:
        top, total, sums = _attend_to_tiles(
            asking,
            soft_cap,
            context,
            first_tile,
            stop_tile,
            kv_heads,
            size,
            block_size,
            block_stride,
            tile_keys,
        )
    else:
        top = tl.full([tile_rows, 1], NO_SCORE, tl.float32)
        total = tl.zeros([tile_rows, 1], tl.float32)
        sums = tl.zeros([tile_rows, padded_size], tl.float32)
        first_split = _split_of(first_tile) + tl.program_id(2)
        for split in range(first_split, _split_of(stop_tile - 1) + 1, tl.num_programs(2)):
            edge = split * (split + 1) // 2
            start, stop = tl.maximum(edge, first_tile), tl.minimum(edge + split + 1, stop_tile)
            its_top, its_total, its_sums = _attend_to_tiles(
                asking,
                soft_cap,
                context,
                start,
                stop,
                kv_heads,
                size,
                block_size,
                block_stride,
                tile_keys,
            )
            if partials is None:
                top, total, sums = _fold(top, total, sums, its_top, its_total, its_sums)
            else:
                entry = (out_row * splits + split)[:, None]
                tl.store(statistics + 2 * entry, its_top, is_real[:, None])
                tl.store(statistics + 2 * entry + 1, its_total, is_real[:, None])
                tl.store(
                    partials + entry * size + dims[None, :], its_sums, is_real[:, None] & in_head
                )
    if partials is None:
        target = out + out_row[:, None] * size + dims[None, :]
        tl.store(
            target, _finish(top, total, sums, sinks, head[:, None]), is_real[:, None] & in_head
        )


@triton.jit
def _find_tokens(
    query_starts: tl.tensor, sequences: tl.tensor, tile_tokens: tl.constexpr
) -> tl.tuple:
    """This program's sequence and its range of the batch's tokens, which may be empty.

    Sequence `s` has the programs from `s + (query_starts[s] - s) // tile_tokens` on. That is enough
    for its tokens, and in a step that only decodes there is nothing to search.
    """
    program = tl.program_id(0)
    low = tl.maximum(program - (tl.num_programs(0) - sequences), 0)
    high = tl.minimum(program, sequences - 1)
    while low < high:
        middle = (low + high + 1) // 2
        is_before = middle + (tl.load(query_starts + middle) - middle) // tile_tokens <= program
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle - 1)
    start = tl.load(query_starts + low)
    first = start + (program - low - (start - low) // tile_tokens) * tile_tokens
    return low, first, tl.minimum(first + tile_tokens, tl.load(query_starts + low + 1))


@triton.jit
def _attend_to_tiles(
    asking: tl.tuple,
    soft_cap: tl.tensor,
    context: tl.tuple,
    first_tile: tl.tensor,
    stop_tile: tl.tensor,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
    tile_keys: tl.constexpr,
) -> tl.tuple:
    """Each row's greatest score, its sum of weights and its weighted sum of values."""
    queries, query_positions, window, scale = asking
    keys, values, kv_head, table, stop_key = context
    top = tl.full([queries.shape[0]], NO_SCORE, tl.float32)
    total = tl.zeros([queries.shape[0]], tl.float32)
    sums = tl.zeros(queries.shape, tl.float32)
    for tile in range(first_tile, stop_tile):
        key_positions = tile * tile_keys + tl.arange(0, tile_keys)
        is_written = key_positions < stop_key  # the other slots may hold NaN
        block = tl.load(table + key_positions // block_size, is_written, 0).to(tl.int64)
        blocks, wanted = block[:, None] * block_stride, is_written[:, None]
        heads = key_positions[:, None] % block_size * kv_heads + kv_head
        loaded = load_heads(keys, blocks, heads, wanted, queries, size, block_size * kv_heads)
        scores = tl.dot(queries, tl.trans(loaded)) * scale
        if soft_cap is not None:
            scores = soft_capped(scores, soft_cap)
        distance = query_positions[:, None] - key_positions[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        loaded = load_heads(values, blocks, heads, wanted, queries, size, block_size * kv_heads)
        sums = tl.dot(weights.to(queries.dtype), loaded, sums * shrink[:, None])
    return top[:, None], total[:, None], sums


@triton.jit(do_not_specialize=["splits", "window"], do_not_specialize_on_alignment=["positions"])
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Fold the splits that one head of one token can see."""
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    position, dims = tl.load(positions + tl.program_id(0)), tl.arange(0, padded_size)
    first_split = _split_of(tl.maximum(position - window + 1, 0) // tile_keys)
    top, total = tl.full([], NO_SCORE, tl.float32), tl.full([], 0, tl.float32)
    sums = tl.zeros([padded_size], tl.float32)
    for split in tl.range(first_split, _split_of(position // tile_keys) + 1, loop_unroll_factor=4):
        entry = row * splits + split
        its_top, its_total = tl.load(statistics + 2 * entry), tl.load(statistics + 2 * entry + 1)
        its_sums = tl.load(partials + entry * size + dims, dims < size, 0.0)
        top, total, sums = _fold(top, total, sums, its_top, its_total, its_sums)
    tl.store(
        out + row * size + dims, _finish(top, total, sums, sinks, tl.program_id(1)), dims < size
    )


@triton.jit
def _fold(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    its_top: tl.tensor,
    its_total: tl.tensor,
    its_sums: tl.tensor,
) -> tl.tuple:
    new_top = tl.maximum(top, its_top)
    ours, its = tl.exp2(top - new_top), tl.exp2(its_top - new_top)
    return new_top, total * ours + its_total * its, sums * ours + its_sums * its


@triton.jit
def _finish(
    top: tl.tensor, total: tl.tensor, sums: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - top)  # infinity gives 0, rightly
    return sums * (1 / total)


@triton.jit
def _split_of(tile: tl.tensor) -> tl.tensor:
    """The greatest `s` with `s * (s + 1) / 2 <= tile`. The 2, not 1, allows for a rough root."""
    return (tl.sqrt((8 * tile + 2).to(tl.float32)).to(tl.int32) - 1) // 2
