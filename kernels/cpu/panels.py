"""What the weights of every arithmetic share: a panel is LANES outputs side by side."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmkv.kernels.adapters import NO_SLOT
from warmkv.kernels.cpu.memory import Arena, round_up
from warmkv.kernels.cpu.native import Pointer, Vector, inline
from warmkv.kernels.cpu.storage import load, load_halves, store, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.vector import fma, swap_halves, times_sigmoid, where_below
from warmkv.kernels.interface import GELU_CUBIC, GELU_LINEAR, SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

STREAMS = 2  # a panel lies in two places: a core gets more bandwidth from two streams than from one
_SILU, _GELU = int(Activation.SILU), int(Activation.GELU)
_TASKS_PER_THREAD = 4
_SLICE_ROWS = 64 * LANES  # packing works on this many outputs at a time, to bound its memory


def output_order(outputs: int, gated: bool) -> Tensor:
    """The matrix row of each lane of each panel. Padding repeats a row, and is never stored.

    With `gated`, a panel is HALF outputs of the gate beside the same ones of the up rows.
    """
    if not gated:
        return torch.arange(round_up(outputs, LANES)).clamp(max=outputs - 1)
    gate = torch.arange(round_up(outputs // 2, HALF)).clamp(max=outputs // 2 - 1).view(-1, HALF)
    return torch.cat([gate, gate + outputs // 2], dim=1).flatten()


def pack_bias(bias: Tensor | None, outputs: int, order: Tensor) -> Tensor:
    return (torch.zeros(outputs, dtype=torch.float32) if bias is None else bias.float())[order]


def pack_columns(
    matrix: Tensor, order: Tensor, arena: Arena, depth: int | None = None, streams: int = 1
) -> Tensor:
    """As `[streams, panels, depth / streams, LANES]`, with lanes paired as `load` expects."""
    depth = depth or matrix.shape[1]
    packed = arena.take((streams, len(order) // LANES, depth // streams, LANES), matrix.dtype)
    for out, rows in slices(packed, order):
        if matrix.dtype == torch.bfloat16:
            rows = rows.view(-1, 2, HALF).transpose(1, 2).flatten()
        out.copy_(columns(matrix, rows, depth, streams))
    return packed


def slices(packed: Tensor, order: Tensor) -> "zip[tuple[Tensor, Tensor]]":
    return zip(packed.split(_SLICE_ROWS // LANES, dim=1), order.split(_SLICE_ROWS), strict=True)


def columns(matrix: Tensor, rows: Tensor, depth: int, streams: int) -> Tensor:
    padded = torch.nn.functional.pad(matrix.index_select(0, rows), (0, depth - matrix.shape[1]))
    return padded.view(-1, LANES, depth).mT.view(-1, depth // streams, streams, LANES).movedim(2, 0)


def rows_in_block(rows: int, most: int, panels: int, threads: int) -> int:
    """Equal blocks of whole tiles, small enough that each thread gets a few tasks."""
    blocks = max(-(-rows // most), -(-_TASKS_PER_THREAD * threads // panels))
    return round_up(-(-rows // blocks), TILE_ROWS)


class Groups(NamedTuple):
    """Rows sorted by the expert whose matrix multiplies them, in blocks of one expert's."""

    blocks: Pointer  # their number, then the expert, first row and number of rows of each
    row_experts: Pointer
    most_blocks: int  # a call has tasks for so many, since only the step itself finds their number
    block_rows: int


class Addend(NamedTuple):
    """What adapters add to a matmul's sums, in the order of the matrix's rows."""

    values: Pointer  # [rows, stride]
    stride: int
    slots: Pointer  # a row with `NO_SLOT` has no values


def blocks_of(
    rows: int, most: int, panels: int, threads: int, groups: Groups | None
) -> tuple[int, int]:
    """The most rows in a block, and a call's tasks."""
    if groups:
        return groups.block_rows, panels * groups.most_blocks
    block_rows = rows_in_block(rows, most, panels, threads)
    return block_rows, panels * -(-rows // block_rows)


@inline
def work_of(
    groups: Any, task: int, panels: int, block_rows: int, rows: int
) -> tuple[int, int, int, int]:
    """A task's expert, panel, first row and number of rows. With `groups`, that may be 0."""
    if groups is None:
        block, panel = (0, task) if task < panels else divmod(task, panels)
        return 0, panel, block * block_rows, min(block_rows, rows - block * block_rows)
    # The idle tasks are spread evenly, so that each thread's range has as much to do.
    item = task * groups.blocks[0] // groups.most_blocks
    is_idle = item == (task + 1) * groups.blocks[0] // groups.most_blocks
    entry = groups.blocks + (1 + 3 * (item // panels))
    return entry[0], item % panels, entry[1], 0 if is_idle else entry[2]


@inline
def expert_of(groups: Any, row: int) -> int:
    if groups is None:
        return 0
    expert: int = groups.row_experts[row]
    return expert


@inline
def _activate(both: Vector, activation: int) -> Vector:
    """The gate is in the low half of `both`, and so is the result."""
    up = swap_halves(both)
    if activation == _SILU:
        return times_sigmoid(both, both) * up
    if activation == _GELU:
        return times_sigmoid(both, fma(both * both, GELU_CUBIC, GELU_LINEAR) * both) * up
    # Written so that NaN stays NaN.
    gate, up = (
        where_below(SWIGLU_LIMIT, both, SWIGLU_LIMIT, both),
        where_below(SWIGLU_LIMIT, up, SWIGLU_LIMIT, up),
    )
    up = where_below(up, -SWIGLU_LIMIT, -SWIGLU_LIMIT, up)
    return times_sigmoid(gate, gate * SWIGLU_ALPHA) * (up + 1.0)


@inline
def add_to_sums(
    sums: Pointer, addend: Any, outputs: int, activation: int, panel: int, first: int, rows: int
) -> None:
    """To `[rows, LANES]` sums of one panel, from row `first` on. `addend` may be None."""
    if addend is None:
        return
    low, high = (panel * HALF, outputs) if activation else (panel * LANES, HALF)
    for row in range(rows):
        if addend.slots[first + row] != NO_SLOT:
            own, values = sums + row * LANES, addend.values + ((first + row) * addend.stride + low)
            store(own, load(own) + load_halves(values, values + high))


@inline
def write_rows(
    out: Pointer, outputs: int, bias: Pointer, activation: int, panel: int, sums: Pointer, rows: int
) -> None:
    """Finish `[rows, LANES]` sums of one panel into the rows of `out`. 0 is no activation."""
    addend = load(bias + panel * LANES)
    width = HALF if activation else LANES
    count = min(width, outputs - panel * width)
    for row in range(rows):
        result = load(sums + row * LANES) + addend
        finished = _activate(result, activation) if activation else result
        store_up_to(out + (row * outputs + panel * width), finished, count)
