"""Paged causal attention, reading the pages in place.

A task is one KV head for a run of one sequence's tokens. Its rows are those tokens' query heads,
so that they all share each load of a key or a value. The softmax is online, over spans of keys that
start at fixed positions. A key that a row must not see gets a weight of exactly 0, which leaves the
row's sums as they are, so a row's result does not depend on the rows beside it.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.native import Pointer, Tile, inline, prefetch
from warmkv.kernels.cpu.pages import Paged, head_of, key_at, table_of, value_at
from warmkv.kernels.cpu.panels import round_up
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load, load_halves, load_up_to, store, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import add_outer_product, load_tile, store_tile, tiled
from warmkv.kernels.cpu.vector import exp, max_lane, maximum, splat, sum_lanes
from warmkv.kernels.interface import Batch

MAX_HEAD_SIZE = 256
_SPAN = 256
_TASK_ROWS = 48
_NO_WINDOW = 2**31
_NO_SCORE = -1e30  # finite, since the first span subtracts it from itself

# Each row's scratch, at offsets that the compiler knows.
_QUERY = 0
_SUMS = _QUERY + MAX_HEAD_SIZE  # of weighted values
_TOTAL = _SUMS + MAX_HEAD_SIZE  # of weights, lane by lane
_PEAK = _TOTAL + LANES  # the greatest score so far
_ROW = _PEAK + 16  # an odd number of cache lines, so that rows fall into different sets
_SCORES_ROW = _SPAN + LANES + 16


class Attend(NamedTuple):
    paged: Paged
    out: Pointer
    query_starts: Pointer
    tokens: int
    task_tokens: int
    window: int


class Keys(NamedTuple):
    """The positions from `start` to `stop` of one KV head, in the span that begins at `span`."""

    table: Pointer
    head: int
    span: int
    start: int
    stop: int


def attend(out: Tensor, source: Paged, batch: Batch, window: int | None) -> Call:
    if source.head_size > MAX_HEAD_SIZE:
        raise ValueError(f"Heads of {source.head_size} exceed the limit of {MAX_HEAD_SIZE}.")
    tokens, group = out.shape[0], source.query_heads // source.kv_heads
    task_tokens = max(1, _TASK_ROWS // group)
    arguments = Attend(source, out, batch.query_starts, tokens, task_tokens, window or _NO_WINDOW)
    scratch = TILE_ROWS * _SCORES_ROW + round_up(task_tokens * group, TILE_ROWS) * _ROW
    return _attend.call(arguments, source.kv_heads * tokens, scratch)


@tiled
@inline
def _score(zeros: Tile, p: Paged, keys: Keys, rows: Pointer, scores: Pointer) -> None:
    """Two strips at a time. In pages smaller than a strip, only its first lanes are keys."""
    step = min(1 << p.page_shift, HALF)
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
            if len(zeros) < TILE_ROWS:  # too few rows to hide the wait for memory
                prefetch(next_low + at)
                prefetch(next_high + at)
                prefetch(low_values + at)
                prefetch(high_values + at)
            both = load_halves(low + at, high + at)
            tile = add_outer_product(tile, rows + (_QUERY + i), _ROW, both)
        store_tile(tile, scores + (position - keys.span), _SCORES_ROW, step)


@inline
def _weigh(row: Pointer, scores: Pointer, start: int, stop: int, count: int, width: int) -> None:
    """Turn the scores from `start` to `stop` into weights, and the rest of `count` into zeros."""
    for i in range(min(start, count)):
        scores[i] = -math.inf
    for i in range(max(stop, 0), count, LANES):
        store(scores + i, splat(-math.inf))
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
def _add_values(like: Tile, p: Paged, keys: Keys, rows: Pointer, weights: Pointer) -> None:
    for column in range(0, p.value_width, LANES):
        tile = load_tile(like, rows + (_SUMS + column), _ROW)
        position = keys.start
        while position < keys.stop:
            values = value_at(p, keys.table, keys.head, position) + column
            page_stop = min((position | ((1 << p.page_shift) - 1)) + 1, keys.stop)
            for i in range(position - keys.span, page_stop - keys.span):
                tile = add_outer_product(tile, weights + i, _SCORES_ROW, load(values))
                values += p.value_width
            position = page_stop
        store_tile(tile, rows + (_SUMS + column), _ROW, HALF)


@inline
def _begin_row(row: Pointer, query: Pointer, size: int) -> None:
    for i in range(0, size, LANES):
        store(row + (_QUERY + i), load_up_to(query + i, size - i, 0.0) * (1 / math.sqrt(size)))
        store(row + (_SUMS + i), splat(0.0))
    store(row + _TOTAL, splat(0.0))
    row[_PEAK] = _NO_SCORE


@inline
def _end_row(row: Pointer, out: Pointer, size: int) -> None:
    scale = 1 / sum_lanes(load(row + _TOTAL))
    for i in range(0, size, LANES):
        store_up_to(out + i, load(row + (_SUMS + i)) * scale, size - i)


@Kernel
def _attend(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    a: Attend = arguments[0]
    p = a.paged
    # Head by head, so that sequences with one prefix find its pages in the processor's cache.
    head, first_token = divmod(task, a.tokens)
    sequence = p.sequence_ids[first_token]
    if (first_token - a.query_starts[sequence]) % a.task_tokens:
        return  # an earlier token's task covers this one
    tokens = min(a.task_tokens, a.query_starts[sequence + 1] - first_token)
    group, first_position = p.query_heads // p.kv_heads, p.positions[first_token]
    scores, rows, row_count = scratch, scratch + TILE_ROWS * _SCORES_ROW, tokens * group

    for row in range(row_count):
        query = head_of(p, first_token + row // group, head * group + row % group)
        _begin_row(rows + row * _ROW, query, p.head_size)
    first_span = max(0, first_position + 1 - a.window) // _SPAN * _SPAN
    for span in range(first_span, first_position + tokens, _SPAN):
        for top in range(0, row_count, TILE_ROWS):
            height, tile_rows = min(TILE_ROWS, row_count - top), rows + top * _ROW
            start = max(span, first_position + top // group + 1 - a.window)
            stop = min(span + _SPAN, first_position + (top + height - 1) // group + 1)
            if start >= stop:
                continue
            keys = Keys(table_of(p, first_token), head, span, start, stop)
            _score(height, p, keys, tile_rows, scores)
            count = (stop - span + LANES - 1) & -LANES
            for row in range(height):
                end = first_position + (top + row) // group + 1 - span
                state, row_scores = tile_rows + row * _ROW, scores + row * _SCORES_ROW
                _weigh(state, row_scores, end - a.window, end, count, p.value_width)
            _add_values(height, p, keys, tile_rows, scores)
    for row in range(row_count):
        out_head = (first_token + row // group) * p.query_heads + head * group + row % group
        _end_row(rows + row * _ROW, a.out + out_head * p.head_size, p.head_size)
