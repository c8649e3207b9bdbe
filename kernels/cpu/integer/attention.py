"""Attention over blocks of integers.

Each span gives a row a *partial* result, with a softmax of its own: the span's weights are one
group, scaled by the keys that the row sees there and by nothing else. Partial results then merge
in the order of their spans. When a step has too few rows for its threads, the spans are shared out
and a second call merges them, with the same bits.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from warmkv.kernels.cpu.blocks import Paged, head_of, key_at
from warmkv.kernels.cpu.integer.blocks import (
    load_pair_halves,
    load_pairs,
    pairs_in_block,
    scales_of,
    value_at,
)
from warmkv.kernels.cpu.integer.dot import (
    add_dots,
    as_floats,
    no_dots,
)
from warmkv.kernels.cpu.integer.rounding import (
    LEAST_SQUARE,
    round_group,
    scale_by_length,
    scale_of_squares,
)
from warmkv.kernels.cpu.native import (
    Pointer,
    Tile,
    Vector,
    as_int16,
    inline,
    prefetch_far,
)
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.spans import (
    MAX_HEAD_SIZE,
    NO_SCORE,
    SCORES_ROW,
    SPAN,
    Attend,
    Keys,
    Run,
    cap_scores,
    first_score,
    hide_all_but,
    keys_of_tile,
    run_from,
    seen_by,
    work_of,
)
from warmkv.kernels.cpu.storage import lane, load, load_halves, store, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import scale_tile, store_tile, tiled
from warmkv.kernels.cpu.vector import (
    fma,
    max_lane,
    maximum,
    rough_exp2,
    splat,
    sum_lanes,
    where_below,
)

_TASKS_PER_THREAD = 6  # with fewer, spans are shared out
_LOG2_E = 1 / math.log(2)
_LEAST_EXPONENT = -40.0  # a weight under 2 to this power is 0

# A result, whole or partial. Scores are in base 2, and weights are `2 ** (score - peak)`.
_PEAK = 0
_TOTAL = 1  # of weights
_SCALE = 2  # of a partial result's sums, or of a row's query
_SUMS = 16  # of weighted values
_RESULT = _SUMS + MAX_HEAD_SIZE
# A row is its result so far, and then its rounded query.
_ROW = (_RESULT + MAX_HEAD_SIZE // 2) | 16  # an odd number of cache lines

# The scratch of a tile, after its scores. The rows of the task follow.
_VALUE_SCALES = TILE_ROWS * SCORES_ROW
_PARTIALS = _VALUE_SCALES + SCORES_ROW
_ROWS = _PARTIALS + TILE_ROWS * _RESULT


class Split(NamedTuple):
    attend: Attend
    parts: int  # tasks that share a token's spans
    partials: Pointer  # [spans, tokens, query heads, _SUMS + value width], if several do


def attend(a: Attend, threads: int, workspace: Callable[[int], Tensor]) -> list[Call]:
    """`workspace` gives so many floats, which only these calls use while they run."""
    p, tasks = a.paged, a.paged.kv_heads * a.ranges
    rows, most_spans = a.tokens * p.query_heads, -(-(p.table_width << p.block_shift) // SPAN)
    parts = min(-(-_TASKS_PER_THREAD * threads // tasks), most_spans)
    if threads == 1 or a.task_tokens > 1:
        parts = 1
    floats = rows * most_spans * (_SUMS + p.value_width) if parts > 1 else 0
    split = Split(a, parts, workspace(floats))
    scratch = _ROWS + (a.task_tokens * a.group + TILE_ROWS) * _ROW
    calls = [_attend.call(split, tasks * parts, scratch)]
    return calls if parts == 1 else [*calls, _merge_spans.call(split, rows, _RESULT)]


@inline
def _as_far_into_values(p: Paged, keys: Keys, position: int) -> Pointer:
    """The place that is as far into a block's values as `position` is into its tokens."""
    slot = position & ((1 << p.block_shift) - 1)
    return value_at(p, keys.table, keys.head, position - slot, 0) + slot * (p.value_width // 2)


@tiled
@inline
def _score(like: Tile, p: Paged, keys: Keys, rows: Pointer, scratch: Pointer, cold: bool) -> None:
    """Two strips at a time. In blocks smaller than a strip, only its first lanes are keys."""
    step, pairs = min(1 << p.block_shift, HALF), p.head_size // 2
    last, queries = (keys.stop - 1) & -step, as_int16(rows + _RESULT)
    for position in range(keys.start & -step, keys.stop, 2 * step):
        low = key_at(p, keys.table, keys.head, position)
        high = key_at(p, keys.table, keys.head, min(position + step, last))
        dots, low_values, high_values = no_dots(like), low, high
        if cold:  # the span's first tile, which brings its blocks from memory
            low_values = _as_far_into_values(p, keys, position)
            high_values = _as_far_into_values(p, keys, min(position + step, last))
        for i in range(pairs):
            if cold:
                prefetch_far(low_values + i * HALF)
                prefetch_far(high_values + i * HALF)
            both = load_pair_halves(low + i * HALF, high + i * HALF)
            dots = add_dots(dots, queries + 2 * i, 2 * _ROW, both)
        low_scales, high_scales = scales_of(p, low, 0), scales_of(p, high, 0)
        scores = scale_tile(as_floats(dots), load_halves(low_scales, high_scales))
        value_scales = load_halves(low_scales + HALF, high_scales + HALF)
        place = scratch + (position - keys.span)
        store_tile(scores, place, SCORES_ROW, step)
        store_tile((value_scales,), place + _VALUE_SCALES, 0, step)


@inline
def _weigh(partial: Pointer, scores: Pointer, count: int, factor: float, scratch: Pointer) -> None:
    """Turn scores into rounded weights, in place. Each takes its value's scale along."""
    peaks = splat(NO_SCORE)
    for i in range(0, count, LANES):
        peaks = maximum(load(scores + i), peaks)
    peak = max_lane(peaks)
    total, squares = splat(0.0), splat(LEAST_SQUARE)
    for i in range(0, count, LANES):
        exponents = (load(scores + i) - peak) * factor
        weights = rough_exp2(exponents)
        total += where_below(exponents, _LEAST_EXPONENT, 0.0, weights)
        # A hidden value's scale may be NaN.
        scaled = weights * load(scratch + (_VALUE_SCALES + i))
        scaled = where_below(exponents, _LEAST_EXPONENT, 0.0, scaled)
        store(scores + i, scaled)
        squares = fma(scaled, scaled, squares)
    scale = scale_of_squares(squares)
    round_group(as_int16(scores), scores, count, scale)
    partial[_PEAK], partial[_TOTAL], partial[_SCALE] = peak * factor, sum_lanes(total), scale


@tiled
@inline
def _sum_values(like: Tile, p: Paged, keys: Keys, scratch: Pointer, following: Keys) -> None:
    """Prefetches the keys that are needed next, block for block, as `_score` did these values."""
    weights, block_size = as_int16(scratch), 1 << p.block_shift
    for column in range(0, p.value_width, LANES):
        dots, position = no_dots(like), keys.start & -min(block_size, 2)
        while position < keys.stop:
            ahead = values = value_at(p, keys.table, keys.head, position, column)
            block_stop = min((position | (block_size - 1)) + 1, keys.stop)
            later = following.span + ((position - keys.span) & -block_size)
            if later < following.stop:
                ahead = key_at(p, following.table, keys.head, later) + column * pairs_in_block(p)
                prefetch_far(ahead + p.value_width * pairs_in_block(p))
            for i in range(position - keys.span, block_stop - keys.span, 2):
                for line in range(0, LANES, 16):
                    prefetch_far(ahead + line)
                dots = add_dots(dots, weights + i, 2 * SCORES_ROW, load_pairs(values))
                values += LANES
                ahead += LANES
            position = block_stop
        store_tile(as_floats(dots), scratch + (_PARTIALS + _SUMS + column), _RESULT, HALF)


@inline
def _clear(result: Pointer, a: Attend, head: int) -> None:
    peak, result[_TOTAL] = first_score(a.sinks, head)
    result[_PEAK] = peak * _LOG2_E
    for i in range(_SUMS, _SUMS + a.paged.value_width, LANES):
        store(result + i, splat(0.0))


@inline
def _decay(peak: float, new_peak: float) -> Vector:
    exponent = splat(peak - new_peak)
    return where_below(exponent, _LEAST_EXPONENT, 0.0, rough_exp2(exponent))


@inline
def _merge(result: Pointer, partial: Pointer, width: int) -> None:
    peak = max(result[_PEAK], partial[_PEAK])
    old, new = _decay(result[_PEAK], peak), _decay(partial[_PEAK], peak)
    result[_PEAK] = peak
    result[_TOTAL] = lane(old, 0) * result[_TOTAL] + lane(new, 0) * partial[_TOTAL]
    new = new * partial[_SCALE]
    for i in range(_SUMS, _SUMS + width, LANES):
        store(result + i, fma(load(result + i), old, load(partial + i) * new))


@inline
def _finish(out: Pointer, result: Pointer, size: int) -> None:
    scale = np.float32(1) / result[_TOTAL]
    for i in range(0, size, LANES):
        store_up_to(out + i, load(result + (_SUMS + i)) * scale, size - i)


@inline
def _shared_partial(s: Split, row: int, span: int) -> Pointer:
    p = s.attend.paged
    index = span // SPAN * s.attend.tokens * p.query_heads + row
    return s.partials + index * (_SUMS + p.value_width)


@inline
def _attend_span(s: Split, run: Run, following: Keys, rows: Pointer, scratch: Pointer) -> None:
    a, p = s.attend, s.attend.paged
    row_count = (run.stop - run.first) * a.group
    for top in range(0, row_count, TILE_ROWS):
        height, tile_rows = min(TILE_ROWS, row_count - top), rows + top * _ROW
        keys = keys_of_tile(a, run, top, height)
        if keys.start >= keys.stop:
            continue
        _score(height, (p, keys, tile_rows, scratch, top == 0))
        count = (keys.stop - run.span + LANES - 1) & -LANES
        token, member = divmod(run.first * a.group + top, a.group)
        for row in range(height):
            scores, end = scratch + row * SCORES_ROW, p.positions[token] + 1 - run.span
            factor = tile_rows[row * _ROW + _SCALE]
            if a.soft_cap:
                cap_scores(scores, count, factor, a.soft_cap * _LOG2_E)
                factor = np.float32(1)
            hide_all_but(scores, end - a.window, end, count)
            partial = scratch + (_PARTIALS + row * _RESULT)
            _weigh(partial, scores, count, factor, scratch)
            token, member = (token, member + 1) if member + 1 < a.group else (token + 1, 0)
        _sum_values(height, (p, keys, scratch, following))
        following = Keys(keys.table, run.head, run.span, 0, 0)
        for row in range(height):
            partial = scratch + (_PARTIALS + row * _RESULT)
            if s.parts > 1:  # then the task has one token
                query = run.first * p.query_heads + run.head * a.group + top + row
                shared = _shared_partial(s, query, run.span)
                for i in range(_SUMS + p.value_width):
                    shared[i] = partial[i]
            elif partial[_TOTAL] != 0:  # or the row sees none of these keys
                _merge(tile_rows + row * _ROW, partial, p.value_width)


@inline
def _begin_row(row: Pointer, a: Attend, token: int, head: int) -> None:
    query, size = head_of(a.paged, token, head), a.paged.head_size
    scale = scale_by_length(query, size)
    round_group(as_int16(row + _RESULT), query, size, scale)
    row[_SCALE] = scale * (a.scale * _LOG2_E)
    _clear(row, a, head)


@inline
def _share_of_spans(s: Split, part: int, first: int, stop: int) -> range:
    start, end = seen_by(s.attend, first, stop)
    start, spans = start & -SPAN, -(-end // SPAN) - start // SPAN
    before, up_to = spans * part // s.parts, spans * (part + 1) // s.parts
    return range(start + before * SPAN, start + up_to * SPAN, SPAN)


@Kernel
def _attend(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    s: Split = arguments[0]
    a, p, rows = s.attend, s.attend.paged, scratch + _ROWS
    whole_task, part = divmod(task, s.parts)
    head, first, stop = work_of(a, whole_task)
    own_spans = _share_of_spans(s, part, first, stop)
    if len(own_spans) == 0:
        return

    for token in range(first, stop):
        for member in range(a.group):
            row = rows + ((token - first) * a.group + member) * _ROW
            _begin_row(row, a, token, head * a.group + member)
    for span in own_spans:
        leader = first
        while leader < stop:
            run = run_from(p, head, span, leader, stop)
            token, later = (run.stop, span) if run.stop < stop else (first, span + SPAN)
            following = keys_of_tile(a, Run(head, later, token, token + 1), 0, 1)
            _attend_span(s, run, following, rows + (leader - first) * a.group * _ROW, scratch)
            leader = run.stop
    if s.parts == 1:
        for token in range(first, stop):
            for member in range(a.group):
                out = a.out + (token * p.query_heads + head * a.group + member) * p.head_size
                _finish(out, rows + ((token - first) * a.group + member) * _ROW, p.head_size)


@Kernel
def _merge_spans(arguments: Any, row: int, previous_task: int, result: Pointer) -> None:
    s: Split = arguments[0]
    a, p = s.attend, s.attend.paged
    token = row // p.query_heads
    start, end = seen_by(a, token, token + 1)
    _clear(result, a, row % p.query_heads)
    for span in range(start & -SPAN, end, SPAN):
        _merge(result, _shared_partial(s, row, span), p.value_width)
    _finish(a.out + row * p.head_size, result, p.head_size)
