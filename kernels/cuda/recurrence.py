"""Recurrent layers in Triton. Grids depend on shapes alone, so a graph can replay them.

A run's *rows* are those that it replays, then its tokens. Three kernels take them through a layer:

1. `_prepare` convolves each row, and turns its step logits into a strength and a decay for each
   value head. A token's result goes to a temporary, and a replayed row's over its place in the log.
2. `_advance` takes some columns of one matrix through the rows in order, in registers. Every row
   runs the same instructions, so chunks and batches change no bit, with or without `exact`.
3. `_log` keeps the drafts' inputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels import interface
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.interface import Batch, RecurrentWeights, Run, StateShapes, StateSlots

MOST_RUNS = 32  # at a time. Most of a recorded step's runs may be empty
TILE_ROWS = 8
TILE_COLUMNS = 4
LOG_TILE = 1024

SLOT, FIRST, REPLAYED, CERTAIN, DRAFTS = (tl.constexpr(int(it)) for it in Run)
RUN_FIELDS, LENGTH_EPSILON = tl.constexpr(len(Run)), tl.constexpr(interface.LENGTH_EPSILON)


def state_shapes(shape: Recurrence, most_drafts: int) -> StateShapes:
    """Matrices are transposed, so that a sum over a key stays within one warp."""
    return StateShapes(
        (shape.taps - 1, shape.channels),
        (shape.value_heads, shape.value_size, shape.key_size),
        (most_drafts, 4 * triton.cdiv(shape.channels + 2 * shape.value_heads, 4)),
    )


def recur(
    out: Tensor,
    qkv: Tensor,
    steps: Tensor,
    weights: RecurrentWeights,
    state: StateSlots,
    batch: Batch,
) -> None:
    assert batch.runs is not None
    shape, (_, log_rows, width) = weights.shape, state.log.shape
    prepared = qkv.new_empty(len(qkv), width, dtype=torch.float32)
    at_once, padded_size = min(len(batch.runs), MOST_RUNS), triton.next_power_of_2(shape.key_size)
    shared = {
        "runs": batch.runs,
        "run_count": len(batch.runs),
        "positions": batch.positions,
        "log": state.log if log_rows else prepared,  # an empty tensor has no address
        "log_rows": log_rows,
        "width": width,
        "channels": shape.channels,
        "value_heads": shape.value_heads,
        "is_delta": shape.rule == "delta",
        "enable_fp_fusion": False,  # or an unrolled loop's copies might round differently
    }
    inputs = {
        "qkv": qkv,
        "steps": steps,
        "qkv_stride": qkv.stride(0),
        "steps_stride": steps.stride(0),
    }
    keys = {"key_heads": shape.key_heads, "key_size": shape.key_size, "padded_size": padded_size}
    _prepare[triton.cdiv(shape.channels, shape.key_size) + 1, at_once](
        *(prepared, state.history, weights.convolution, weights.bias),
        *(weights.step_bias, weights.rates),
        taps=shape.taps,
        padded_taps=triton.next_power_of_2(shape.taps),
        padded_heads=triton.next_power_of_2(shape.value_heads),
        tile_rows=TILE_ROWS,
        num_warps=4 if padded_size <= 128 else 8,
        **shared | inputs | keys,
    )
    _advance[shape.value_heads * triton.cdiv(shape.value_size, TILE_COLUMNS), at_once](
        *(out, prepared, state.matrices, weights.skips),
        value_size=shape.value_size,
        tile_columns=TILE_COLUMNS,
        num_warps=1,  # so that no row waits at a barrier
        **shared | keys,
    )
    if log_rows:
        _log[triton.cdiv(width, LOG_TILE), at_once](tile=LOG_TILE, **shared | inputs)


@triton.jit
def _rows_of(runs: tl.tensor, index: tl.tensor, positions: tl.tensor) -> tl.tuple:
    """Slot, the token of row 0, rows replayed, kept in the state and in all, and if it is new."""
    run = runs + index * RUN_FIELDS
    slot, first, replayed = tl.load(run + SLOT), tl.load(run + FIRST), tl.load(run + REPLAYED)
    kept = replayed + tl.load(run + CERTAIN)
    stop = kept + tl.load(run + DRAFTS)
    is_fresh = tl.load(positions + first, stop > replayed, 1) == 0
    return slot.to(tl.int64), (first - replayed).to(tl.int64), replayed, kept, stop, is_fresh


@triton.jit
def _inputs(
    places: tl.tuple,  # of row 0 in the history, the log and the batch, for some columns
    strides: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    replayed: tl.tensor,
    is_fresh: tl.tensor,
) -> tl.tensor:
    """The history has the rows under 0."""
    past = tl.load(places[0] + rows * strides[0], wanted & (rows < 0) & ~is_fresh, 0.0)
    logged = tl.load(places[1] + rows * strides[1], wanted & (rows >= 0) & (rows < replayed), 0.0)
    new = tl.load(places[2] + rows * strides[2], wanted & (rows >= replayed), 0.0)
    return tl.where(rows < 0, past, tl.where(rows < replayed, logged, new.to(tl.float32)))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`1 + small` would lose the digits of a small step."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit(
    do_not_specialize=["run_count", "log_rows"], do_not_specialize_on_alignment=["positions"]
)
def _prepare(
    prepared: tl.tensor,  # [tokens, width]: the channels, the strengths, the decays
    history: tl.tensor,
    convolution: tl.tensor,
    bias: tl.tensor,
    step_bias: tl.tensor,
    rates: tl.tensor,
    qkv: tl.tensor,
    steps: tl.tensor,
    runs: tl.tensor,
    run_count: tl.tensor,
    positions: tl.tensor,
    log: tl.tensor,
    log_rows: tl.tensor,
    qkv_stride: tl.constexpr,
    steps_stride: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    value_heads: tl.constexpr,
    padded_heads: tl.constexpr,
    is_delta: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    padded_size: tl.constexpr,
    taps: tl.constexpr,
    padded_taps: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    """As many channels as a key has. The last program takes the steps."""
    piece, in_tile = tl.program_id(0), tl.arange(0, tile_rows)[:, None]
    for index in range(tl.program_id(1), run_count, tl.num_programs(1)):
        slot, origin, replayed, kept, stop, is_fresh = _rows_of(runs, index, positions)
        own_log, tiles = log + slot * log_rows * width, tl.cdiv(stop, tile_rows)
        if piece == tl.num_programs(0) - 1:
            heads = tl.arange(0, padded_heads)[None, :]
            is_head, logged = heads < value_heads, own_log + channels + heads
            logits = (logged, logged, steps + origin * steps_stride + heads)
            for tile in range(tiles):
                rows = tile * tile_rows + in_tile
                has_step, apart = is_head & (rows < stop), (0, width, steps_stride)
                step = _inputs(logits, apart, rows, has_step, replayed, is_fresh)
                if is_delta:
                    strength = tl.sigmoid(step)
                    second = (logged, logged + value_heads, logits[2] + value_heads)
                    step = _inputs(second, apart, rows, has_step, replayed, is_fresh)
                step = _softplus(step + tl.load(step_bias + heads, is_head, 0.0))
                if not is_delta:
                    strength = step
                decay = tl.exp(step * tl.load(rates + heads, is_head, 0.0))
                result = prepared + origin * width + channels + heads
                result = tl.where(rows < replayed, logged, result) + rows * width
                tl.debug_barrier()
                tl.store(result, strength, has_step)
                tl.store(result + value_heads, decay, has_step)
        elif stop > 0:
            dims = tl.arange(0, padded_size)[None, :]
            columns = piece * key_size + dims
            inside, strides = (
                (dims < key_size) & (columns < channels),
                (channels, width, qkv_stride),
            )
            past = history + (slot + 1) * (taps - 1) * channels + columns
            places = (past, own_log + columns, qkv + origin * qkv_stride + columns)
            back = -1 - tl.arange(0, padded_taps)[:, None]
            in_history = inside & (back > -taps)
            last = _inputs(places, strides, kept + back, in_history, replayed, is_fresh)
            for tile in range(tiles):  # backwards, since a result may replace its input
                rows = (tiles - 1 - tile) * tile_rows + in_tile
                wanted = inside & (rows < stop)
                total = tl.load(bias + columns + 0 * rows, wanted, 0.0)
                for tap in tl.static_range(taps):
                    x = _inputs(places, strides, rows + tap + 1 - taps, wanted, replayed, is_fresh)
                    total += x * tl.load(convolution + tap * channels + columns, inside, 0.0)
                total *= tl.sigmoid(total)
                if is_delta:
                    scale = tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + LENGTH_EPSILON)
                    scale *= tl.where(piece < key_heads, key_size**-0.5, 1.0)
                    total *= tl.where(piece < 2 * key_heads, scale, 1.0)
                target = tl.where(rows < replayed, own_log, prepared + origin * width)
                tl.debug_barrier()
                tl.store(target + rows * width + columns, total, wanted)
            tl.debug_barrier()
            tl.store(past + back * channels, last, in_history)


@triton.jit
def _load_row(
    row: tl.tensor,
    queries: tl.tensor,
    in_key: tl.tensor,
    values: tl.tensor,
    in_value: tl.tensor,
    head: tl.tensor,
    keys: tl.constexpr,
    channels: tl.constexpr,
    value_heads: tl.constexpr,
) -> tl.tuple:
    query, key = tl.load(row + queries, in_key, 0.0), tl.load(row + keys + queries, in_key, 0.0)
    strength, decay = tl.load(row + channels + head), tl.load(row + channels + value_heads + head)
    return query, key, tl.load(row + 2 * keys + values, in_value, 0.0), strength, decay


@triton.jit(
    do_not_specialize=["run_count", "log_rows"], do_not_specialize_on_alignment=["positions"]
)
def _advance(
    out: tl.tensor,
    prepared: tl.tensor,
    matrices: tl.tensor,
    skips: tl.tensor,
    runs: tl.tensor,
    run_count: tl.tensor,
    positions: tl.tensor,
    log: tl.tensor,
    log_rows: tl.tensor,
    width: tl.constexpr,
    channels: tl.constexpr,
    value_heads: tl.constexpr,
    is_delta: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    padded_size: tl.constexpr,
    value_size: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    keys: tl.constexpr = key_heads * key_size
    tiles: tl.constexpr = (value_size + tile_columns - 1) // tile_columns
    head, dims = tl.program_id(0) // tiles, tl.arange(0, padded_size)[None, :]
    columns = tl.program_id(0) % tiles * tile_columns + tl.arange(0, tile_columns)[:, None]
    queries, values = (
        head // (value_heads // key_heads) * key_size + dims,
        head * value_size + columns,
    )
    in_key, in_value, skip = dims < key_size, columns < value_size, tl.load(skips + head)
    for index in range(tl.program_id(1), run_count, tl.num_programs(1)):
        slot, origin, replayed, kept, stop, is_fresh = _rows_of(runs, index, positions)
        if stop > 0:
            stored = matrices + (slot * value_heads * value_size + values) * key_size + dims
            matrix = tl.load(stored, in_key & in_value & ~is_fresh, 0.0)
            own_log, tokens = log + slot * log_rows * width, prepared + origin * width
            place = tl.where(replayed > 0, own_log, tokens)
            coming = _load_row(
                place, queries, in_key, values, in_value, head, keys, channels, value_heads
            )
            for row in range(stop):
                query, key, value, strength, decay = coming
                ahead = tl.minimum(row + 1, stop - 1)  # its loads overlap with this row's sums
                place = tl.where(ahead < replayed, own_log, tokens) + ahead * width
                coming = _load_row(
                    place, queries, in_key, values, in_value, head, keys, channels, value_heads
                )
                matrix *= decay
                written = value
                if is_delta:
                    written -= tl.sum(matrix * key, 1, keep_dims=True)
                matrix += written * strength * key
                answer = tl.sum(matrix * query, 1, keep_dims=True) + skip * value
                result = out + (origin + row) * value_heads * value_size + values
                tl.store(result, answer, in_value & (row >= replayed))
                if row == kept - 1:
                    tl.store(stored, matrix, in_key & in_value)


@triton.jit(
    do_not_specialize=["run_count", "log_rows"], do_not_specialize_on_alignment=["positions"]
)
def _log(
    qkv: tl.tensor,
    steps: tl.tensor,
    runs: tl.tensor,
    run_count: tl.tensor,
    positions: tl.tensor,
    log: tl.tensor,
    log_rows: tl.tensor,
    qkv_stride: tl.constexpr,
    steps_stride: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    value_heads: tl.constexpr,
    is_delta: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * tile + tl.arange(0, tile)
    is_channel = columns < channels
    inside = columns < channels + (2 * value_heads if is_delta else value_heads)
    for index in range(tl.program_id(1), run_count, tl.num_programs(1)):
        slot, origin, _, kept, stop, _fresh = _rows_of(runs, index, positions)
        for row in range(kept, stop):
            channel = qkv + (origin + row) * qkv_stride + columns
            step = steps + (origin + row) * steps_stride + columns - channels
            entry = log + (slot * log_rows + row - kept) * width + columns
            tl.store(entry, tl.load(tl.where(is_channel, channel, step), inside), inside)
