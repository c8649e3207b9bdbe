"""Paged causal attention, reading the pages in place.

A task is one KV head for a run of the batch's tokens, and its rows are those tokens' query heads.
Neighbouring rows that read the same pages share each load of a key or a value: the heads of a
group, the tokens of a chunk, and sequences with a common prefix.

The softmax is online, over spans of keys that start at fixed positions. A key that a row must not
see gets a weight of exactly 0, which leaves the row's sums as they are. So a row's result does not
depend on the rows beside it.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.native import Pointer, Tile, inline, prefetch
from warmkv.kernels.cpu.pages import Paged, head_of, key_at, table_of, value_at
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load, load_halves, load_up_to, store, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import add_outer_product, load_tile, store_rows, store_tile, tiled
from warmkv.kernels.cpu.vector import exp, max_lane, maximum, splat, sum_lanes

MAX_HEAD_SIZE = 256
_SPAN = 256
_MOST_TASK_TILES = 4
_NO_WINDOW = 2**31
_NO_SCORE = -1e30  # finite, since the first span subtracts it from itself

# Each row's scratch, at offsets that the compiler knows.
_QUERY = 0
_SUMS = _QUERY + MAX_HEAD_SIZE  # of weighted values
_TOTAL = _SUMS + MAX_HEAD_SIZE  # of weights, lane by lane
_PEAK = _TOTAL + LANES  # the greatest score so far
_ROW = (_PEAK + 16) | 16  # an odd number of cache lines, so that rows fall into different sets
_SCORES_ROW = (_SPAN + LANES) | 16


class Attend(NamedTuple):
    paged: Paged
    out: Pointer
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


def attend(out: Tensor, source: Paged, window: int | None, threads: int) -> Call:
    if source.head_size > MAX_HEAD_SIZE:
        raise ValueError(f"Heads of {source.head_size} exceed the limit of {MAX_HEAD_SIZE}.")
    tokens, group = out.shape[0], source.query_heads // source.kv_heads
    # As many rows as leave each thread a few tasks, in whole tiles once they fill one.
    rows = min(tokens * source.query_heads // (3 * threads), _MOST_TASK_TILES * TILE_ROWS)
    task_tokens = max(1, (rows - rows % TILE_ROWS or rows) // group)
    arguments = Attend(source, out, tokens, task_tokens, window or _NO_WINDOW)
    scratch = TILE_ROWS * _SCORES_ROW + (task_tokens * group + TILE_ROWS) * _ROW
    return _attend.call(arguments, source.kv_heads * -(-tokens // task_tokens), scratch)


@tiled
@inline
def _score(zeros: Tile, p: Paged, keys: Keys, rows: Pointer, scores: Pointer, cold: bool) -> None:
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
            if cold:  # the span's first tile, which brings its pages from memory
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
def _add_values(
    like: Tile, p: Paged, keys: Keys, rows: Pointer, weights: Pointer, height: int
) -> None:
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
        store_rows(tile, rows + (_SUMS + column), _ROW, height)  # the next are another token's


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


@inline
def _reads_like_previous(p: Paged, token: int, span: int) -> bool:
    """Whether `token` has the same pages in a span as the token before it, and may see them."""
    if p.sequence_ids[token] == p.sequence_ids[token - 1]:
        return True
    if min(p.positions[token], p.positions[token - 1]) < span + _SPAN - 1:
        return False
    own, previous, differences = table_of(p, token), table_of(p, token - 1), 0
    for page in range(span >> p.page_shift, ((span + _SPAN - 1) >> p.page_shift) + 1):
        differences |= own[page] ^ previous[page]
    return differences == 0


@inline
def _attend_span(
    a: Attend, head: int, span: int, tokens: tuple[int, int], rows: Pointer, scores: Pointer
) -> None:
    """Take one span into the rows of a range of tokens that all have the same pages there."""
    p, group = a.paged, a.paged.query_heads // a.paged.kv_heads
    first, row_count = tokens[0], (tokens[1] - tokens[0]) * group
    for top in range(0, row_count, TILE_ROWS):
        height, tile_rows = min(TILE_ROWS, row_count - top), rows + top * _ROW
        start, stop = span + _SPAN, span
        for token in range(first + top // group, first + (top + height - 1) // group + 1):
            start = min(start, p.positions[token] + 1 - a.window)
            stop = max(stop, p.positions[token] + 1)
        keys = Keys(table_of(p, first), head, span, max(start, span), min(stop, span + _SPAN))
        if keys.start >= keys.stop:
            continue
        _score(height, (p, keys, tile_rows, scores, top == 0))
        count = (keys.stop - span + LANES - 1) & -LANES
        token, member = divmod(first * group + top, group)
        for row in range(height):
            end = p.positions[token] + 1 - span
            state, row_scores = tile_rows + row * _ROW, scores + row * _SCORES_ROW
            _weigh(state, row_scores, end - a.window, end, count, p.value_width)
            token, member = (token, member + 1) if member + 1 < group else (token + 1, 0)
        _add_values(height, (p, keys, tile_rows, scores, height))


@Kernel
def _attend(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    a: Attend = arguments[0]
    p, group = a.paged, a.paged.query_heads // a.paged.kv_heads
    # Head by head, so that sequences with one prefix find its pages in the processor's cache.
    head, run = divmod(task, -(-a.tokens // a.task_tokens))
    first, stop = run * a.task_tokens, min((run + 1) * a.task_tokens, a.tokens)
    scores, rows = scratch, scratch + TILE_ROWS * _SCORES_ROW

    context = 0
    for token in range(first, stop):
        context = max(context, p.positions[token] + 1)
        for member in range(group):
            query = head_of(p, token, head * group + member)
            _begin_row(rows + ((token - first) * group + member) * _ROW, query, p.head_size)
    for span in range(0, context, _SPAN):
        leader = first
        for token in range(first + 1, stop + 1):
            if token == stop or not _reads_like_previous(p, token, span):
                leaders_rows = rows + (leader - first) * group * _ROW
                _attend_span(a, head, span, (leader, token), leaders_rows, scores)
                leader = token
    for token in range(first, stop):
        for member in range(group):
            out = a.out + (token * p.query_heads + head * group + member) * p.head_size
            _end_row(rows + ((token - first) * group + member) * _ROW, out, p.head_size)
