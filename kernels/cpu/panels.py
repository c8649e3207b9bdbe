"""What the weights of every arithmetic share: a panel is LANES outputs side by side."""

import torch
from torch import Tensor

from warmkv.kernels.cpu.memory import Arena, round_up
from warmkv.kernels.cpu.native import Pointer, inline
from warmkv.kernels.cpu.storage import load, store_up_to
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.vector import silu, swap_halves

STREAMS = 2  # a panel lies in two places: a core gets more bandwidth from two streams than from one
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


@inline
def write_rows(
    out: Pointer, outputs: int, bias: Pointer, gated: int, panel: int, sums: Pointer, rows: int
) -> None:
    """Finish `[rows, LANES]` sums of one panel into the rows of `out`."""
    addend = load(bias + panel * LANES)
    width = HALF if gated else LANES
    count = min(width, outputs - panel * width)
    for row in range(rows):
        result = load(sums + row * LANES) + addend
        finished = silu(result) * swap_halves(result) if gated else result
        store_up_to(out + (row * outputs + panel * width), finished, count)
