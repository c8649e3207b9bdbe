"""Attention over blocks of floats, with an online softmax that runs on from span to span."""

from typing import Any

from warmkv.kernels.cpu.blocks import Paged, head_of, key_at
from warmkv.kernels.cpu.floating.blocks import value_at
from warmkv.kernels.cpu.native import Pointer, Tile, inline, prefetch
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.spans import (
    MAX_HEAD_SIZE,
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
from warmkv.kernels.cpu.storage import load, load_halves, load_up_to, store, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import add_outer_product, load_tile, store_rows, store_tile, tiled
from warmkv.kernels.cpu.vector import exp, max_lane, maximum, splat, sum_lanes

# Each row's scratch, at offsets that the compiler knows.
_QUERY = 0
_SUMS = _QUERY + MAX_HEAD_SIZE  # of weighted values
_TOTAL = _SUMS + MAX_HEAD_SIZE  # of weights, lane by lane
_PEAK = _TOTAL + LANES  # the greatest score so far
_ROW = (_PEAK + 16) | 16  # an odd number of cache lines, so that rows fall into different sets


def attend(a: Attend, threads: int) -> Call:
    """A row's sums run through all its spans, so only rows can be shared out among threads."""
    if a.paged.kv_heads * a.ranges < threads:
        a = a._replace(group=1, groups_per_kv_head=a.group)
    scratch = TILE_ROWS * SCORES_ROW + (a.task_tokens * a.group + TILE_ROWS) * _ROW
    return _attend.call(a, a.paged.query_heads // a.group * a.ranges, scratch)


@tiled
@inline
def _score(zeros: Tile, p: Paged, keys: Keys, rows: Pointer, scores: Pointer, cold: bool) -> None:
    """Two strips at a time. In blocks smaller than a strip, only its first lanes are keys."""
    step = min(1 << p.block_shift, HALF)
    last = (keys.stop - 1) & -step
    for position in range(keys.start & -step, keys.stop, 2 * step):
        low = key_at(p, keys.table, keys.head, position)
        high = key_at(p, keys.table, keys.head, min(position + step, last))
        next_low = key_at(p, keys.table, keys.head, min(position + 2 * step, last))
        next_high = key_at(p, keys.table, keys.head, min(position + 3 * step, last))
        low_values = value_at(p, keys.table, keys.head, position)
        high_values = value_at(p, keys.table, keys.head, min(position + step, last))
        tile = zeros
        for i in range(p.head_size):
            at = i * HALF
            if cold:  # the span's first tile, which brings its blocks from memory
                prefetch(next_low + at)
                prefetch(next_high + at)
                prefetch(low_values + at)
                prefetch(high_values + at)
            both = load_halves(low + at, high + at)
            tile = add_outer_product(tile, rows + (_QUERY + i), _ROW, both)
        store_tile(tile, scores + (position - keys.span), SCORES_ROW, step)


@inline
def _weigh(row: Pointer, scores: Pointer, start: int, stop: int, count: int, width: int) -> None:
    """Turn the scores from `start` to `stop` into weights, and the rest of `count` into zeros."""
    hide_all_but(scores, start, stop, count)
    peaks = splat(row[_PEAK])
    for i in range(0, count, LANES):
        peaks = maximum(load(scores + i), peaks)
    peak = max_lane(peaks)
    decay = exp(splat(row[_PEAK] - peak))
    row[_PEAK] = peak
    total = load(row + _TOTAL) * decay
    for i in range(0, count, LANES):
        weights = exp(load(scores + i) - peak)
        store(scores + i, weights)
        total += weights
    store(row + _TOTAL, total)
    for i in range(_SUMS, _SUMS + width, LANES):
        store(row + i, load(row + i) * decay)


@tiled
@inline
def _add_values(
    like: Tile, p: Paged, keys: Keys, rows: Pointer, weights: Pointer, height: int
) -> None:
    for column in range(0, p.value_width, LANES):
        tile = load_tile(like, rows + (_SUMS + column), _ROW)
        position = keys.start
        while position < keys.stop:
            values = value_at(p, keys.table, keys.head, position) + column
            block_stop = min((position | ((1 << p.block_shift) - 1)) + 1, keys.stop)
            for i in range(position - keys.span, block_stop - keys.span):
                tile = add_outer_product(tile, weights + i, SCORES_ROW, load(values))
                values += p.value_width
            position = block_stop
        store_rows(tile, rows + (_SUMS + column), _ROW, height)  # the next are another token's


@inline
def _begin_row(row: Pointer, a: Attend, token: int, head: int) -> None:
    query, size = head_of(a.paged, token, head), a.paged.head_size
    for i in range(0, size, LANES):
        store(row + (_QUERY + i), load_up_to(query + i, size - i, 0.0) * a.scale)
        store(row + (_SUMS + i), splat(0.0))
    store(row + _TOTAL, splat(0.0))
    row[_PEAK], row[_TOTAL] = first_score(a.sinks, head)


@inline
def _end_row(row: Pointer, out: Pointer, size: int) -> None:
    scale = 1 / sum_lanes(load(row + _TOTAL))
    for i in range(0, size, LANES):
        store_up_to(out + i, load(row + (_SUMS + i)) * scale, size - i)


@inline
def _attend_span(a: Attend, run: Run, rows: Pointer, scores: Pointer) -> None:
    p, span, row_count = a.paged, run.span, (run.stop - run.first) * a.group
    for top in range(0, row_count, TILE_ROWS):
        height, tile_rows = min(TILE_ROWS, row_count - top), rows + top * _ROW
        keys = keys_of_tile(a, run, top, height)
        if keys.start >= keys.stop:
            continue
        _score(height, (p, keys, tile_rows, scores, top == 0))
        count = (keys.stop - span + LANES - 1) & -LANES
        token, member = divmod(run.first * a.group + top, a.group)
        for row in range(height):
            end = p.positions[token] + 1 - span
            state, row_scores = tile_rows + row * _ROW, scores + row * SCORES_ROW
            if a.soft_cap:
                cap_scores(row_scores, count, 1.0, a.soft_cap)
            _weigh(state, row_scores, end - a.window, end, count, p.value_width)
            token, member = (token, member + 1) if member + 1 < a.group else (token + 1, 0)
        _add_values(height, (p, keys, tile_rows, scores, height))


@Kernel
def _attend(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    a: Attend = arguments[0]
    p, group = a.paged, a.group
    head, first, stop = work_of(a, task)
    scores, rows = scratch, scratch + TILE_ROWS * SCORES_ROW

    for token in range(first, stop):
        for member in range(group):
            _begin_row(
                rows + ((token - first) * group + member) * _ROW, a, token, head * group + member
            )
    # A tile computes further rows too. Stale bits there may be subnormal, and so very slow.
    for row in range((stop - first) * group, (stop - first) * group + TILE_ROWS // 2):
        _begin_row(rows + row * _ROW, a, first, 0)
    start, end = seen_by(a, first, stop)
    for span in range(start & -SPAN, end, SPAN):
        leader = first
        while leader < stop:
            run = run_from(p, head, span, leader, stop)
            _attend_span(a, run, rows + (leader - first) * group * _ROW, scores)
            leader = run.stop
    for token in range(first, stop):
        for member in range(group):
            out = a.out + (token * p.query_heads + head * group + member) * p.head_size
            _end_row(rows + ((token - first) * group + member) * _ROW, out, p.head_size)
