"""Paged attention in Triton, for any mix of prefill and decode.

A program takes one KV head of a task from `attention_plan`, so that each key is loaded once for all
the task's tokens and a whole group of query heads. Grids depend on shapes alone, never on the plan,
so that a graph can replay them: a program goes on to further tasks, or finds none.

Under `exact`, every task has the same tile and folds its splits in order. Keys that a token cannot
see, and whole splits of them, change none of its bits. So its result does not depend on the plan.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels.cuda import attention_plan
from warmkv.kernels.cuda.attention_plan import NO_WINDOW, Planner, Section, Task
from warmkv.kernels.cuda.blocks import load_heads
from warmkv.kernels.cuda.rowwise import soft_capped
from warmkv.kernels.cuda.tuning import Shapes, Tuner, shape
from warmkv.kernels.interface import PLAIN_SCORING, Batch, Heads, KVBlocks, Scoring

MOST_MERGING_TOKENS = 256  # at a time

LOG2_E = tl.constexpr(math.log2(math.e))  # scores are in base 2
NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN
HEADER, TASK_FIELDS = tl.constexpr(attention_plan.HEADER), tl.constexpr(len(Task._fields))
MERGES, NO_PARTIAL = tl.constexpr(int(Section.MERGES)), tl.constexpr(attention_plan.NO_PARTIAL)


class Tile(NamedTuple):
    rows: int  # tokens times the query heads of a group
    shapes: Shapes

    @classmethod
    def of(cls, rows: int, warps: int, stages: tuple[int, ...]) -> "Tile":
        """Stages only prefetch, so that the tuner's choice changes no sum."""
        return cls(rows, tuple(shape(warps=warps, stages=it) for it in stages))

    def rows_for(self, heads: Heads) -> int:
        return int(max(self.rows, triton.next_power_of_2(heads.query // heads.kv)))

    def tokens_for(self, heads: Heads) -> int:
        return self.rows_for(heads) // (heads.query // heads.kv)


class Tiles(NamedTuple):
    keys: int
    narrow: Tile
    wide: Tile
    exact: Tile  # for every task: shape decides the order of sums


# The block table takes half of the stages.
TILES = Tiles(64, Tile.of(16, 4, (5, 3, 7)), Tile.of(128, 8, (3, 5)), Tile.of(32, 4, (3, 5)))
# For heads above 128, within the same registers and shared memory.
LARGE_HEAD_TILES = Tiles(32, Tile.of(16, 4, (5, 3)), Tile.of(64, 8, (3, 5)), Tile.of(16, 8, (3, 5)))
# And above 256.
HUGE_HEAD_TILES = Tiles(16, Tile.of(16, 8, (3, 5)), Tile.of(16, 8, (3, 5)), Tile.of(16, 8, (3, 5)))


@dataclass(frozen=True)
class TritonAttention:
    tuner: Tuner
    exact: bool
    name = "Triton"

    def planner(self, heads: Heads, block_size: int, window: int | None = None) -> Planner:
        keys, narrow, wide = self._tiles(heads)
        tokens = narrow.tokens_for(heads), wide.tokens_for(heads)
        return Planner(heads.kv, block_size, keys, *tokens, self.exact, window or NO_WINDOW)

    def _tiles(self, heads: Heads) -> tuple[int, Tile, Tile]:
        by_size = TILES, LARGE_HEAD_TILES, HUGE_HEAD_TILES
        keys, narrow, wide, exact = by_size[(heads.size > 128) + (heads.size > 256)]
        return (keys, exact, exact) if self.exact else (keys, narrow, wide)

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
        assert batch.attention_plan is not None
        tokens, (tile_keys, narrow, wide) = len(qkv), self._tiles(heads)
        most_partials = attention_plan.most_partials(exact=self.exact)
        partials, statistics = (
            qkv.new_empty(most_partials, heads.query, width, dtype=torch.float32)
            for width in (heads.size, 2)
        )
        shared = {
            "out": out,
            "partials": partials,
            "statistics": statistics,
            "plan": batch.attention_plan,
            "sinks": scoring.sinks,
            "size": heads.size,
            "padded_size": max(16, triton.next_power_of_2(heads.size)),
            # The compiler could otherwise fuse the same formula differently in two kernels.
            "enable_fp_fusion": not self.exact,
        }

        def run(section: Section, tile: Tile, whole_tasks: int) -> None:
            programs = whole_tasks + triton.cdiv(attention_plan.WANTED_PROGRAMS, heads.kv)
            self.tuner.launch(
                _attend,
                lambda _: (heads.kv, min(programs, attention_plan.MOST_PIECES * tokens, 2**16 - 1)),
                tile.shapes,
                ["size", "group", "tile_rows"],
                qkv=qkv,
                qkv_stride=qkv.stride(0),
                keys=kv.keys,
                values=kv.values,
                positions=batch.positions,
                block_table=batch.block_table,
                table_stride=batch.block_table.stride(0),
                tokens=tokens,
                section=int(section),
                window=window or NO_WINDOW,
                scale=scoring.scale_for(heads.size) * LOG2_E.value,
                soft_cap=scoring.soft_cap and scoring.soft_cap * LOG2_E.value,
                kv_heads=heads.kv,
                group=heads.query // heads.kv,
                block_size=kv.block_size,
                block_stride=kv.keys.stride(0),
                tile_rows=tile.rows_for(heads),
                tile_keys=tile_keys,
                exact=self.exact,
                # Or ptxas spills to fit one more program.
                maxnreg=255 if self.exact or heads.size > 128 else None,
                **shared,
            )

        narrow_tokens, wide_tokens = narrow.tokens_for(heads), wide.tokens_for(heads)
        query_tiles = tokens // wide_tokens
        if min(tokens, wide_tokens) > narrow_tokens:
            run(Section.WIDE_TASKS, wide, query_tiles)
        run(Section.NARROW_TASKS, narrow, len(batch.block_table) + query_tiles * self.exact)
        _merge[heads.query, min(tokens, MOST_MERGING_TOKENS)](num_warps=1, **shared)


@triton.jit(
    do_not_specialize=["table_stride", "tokens", "section", "window"],
    do_not_specialize_on_alignment=["positions"],
)
def _attend(
    out: tl.tensor,  # [tokens, query heads, size]
    partials: tl.tensor,  # [partial results, query heads, size]
    statistics: tl.tensor,  # [partial results, query heads, 2]: greatest score, sum of weights
    plan: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    section: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    sinks: tl.tensor,
    qkv_stride: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    exact: tl.constexpr,
) -> None:
    kv_head, rows, dims = tl.program_id(0), tl.arange(0, tile_rows), tl.arange(0, padded_size)
    head, in_head = kv_head * group + rows % group, dims[None, :] < size
    tasks, task_count = _rows_of(plan, section)
    for index in range(tl.program_id(1), task_count, tl.num_programs(1)):
        task = tasks + index * TASK_FIELDS
        count, start_key, stop_key = tl.load(task + 1), tl.load(task + 3), tl.load(task + 4)
        members = plan + HEADER + tokens + tl.load(task)
        token = tl.load(members + tl.minimum(rows // group, count - 1))  # spare rows repeat one
        query_row = token.to(tl.int64) * qkv_stride + head * size
        queries = tl.load(qkv + query_row[:, None] + dims[None, :], in_head, 0.0)
        query_positions = tl.load(positions + token)
        table = block_table + tl.load(task + 2).to(tl.int64) * table_stride

        asking = (queries, query_positions, window, scale)
        context = (keys, values, kv_head, table, stop_key)
        first_tile = tl.maximum(tl.min(query_positions) - window + 1, start_key) // tile_keys
        stop_tile = tl.cdiv(stop_key, tile_keys)
        if exact:
            top = tl.full([tile_rows, 1], NO_SCORE, tl.float32)
            total = tl.zeros([tile_rows, 1], tl.float32)
            sums = tl.zeros([tile_rows, padded_size], tl.float32)
            for split in range(_split_of(first_tile), _split_of(stop_tile - 1) + 1):
                edge = split * (split + 1) // 2
                start, stop = tl.maximum(edge, first_tile), tl.minimum(edge + split + 1, stop_tile)
                its = _attend_to_tiles(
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
                top, total, sums = _fold(top, total, sums, its[0], its[1], its[2])
        else:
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

        is_real, partial = (rows // group < count)[:, None], tl.load(task + 5)
        if partial == NO_PARTIAL:
            out_row = (token.to(tl.int64) * group * kv_heads + head)[:, None]
            result = _finish(top, total, sums, sinks, head[:, None])
            tl.store(out + out_row * size + dims[None, :], result, is_real & in_head)
        else:
            entry = ((tl.load(plan + HEADER + token) + partial) * group * kv_heads + head)[:, None]
            tl.store(statistics + 2 * entry, top, is_real)
            tl.store(statistics + 2 * entry + 1, total, is_real)
            tl.store(partials + entry * size + dims[None, :], sums, is_real & in_head)


@triton.jit
def _rows_of(plan: tl.tensor, section: tl.tensor) -> tl.tuple:
    """A pointer to the first, and their number."""
    return plan + tl.load(plan + 2 * section), tl.load(plan + 2 * section + 1)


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
    # The tiles that every row sees whole.
    first_seen = tl.cdiv(tl.maximum(tl.max(query_positions) - window + 1, 0), tile_keys)
    stop_seen = (tl.min(query_positions) + 1) // tile_keys
    first_key = tl.min(query_positions) - window + 1
    for tile in range(first_tile, stop_tile):
        key_positions = tile * tile_keys + tl.arange(0, tile_keys)
        # The other slots may hold NaN.
        is_written = (key_positions >= first_key) & (key_positions < stop_key)
        block = tl.load(table + key_positions // block_size, is_written, 0).to(tl.int64)
        blocks, wanted = block[:, None] * block_stride, is_written[:, None]
        heads = key_positions[:, None] % block_size * kv_heads + kv_head
        loaded = load_heads(keys, blocks, heads, wanted, queries, size, block_size * kv_heads)
        scores = tl.dot(queries, tl.trans(loaded)) * scale
        if soft_cap is not None:
            scores = soft_capped(scores, soft_cap)
        if (tile < first_seen) | (tile >= stop_seen):
            distance = query_positions[:, None] - key_positions[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        loaded = load_heads(values, blocks, heads, wanted, queries, size, block_size * kv_heads)
        sums = tl.dot(weights.to(queries.dtype), loaded, sums * shrink[:, None])
    return top[:, None], total[:, None], sums


@triton.jit
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    plan: tl.tensor,
    sinks: tl.tensor,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """Fold a token's partial results for one head."""
    head, heads, dims = tl.program_id(0), tl.num_programs(0), tl.arange(0, padded_size)
    merges, merge_count = _rows_of(plan, MERGES)
    for index in range(tl.program_id(1), merge_count, tl.num_programs(1)):
        token, count = tl.load(merges + 2 * index), tl.load(merges + 2 * index + 1)
        first = tl.load(plan + HEADER + token)
        top, total = tl.full([], NO_SCORE, tl.float32), tl.full([], 0, tl.float32)
        sums = tl.zeros([padded_size], tl.float32)
        for partial in tl.range(first, first + count, loop_unroll_factor=4):
            entry = partial * heads + head
            its_top = tl.load(statistics + 2 * entry)
            its_total = tl.load(statistics + 2 * entry + 1)
            its_sums = tl.load(partials + entry * size + dims, dims < size, 0.0)
            top, total, sums = _fold(top, total, sums, its_top, its_total, its_sums)
        target = out + (token.to(tl.int64) * heads + head) * size + dims
        tl.store(target, _finish(top, total, sums, sinks, head), dims < size)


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
