"""Recurrent layers, in float32 whatever the arithmetic of the weights.

A run's *rows* are those that it replays, then its tokens. Three calls take them through a layer:

1. `_prepare` convolves each row, and turns its step logits into a strength and a decay for each
   value head. A token's result goes to a workspace, and a replayed row's over its place in the log.
2. `_advance` takes LANES columns of one matrix through the rows in order. They stay in the
   first-level cache, and every row does the same operations, so chunks and batches change no bit.
3. `_log` keeps the drafts' inputs.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.memory import Workspace
from warmkv.kernels.cpu.native import Pointer, Vector, inline, prefetch, prefetch_far
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load, load_up_to, store, store_up_to
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.cpu.vector import exp, fma, softplus, splat, sum_lanes, times_sigmoid
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.interface import (
    LENGTH_EPSILON,
    Batch,
    RecurrentWeights,
    Run,
    StateShapes,
    StateSlots,
)

_SLOT, _FIRST, _REPLAYED, _CERTAIN, _DRAFTS = map(int, Run)
_RUN_FIELDS = len(Run)
_VALUE_PIECE = 8 * LANES  # channels in a task of the convolution
_LINE = 16  # floats


class Recur(NamedTuple):
    out: Pointer
    qkv: Pointer
    qkv_stride: int
    steps: Pointer
    steps_stride: int
    prepared: Pointer  # [tokens, width]
    width: int  # also of the log's rows: the channels, the strengths, the decays
    runs: Pointer
    positions: Pointer
    history: Pointer
    matrices: Pointer
    log: Pointer
    log_rows: int
    convolution: Pointer
    bias: Pointer
    step_bias: Pointer
    rates: Pointer
    skips: Pointer
    is_delta: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    channels: int
    pieces: int  # of the channels: each head of queries and of keys, then the values'
    panels: int  # of a matrix


class Rows(NamedTuple):
    """A run. Its rows count from the first that it replays."""

    slot: int
    first_token: int
    replayed: int
    kept: int  # that the stored state takes in
    stop: int
    is_fresh: bool


def state_shapes(shape: Recurrence, most_drafts: int) -> StateShapes:
    return StateShapes(
        (shape.taps - 1, shape.channels),
        (shape.value_heads, -(-shape.value_size // LANES), shape.key_size, LANES),
        (most_drafts, shape.channels + 2 * shape.value_heads),
    )


def recur(
    out: Tensor,
    qkv: Tensor,
    steps: Tensor,
    weights: RecurrentWeights,
    state: StateSlots,
    batch: Batch,
    workspace: Workspace,
) -> list[Call]:
    assert batch.runs is not None
    shape, runs, (_, log_rows, width) = weights.shape, len(batch.runs), state.log.shape
    pieces, panels = 2 * shape.key_heads + -(-shape.values // _VALUE_PIECE), state.matrices.shape[2]
    [prepared] = workspace.cut((len(qkv), width))
    r = Recur(
        *(out, qkv, qkv.stride(0), steps, steps.stride(0), prepared, width),
        *(batch.runs, batch.positions, state.history, state.matrices, state.log, log_rows),
        *(weights.convolution, weights.bias, weights.step_bias, weights.rates, weights.skips),
        *(int(shape.rule == "delta"), shape.key_heads, shape.value_heads, shape.key_size),
        *(shape.value_size, shape.taps, shape.channels, pieces, panels),
    )
    calls = [
        _prepare.call(r, runs * (pieces + 1), shape.taps * max(shape.key_size, _VALUE_PIECE)),
        _advance.call(r, runs * shape.value_heads * panels, shape.key_size * LANES),
    ]
    return [*calls, _log.call(r, runs)] if log_rows else calls


@inline
def _rows_of(r: Recur, index: int) -> Rows:
    run = r.runs + index * _RUN_FIELDS
    kept, tokens = run[_REPLAYED] + run[_CERTAIN], run[_CERTAIN] + run[_DRAFTS]
    is_fresh = tokens > 0 and r.positions[run[_FIRST]] == 0
    return Rows(run[_SLOT], run[_FIRST], run[_REPLAYED], kept, kept + run[_DRAFTS], is_fresh)


@inline
def _logged(r: Recur, rows: Rows, row: int) -> Pointer:
    return r.log + (rows.slot * r.log_rows + row) * r.width


@inline
def _row_in(
    r: Recur, rows: Rows, row: int, tokens: Pointer, stride: int, logged_at: int
) -> Pointer:
    """Its place in `tokens`, or else so far into its row of the log."""
    if row < rows.replayed:
        return _logged(r, rows, row) + logged_at
    return tokens + (rows.first_token + row - rows.replayed) * stride


@inline
def _prepared(r: Recur, rows: Rows, row: int) -> Pointer:
    return _row_in(r, rows, row, r.prepared, r.width, 0)


@inline
def _input(r: Recur, rows: Rows, row: int) -> Pointer:
    """The history has the rows under 0."""
    if row < 0:
        return r.history + ((rows.slot + 1) * (r.taps - 1) + row) * r.channels
    return _row_in(r, rows, row, r.qkv, r.qkv_stride, 0)


@inline
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store_up_to(target + i, load_up_to(source + i, count - i, 0.0), count - i)


@inline
def _clear(target: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store_up_to(target + i, splat(0.0), count - i)


@Kernel
def _prepare(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    r: Recur = arguments[0]
    index, piece = divmod(task, r.pieces + 1)
    rows = _rows_of(r, index)
    if rows.stop == 0:
        return
    if piece == r.pieces:
        _prepare_steps(r, rows)
        return
    first, count, length = piece * r.key_size, r.key_size, 0.0
    if piece >= 2 * r.key_heads:
        first = 2 * r.key_heads * r.key_size + (piece - 2 * r.key_heads) * _VALUE_PIECE
        count = min(_VALUE_PIECE, r.channels - first)
    elif r.is_delta:
        length = 1 / math.sqrt(r.key_size) if piece < r.key_heads else 1.0

    if rows.is_fresh:
        for back in range(1, r.taps):
            _clear(_input(r, rows, -back) + first, count)
    for back in range(1, r.taps):
        _copy(scratch + back * count, _input(r, rows, rows.kept - back) + first, count)
    for row in range(rows.stop - 1, -1, -1):  # backwards, since a result may replace its input
        _convolve(r, rows, row, first, count, length)
    for back in range(1, r.taps):
        _copy(_input(r, rows, -back) + first, scratch + back * count, count)


@inline
def _convolve(r: Recur, rows: Rows, row: int, first: int, count: int, length: float) -> None:
    """Some channels of one row. They are scaled to `length`, unless that is 0."""
    out, squares = _prepared(r, rows, row) + first, splat(0.0)
    coming = _input(r, rows, max(row - 2 * r.taps, 0)) + first
    for i in range(0, count, LANES):
        rest, channel = count - i, first + i
        for line in range(0, LANES, _LINE):
            prefetch(coming + (i + line))
        total = load_up_to(r.bias + channel, rest, 0.0)
        for tap in range(r.taps):
            inputs = load_up_to(_input(r, rows, row + tap + 1 - r.taps) + channel, rest, 0.0)
            total = fma(
                inputs, load_up_to(r.convolution + (tap * r.channels + channel), rest, 0.0), total
            )
        total = times_sigmoid(total, total)
        squares = fma(total, total, squares)
        store_up_to(out + i, total, rest)
    if length:
        scale = length / math.sqrt(sum_lanes(squares) + LENGTH_EPSILON)
        for i in range(0, count, LANES):
            store_up_to(out + i, load_up_to(out + i, count - i, 0.0) * scale, count - i)


@inline
def _prepare_steps(r: Recur, rows: Rows) -> None:
    heads = r.value_heads
    for row in range(rows.stop):
        logits = _row_in(r, rows, row, r.steps, r.steps_stride, r.channels)
        out = _prepared(r, rows, row) + r.channels
        for i in range(0, heads, LANES):
            rest = heads - i
            biased = load_up_to(logits + (r.is_delta * heads + i), rest, 0.0)
            strength = step = softplus(biased + load_up_to(r.step_bias + i, rest, 0.0))
            if r.is_delta:
                strength = times_sigmoid(splat(1.0), load_up_to(logits + i, rest, 0.0))
            store_up_to(out + i, strength, rest)
            store_up_to(out + (heads + i), exp(step * load_up_to(r.rates + i, rest, 0.0)), rest)


@Kernel
def _advance(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    r: Recur = arguments[0]
    size, panels = r.key_size, r.value_heads * r.panels
    index, panel = divmod(task, panels)
    rows = _rows_of(r, index)
    if rows.stop == 0:
        return
    head, column = panel // r.panels, panel % r.panels * LANES
    query_at, keys = head // (r.value_heads // r.key_heads) * size, r.key_heads * size
    key_at, out_at, count = keys + query_at, head * r.value_size + column, r.value_size - column
    source = target = r.matrices + (rows.slot * panels + panel) * size * LANES
    next_panel = source + size * LANES
    if rows.is_fresh:
        _clear(source, size * LANES)
    following, held = _prepared(r, rows, 0), splat(0.0)
    if r.is_delta:
        for i in range(size):
            held = fma(load(source + i * LANES), following[key_at + i], held)

    for row in range(rows.stop):
        own, following = following, _prepared(r, rows, min(row + 1, rows.stop - 1))
        if row + 2 < rows.stop:
            coming = _prepared(r, rows, row + 2)
            prefetch(coming + (2 * keys + out_at))
            for line in range(0, size, _LINE):
                prefetch(coming + (query_at + line))
                prefetch(coming + (key_at + line))
        if row == rows.kept:
            target = scratch
        value = load_up_to(own + (2 * keys + out_at), count, 0.0)
        strength, decay = own[r.channels + head], own[r.channels + r.value_heads + head]
        written = (value - held * decay) * strength
        matrix, reading = (source, target, next_panel, size), (own + query_at, own + key_at)
        if r.is_delta:
            answer, held = _update(matrix, decay, written, reading, following + key_at)
        else:
            answer, _ = _update(matrix, decay, written, reading, None)
        source = next_panel = target
        if row >= rows.replayed:
            out = r.out + (rows.first_token + row - rows.replayed) * r.value_heads * r.value_size
            store_up_to(out + out_at, fma(value, r.skips[head], answer), count)


@inline
def _update(
    matrix: tuple[Pointer, Pointer, Pointer, int],
    decay: float,
    written: Vector,
    reading: tuple[Pointer, Pointer],
    next_key: Pointer,
) -> tuple[Vector, Vector]:
    """One pass gives the new columns, the query's answer, and what they hold for the next key."""
    (source, target, wanted_next, size), (query, key) = matrix, reading
    answer = held = splat(0.0)
    for i in range(size):
        for line in range(0, LANES, _LINE):
            prefetch_far(wanted_next + (i * LANES + line))
        columns = fma(written, key[i], load(source + i * LANES) * decay)
        store(target + i * LANES, columns)
        answer = fma(columns, query[i], answer)
        if next_key is not None:
            held = fma(columns, next_key[i], held)
    return answer, held


@Kernel
def _log(arguments: Any, index: int, previous_task: int, scratch: Pointer) -> None:
    r: Recur = arguments[0]
    rows = _rows_of(r, index)
    for row in range(rows.kept, rows.stop):
        entry, token = _logged(r, rows, row - rows.kept), rows.first_token + row - rows.replayed
        _copy(entry, r.qkv + token * r.qkv_stride, r.channels)
        _copy(
            entry + r.channels, r.steps + token * r.steps_stride, (1 + r.is_delta) * r.value_heads
        )
