"""Matmuls with packed weights of any format. A task is one panel by one block of rows."""

from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.floating.packing import Panels
from warmkv.kernels.cpu.memory import round_up
from warmkv.kernels.cpu.native import Pointer, Tile, Vector, as_int32, inline, prefetch
from warmkv.kernels.cpu.panels import (
    STREAMS,
    Addend,
    Groups,
    add_to_sums,
    blocks_of,
    work_of,
    write_rows,
)
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import lane, load, load_up_to, store
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import add_outer_product, store_tile, tiled
from warmkv.kernels.cpu.vector import fma, splat

_TILE_FLOATS = TILE_ROWS * LANES
# A thread's scratch: a tile's sums, the first row of the block that it has packed, and that block.
_PACKED_FROM, _PACKED = _TILE_FLOATS, _TILE_FLOATS + LANES
_BLOCK_FLOATS = 96 * 1024  # a block of input rows should stay in the second-level cache
_LEAST_BLOCK_ROWS = 48  # but each pass over the weights must serve enough rows to pay for itself
_PREFETCH_LEAD = 1024  # weights, in each stream


class Matmul(NamedTuple):
    values: Pointer  # the first five are a `Panels`
    scales: Pointer
    zeros: Pointer
    bias: Pointer
    group_size: int
    panels: int
    depth: int
    groups: int
    out: Pointer
    x: Pointer  # or token ids, in a lookup
    rows: int
    inputs: int
    outputs: int
    block_rows: int
    activation: int
    row_groups: Any  # `Groups`, if the weights are stacked experts
    addend: Any  # an `Addend`, in a step with adapters


class Place(NamedTuple):
    """Where a panel begins."""

    values: Pointer
    first_group: int


def multiply(
    weights: Panels,
    threads: int,
    activation: int,
    out: Tensor,
    x: Tensor,
    groups: Groups | None = None,
    addend: Addend | None = None,
) -> list[Call]:
    (rows, inputs), panels = x.shape, weights.values.shape[-3]
    depth = round_up(inputs, LANES)
    most_rows = max(_BLOCK_FLOATS // depth, _LEAST_BLOCK_ROWS)
    block_rows, tasks = blocks_of(rows, most_rows, panels, threads, groups)
    sizes = panels, depth, -(-depth // weights.group_size)
    matmul = Matmul(
        *weights, *sizes, out, x, rows, inputs, out.shape[1], block_rows, activation, groups, addend
    )
    return [_multiply.call(matmul, tasks, _PACKED + block_rows * depth)]


def lookup(weights: Panels, out: Tensor, token_ids: Tensor) -> Call:
    (rows, inputs), panels = out.shape, weights.values.shape[1]
    depth = round_up(inputs, LANES)
    groups = -(-depth // weights.group_size)
    matmul = Matmul(
        *weights, panels, depth, groups, out, token_ids, rows, inputs, 0, 0, 0, None, None
    )
    return _lookup.call(matmul, rows)


@inline
def _values_at(m: Matmul, panel: int, k: int) -> Pointer:
    return (
        m.values + ((k % STREAMS * m.panels + panel) * (m.depth // STREAMS) + k // STREAMS) * LANES
    )


@inline
def _group_transform(scales: Pointer, zeros: Pointer, group: int) -> tuple[Vector, Vector]:
    """The factor and the addend that turn a group's stored values into weights."""
    if scales is None:
        return splat(1.0), splat(-0.0)  # LLVM knows that these change nothing, and drops the step
    scale = load(scales + group * LANES)
    if zeros is None:
        return scale, splat(-0.0)
    return scale, load(zeros + group * LANES) * scale * -1.0


@tiled
@inline
def _multiply_tile(
    tile: Tile, m: Matmul, at: Place, x: Pointer, sums: Pointer, ahead: Pointer, pace: int
) -> None:
    values, to_odd = at.values, m.panels * (m.depth // STREAMS) * LANES
    for group in range(m.groups):
        factor, addend = _group_transform(m.scales, m.zeros, at.first_group + group)
        for _ in range(min(m.group_size, m.depth - group * m.group_size) // LANES):
            for k in range(0, LANES, STREAMS):
                prefetch(ahead)
                even = fma(load(values), factor, addend)
                tile = add_outer_product(tile, x + k, LANES, even)
                prefetch(ahead + to_odd)
                odd = fma(load(values + to_odd), factor, addend)
                tile = add_outer_product(tile, x + (k + 1), LANES, odd)
                values += LANES
                ahead += pace
            x += _TILE_FLOATS
    store_tile(tile, sums, LANES, HALF)


@inline
def _pack_rows(packed: Pointer, m: Matmul, first: int, rows: int) -> None:
    """As `[tiles, depth / LANES, TILE_ROWS, LANES]`, so a tile reads it at fixed offsets."""
    for row in range(rows):
        source = m.x + (first + row) * m.inputs
        target = packed + (row // TILE_ROWS * TILE_ROWS * m.depth + row % TILE_ROWS * LANES)
        for k in range(0, m.depth, LANES):
            store(target + k * TILE_ROWS, load_up_to(source + k, m.inputs - k, 0.0))


@Kernel
def _multiply(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    m: Matmul = arguments[0]
    expert, panel, first, rows = work_of(m.row_groups, task, m.panels, m.block_rows, m.rows)
    sums, packed, packed_from = scratch, scratch + _PACKED, as_int32(scratch + _PACKED_FROM)
    if previous_task < 0:
        packed_from[0] = -1
    if not rows:
        return
    if packed_from[0] != first:
        _pack_rows(packed, m, first, rows)
        packed_from[0] = first
    panels_before = expert * m.panels
    values = _values_at(m, panel, 0) + panels_before * m.depth * LANES
    at, bias = Place(values, (panels_before + panel) * m.groups), m.bias + panels_before * LANES

    # Only the first tile needs weights from memory. Spreading the prefetches of the next panel
    # over all tiles keeps memory and the multipliers busy at the same time.
    tiles, rounds = -(-rows // TILE_ROWS), m.depth // STREAMS
    pace = -(-HALF // tiles) * 2  # even, for 4-bit weights
    ahead = values + (rounds * LANES + _PREFETCH_LEAD - pace * rounds)
    for row in range(0, rows, TILE_ROWS):
        height = min(TILE_ROWS, rows - row)
        _multiply_tile(height, (m, at, packed + row * m.depth, sums, ahead, pace))
        add_to_sums(sums, m.addend, m.outputs, m.activation, panel, first + row, height)
        out = m.out + (first + row) * m.outputs
        write_rows(out, m.outputs, bias, m.activation, panel, sums, height)
        ahead += pace * rounds


@Kernel
def _lookup(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    m: Matmul = arguments[0]
    panel, column = divmod(m.x[row], LANES)
    for group in range(m.groups):
        factor, addend = _group_transform(m.scales, m.zeros, panel * m.groups + group)
        for k in range(group * m.group_size, min((group + 1) * m.group_size, m.inputs)):
            weights = fma(load(_values_at(m, panel, k)), factor, addend)
            m.out[row * m.inputs + k] = lane(weights, column)
