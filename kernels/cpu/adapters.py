"""What adapters add to a matmul. A task is one module, for one block of an adapter's tokens.

It computes both products, and so reads the module's weights once and in order. The matmul adds the
result to its own sums as it writes them, which leaves its activation fused.
"""

from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.adapters import NO_SLOT, NO_TOKEN, PANEL, LowRank, panels
from warmkv.kernels.cpu.memory import Workspace
from warmkv.kernels.cpu.native import Pointer, Tile, inline, prefetch
from warmkv.kernels.cpu.panels import Addend
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load, load_up_to, store, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import add_outer_product, add_products, store_tile, tiled
from warmkv.kernels.cpu.vector import sum_lanes

_PREFETCH_LEAD = 1024  # weights
_TILE_FLOATS = TILE_ROWS * LANES


class Terms(NamedTuple):
    out: Addend
    x: Pointer
    inputs: int
    blocks: Pointer
    weights: Pointer
    slot_weights: int
    places: Pointer  # from the first of the modules on
    slot_places: int
    modules: int
    first_width: int
    second_width: int
    outputs: int


class Task(NamedTuple):
    tokens: Pointer
    token_count: int
    weights: Pointer
    rank: int
    first_output: int
    outputs: int


def low_rank(x: Tensor, term: LowRank, workspace: Workspace) -> tuple[Addend, Call]:
    (pool, slots, blocks), (tokens, inputs) = term.batch, x.shape
    outputs, modules = sum(term.widths), len(term.widths)
    stride = outputs + LANES  # a matmul's last panel reads past the outputs
    out = Addend(workspace(tokens * stride), stride, slots)
    places = pool.places[:, term.first_module :]
    arguments = Terms(
        *(out, x, inputs, blocks, pool.weights, pool.weights.stride(0), places, places.stride(0)),
        *(modules, *(*term.widths, 0)[:2], outputs),
    )
    scratch = _TILE_FLOATS + TILE_ROWS * (panels(inputs) * PANEL + pool.max_rank)
    return out, _low_rank.call(arguments, len(blocks) * modules, scratch)


@inline
def _gather(rows: Pointer, height: int, t: Terms, task: Task, depth: int) -> None:
    """A tile's further rows repeat the last: stale ones may be subnormal, so slow."""
    for row in range(height):
        source = t.x + task.tokens[min(row, task.token_count - 1)] * t.inputs
        for k in range(0, depth, LANES):
            store(rows + (k * height + row * LANES), load_up_to(source + k, t.inputs - k, 0.0))


@tiled
@inline
def _both_products(zeros: Tile, t: Terms, task: Task, sums: Pointer) -> None:
    height, depth, weights = len(zeros), -(-t.inputs // PANEL) * PANEL, task.weights
    rows = sums + _TILE_FLOATS  # [depth / LANES, height, LANES]
    hidden = rows + TILE_ROWS * depth  # [rank, height]
    if task.rank:
        _gather(rows, height, t, task, depth)
    for r in range(task.rank):
        tile = zeros
        for k in range(0, depth, LANES):
            prefetch(weights + _PREFETCH_LEAD)
            tile = add_products(tile, rows + k * height, LANES, load(weights))
            weights += LANES
        store_tile(tile, sums, LANES, HALF)
        for row in range(height):
            hidden[r * height + row] = sum_lanes(load(sums + row * LANES))

    for output in range(0, task.outputs, LANES):
        tile, at = zeros, weights + (output // PANEL * PANEL * task.rank + output % PANEL)
        for r in range(task.rank):
            prefetch(weights + (output * task.rank + r * LANES + _PREFETCH_LEAD))
            tile = add_outer_product(tile, hidden + r * height, 1, load(at + r * PANEL))
        store_tile(tile, sums, LANES, HALF)
        for row in range(task.token_count):
            out = t.out.values + (task.tokens[row] * t.out.stride + task.first_output + output)
            store_up_to(out, load(sums + row * LANES), task.outputs - output)


@Kernel
def _low_rank(arguments: Any, number: int, previous_task: int, scratch: Pointer) -> None:
    t: Terms = arguments[0]
    block, module = divmod(number, t.modules)
    entry = t.blocks + block * (1 + TILE_ROWS)
    slot, tokens, count = entry[0], entry + 1, 1
    if slot == NO_SLOT:
        return
    while count < TILE_ROWS and tokens[count] != NO_TOKEN:
        count += 1
    place = t.places + (slot * t.slot_places + 2 * module)
    weights = t.weights + (slot * t.slot_weights + place[0] * PANEL)
    bounds = 0, t.first_width, t.first_width + t.second_width, t.outputs
    first, stop = bounds[module], bounds[module + 1]
    _both_products(count, (t, Task(tokens, count, weights, place[1], first, stop - first), scratch))
