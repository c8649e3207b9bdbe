"""How paged causal attention divides its work, in every arithmetic. Blocks are read in place.

A task is one KV head for a range of the batch's tokens, and its rows are those tokens' query heads.
Neighbouring rows that read the same blocks share each load of a key or a value: the heads of a
group, the tokens of a chunk, and sequences with a common prefix.

Keys are taken in spans that start at fixed positions. A key that a row must not see gets a weight
of exactly 0, which leaves the row's sums as they are. So a row's result does not depend on the rows
beside it.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from warmkv.kernels.cpu.blocks import Paged, table_of
from warmkv.kernels.cpu.native import Pointer, inline
from warmkv.kernels.cpu.storage import load, store
from warmkv.kernels.cpu.target import LANES, TILE_ROWS
from warmkv.kernels.cpu.vector import soft_capped, splat
from warmkv.kernels.interface import Scoring

MAX_HEAD_SIZE = 512
SPAN = 256
SCORES_ROW = (SPAN + LANES) | 16  # an odd number of cache lines, so rows fall into different sets
NO_SCORE = -1e30  # finite, since it may be subtracted from itself
_MOST_TASK_TILES = 4
_NO_WINDOW = 2**31


class Attend(NamedTuple):
    paged: Paged
    out: Pointer
    group: int  # a token's rows in one task: as a rule, all the query heads of a KV head
    groups_per_kv_head: int
    tokens: int
    task_tokens: int
    ranges: int  # of `task_tokens` each
    window: int
    scale: float
    soft_cap: float  # 0 for none
    sinks: Pointer


class Run(NamedTuple):
    """The tokens from `first` to `stop`, which have the same blocks in one span."""

    head: int  # counts groups of query heads
    span: int  # its first position
    first: int
    stop: int


class Keys(NamedTuple):
    """The positions from `start` to `stop` of one KV head, in the span that begins at `span`."""

    table: Pointer
    head: int
    span: int
    start: int
    stop: int


def divide(
    out: Tensor, source: Paged, window: int | None, scoring: Scoring, threads: int
) -> Attend:
    if source.head_size > MAX_HEAD_SIZE:
        raise ValueError(f"Heads of {source.head_size} exceed the limit of {MAX_HEAD_SIZE}.")
    tokens, group = out.shape[0], source.query_heads // source.kv_heads
    # As many rows as leave each thread a few tasks, in whole tiles once they fill one.
    rows = min(tokens * source.query_heads // (3 * threads), _MOST_TASK_TILES * TILE_ROWS)
    task_tokens = max(1, (rows - rows % TILE_ROWS or rows) // group)
    ranges = -(-tokens // task_tokens)
    scores = scoring.scale_for(source.head_size), float(scoring.soft_cap or 0), scoring.sinks
    return Attend(source, out, group, 1, tokens, task_tokens, ranges, window or _NO_WINDOW, *scores)


@inline
def first_score(sinks: Pointer, head: int) -> tuple[float, float]:
    """A row's greatest score and its sum of weights, before any key."""
    if sinks is None:
        return NO_SCORE, 0.0
    return np.float64(sinks[head]), 1.0


@inline
def cap_scores(scores: Pointer, count: int, factor: float, cap: float) -> None:
    for i in range(0, count, LANES):
        store(scores + i, soft_capped(load(scores + i) * factor, cap))


@inline
def work_of(a: Attend, task: int) -> tuple[int, int, int]:
    """Its group of heads, its first token and the token after its last.

    Tasks go head by head, so that sequences with one prefix find it in the processor's cache.
    """
    head, index = divmod(task, a.ranges)
    return head, index * a.task_tokens, min((index + 1) * a.task_tokens, a.tokens)


@inline
def seen_by(a: Attend, first: int, stop: int) -> tuple[int, int]:
    """The range of positions that covers what some tokens see."""
    start, end = _NO_WINDOW, 0
    for token in range(first, stop):
        start = min(start, a.paged.positions[token] + 1 - a.window)
        end = max(end, a.paged.positions[token] + 1)
    return max(start, 0), end


@inline
def keys_of_tile(a: Attend, run: Run, top: int, height: int) -> Keys:
    """What `height` of a run's rows see, from the row `top` on."""
    first, last = run.first + top // a.group, run.first + (top + height - 1) // a.group
    start, stop = seen_by(a, first, last + 1)
    table, head, span = table_of(a.paged, run.first), run.head // a.groups_per_kv_head, run.span
    return Keys(table, head, span, max(start, span), min(stop, span + SPAN))


@inline
def run_from(p: Paged, head: int, span: int, first: int, stop: int) -> Run:
    token = first + 1
    while token < stop and _reads_like_previous(p, token, span):
        token += 1
    return Run(head, span, first, token)


@inline
def _reads_like_previous(p: Paged, token: int, span: int) -> bool:
    """Whether `token` has the same blocks in a span as the token before it, and may see them."""
    if p.sequence_ids[token] == p.sequence_ids[token - 1]:
        return True
    if min(p.positions[token], p.positions[token - 1]) < span + SPAN - 1:
        return False
    own, previous, differences = table_of(p, token), table_of(p, token - 1), 0
    for block in range(span >> p.block_shift, ((span + SPAN - 1) >> p.block_shift) + 1):
        differences |= own[block] ^ previous[block]
    return differences == 0


@inline
def hide_all_but(scores: Pointer, start: int, stop: int, count: int) -> None:
    for i in range(min(start, count)):
        scores[i] = -math.inf
    for i in range(max(stop, 0), count, LANES):
        store(scores + i, splat(-math.inf))
