"""Rounds a matrix multiplication's input, once for all threads. A task is one row."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.integer.dot import per_word
from warmkv.kernels.cpu.integer.layout import CHUNK, LEAST_GROUP, Panels
from warmkv.kernels.cpu.integer.rounding import round_group, scale_by_length, scale_by_peak
from warmkv.kernels.cpu.memory import round_up
from warmkv.kernels.cpu.native import Pointer, as_pointer_like, inline, moved
from warmkv.kernels.cpu.panels import Groups, expert_of
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load, load_up_to, store
from warmkv.kernels.cpu.target import LANES, TILE_ROWS

FEW_ROWS = 2  # so many have tiles of just their height
FACTORS = 2 * CHUNK // LEAST_GROUP  # of a row's chunk: each group's scale, then minus its sum


class Rounded(NamedTuple):
    """`memory` holds `[chunks, rows, FACTORS]` floats, then `[chunks, rows, CHUNK]` integers."""

    memory: Pointer
    like: Pointer  # has the integers' type
    chunks: int
    rows: int  # with the further ones that a tile computes
    group_size: int


class Round(NamedTuple):
    out: Rounded
    x: Pointer
    input_scales: Pointer
    rows: int
    inputs: int
    groups: Any


def round_input(
    x: Tensor, weights: Panels, workspace: Callable[[int], Tensor], groups: Groups | None
) -> tuple[Rounded, Call]:
    rows, inputs = x.shape
    chunks, padded = -(-inputs // CHUNK), rows if rows <= FEW_ROWS else round_up(rows, TILE_ROWS)
    if groups:  # whose tiles start at any row
        padded = rows + TILE_ROWS
    memory = workspace(chunks * padded * (FACTORS + CHUNK // 2))
    out = Rounded(memory, weights.activations, chunks, padded, weights.group_size)
    arguments = Round(out, x, weights.input_scales, rows, inputs, groups)
    return out, _round_row.call(arguments, padded, CHUNK)


@inline
def group_at(r: Rounded, row: int, k: int) -> tuple[Pointer, Pointer]:
    """The integers and the factors of a row's group that starts with input `k`."""
    at, within = k // CHUNK * r.rows + row, k % CHUNK
    integers = as_pointer_like(r.memory + r.chunks * r.rows * FACTORS, r.like)
    return integers + (at * CHUNK + within), r.memory + (at * FACTORS + within // LEAST_GROUP * 2)


@inline
def rescaled(x: Pointer, count: int, input_scales: Pointer, k: int, spare: Pointer) -> Pointer:
    """Inputs from `k` on, times their scales if there are any."""
    if input_scales is None:
        return x
    for i in range(0, count, LANES):
        store(spare + i, load_up_to(x + i, count - i, 0.0) * load(input_scales + (k + i)))
    return spare


@Kernel
def _round_row(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    """Integers past a row's end may stay as they are: their weights are 0."""
    r: Round = arguments[0]
    depth = (r.inputs + LEAST_GROUP - 1) & -LEAST_GROUP
    input_scales = moved(r.input_scales, expert_of(r.groups, min(row, r.rows - 1)) * depth)
    for k in range(0, r.inputs, r.out.group_size):
        (integers, factors), scale, total = group_at(r.out, row, k), 0.0, 0.0
        if row < r.rows:  # further rows get factors of 0: stale ones may be subnormal, so slow
            count = min(r.out.group_size, r.inputs - k)
            x = rescaled(r.x + (row * r.inputs + k), count, input_scales, k, scratch)
            has_8_bits = per_word(integers) == 4
            scale = scale_by_peak(x, count, 127) if has_8_bits else scale_by_length(x, count)
            total = round_group(integers, x, count, scale)
        factors[0], factors[1] = scale, -total * scale
