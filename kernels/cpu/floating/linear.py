"""Matrix products with packed weights of any format. A task is one panel by one block of rows."""

from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.floating.packing import Panels
from warmkv.kernels.cpu.memory import round_up
from warmkv.kernels.cpu.native import Pointer, Tile, Vector, inline, prefetch
from warmkv.kernels.cpu.panels import STREAMS, rows_in_block, write_rows
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import lane, load, load_up_to, store
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import add_outer_product, store_tile, tiled
from warmkv.kernels.cpu.vector import fma, splat

_TILE_FLOATS = TILE_ROWS * LANES
_BLOCK_FLOATS = 96 * 1024  # a block of input rows should stay in the second-level cache
_LEAST_BLOCK_ROWS = 48  # but each pass over the weights must serve enough rows to pay for itself
_PREFETCH_LEAD = 1024  # weights, in each stream


class Product(NamedTuple):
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
    gated: int


def multiply(weights: Panels, threads: int, gated: bool, out: Tensor, x: Tensor) -> list[Call]:
    (rows, inputs), panels = x.shape, weights.values.shape[1]
    depth = round_up(inputs, LANES)
    block_rows = rows_in_block(
        rows, max(_BLOCK_FLOATS // depth, _LEAST_BLOCK_ROWS), panels, threads
    )
    groups, outputs = -(-depth // weights.group_size), out.shape[1]
    product = Product(
        *weights, panels, depth, groups, out, x, rows, inputs, outputs, block_rows, int(gated)
    )
    tasks, scratch = panels * -(-rows // block_rows), _TILE_FLOATS + block_rows * depth
    return [_multiply.call(product, tasks, scratch)]


def lookup(weights: Panels, out: Tensor, token_ids: Tensor) -> Call:
    (rows, inputs), panels = out.shape, weights.values.shape[1]
    depth = round_up(inputs, LANES)
    groups = -(-depth // weights.group_size)
    product = Product(*weights, panels, depth, groups, out, token_ids, rows, inputs, 0, 0, 0)
    return _lookup.call(product, rows)


@inline
def _values_at(p: Product, panel: int, k: int) -> Pointer:
    return (
        p.values + ((k % STREAMS * p.panels + panel) * (p.depth // STREAMS) + k // STREAMS) * LANES
    )


@inline
def _group_transform(scales: Pointer, zeros: Pointer, group: int) -> tuple[Vector, Vector]:
    """The factor and the addend that turn a group's stored values into weights."""
    if scales is None:
        return splat(1.0), splat(-0.0)  # LLVM knows that these change nothing, and drops the step
    scale = load(scales + group * LANES)
    return scale, load(zeros + group * LANES) * scale * -1.0


@tiled
@inline
def _multiply_tile(
    tile: Tile, p: Product, panel: int, x: Pointer, sums: Pointer, ahead: Pointer, pace: int
) -> None:
    values, to_odd = _values_at(p, panel, 0), p.panels * (p.depth // STREAMS) * LANES
    for group in range(p.groups):
        factor, addend = _group_transform(p.scales, p.zeros, panel * p.groups + group)
        for _ in range(min(p.group_size, p.depth - group * p.group_size) // LANES):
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
def _pack_rows(packed: Pointer, p: Product, first: int, rows: int) -> None:
    """As `[tiles, depth / LANES, TILE_ROWS, LANES]`, so a tile reads it at fixed offsets."""
    for row in range(rows):
        source = p.x + (first + row) * p.inputs
        target = packed + (row // TILE_ROWS * TILE_ROWS * p.depth + row % TILE_ROWS * LANES)
        for k in range(0, p.depth, LANES):
            store(target + k * TILE_ROWS, load_up_to(source + k, p.inputs - k, 0.0))


@Kernel
def _multiply(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    p: Product = arguments[0]
    block, panel = (0, task) if task < p.panels else divmod(task, p.panels)
    first = block * p.block_rows
    rows = min(p.block_rows, p.rows - first)
    sums, packed = scratch, scratch + _TILE_FLOATS
    if not 0 <= previous_task - block * p.panels < p.panels:
        _pack_rows(packed, p, first, rows)

    # Only the first tile needs weights from memory. Spreading the prefetches of the next panel
    # over all tiles keeps memory and the multipliers busy at the same time.
    tiles, rounds = -(-rows // TILE_ROWS), p.depth // STREAMS
    pace = -(-HALF // tiles) * 2  # even, for 4-bit weights
    ahead = _values_at(p, panel + 1, 0) + (_PREFETCH_LEAD - pace * rounds)
    for row in range(0, rows, TILE_ROWS):
        height = min(TILE_ROWS, rows - row)
        _multiply_tile(height, (p, panel, packed + row * p.depth, sums, ahead, pace))
        out = p.out + (first + row) * p.outputs
        write_rows(out, p.outputs, p.bias, p.gated, panel, sums, height)
        ahead += pace * rounds


@Kernel
def _lookup(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    p: Product = arguments[0]
    panel, column = divmod(p.x[row], LANES)
    for group in range(p.groups):
        factor, addend = _group_transform(p.scales, p.zeros, panel * p.groups + group)
        for k in range(group * p.group_size, min((group + 1) * p.group_size, p.inputs)):
            weights = fma(load(_values_at(p, panel, k)), factor, addend)
            p.out[row * p.inputs + k] = lane(weights, column)
