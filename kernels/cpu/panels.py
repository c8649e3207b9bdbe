"""Packs a weight matrix into panels: LANES outputs side by side, input after input.

A matrix product then reads one vector for each input. Even and odd inputs lie apart, because a
core gets more bandwidth from two streams than from one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warmkv.kernels.cpu.memory import Arena, round_up
from warmkv.kernels.cpu.target import HALF, LANES
from warmkv.kernels.weights import Quantized, Weight

STREAMS = 2
_SLICE_ROWS = 64 * LANES  # packing works on this many outputs at a time, to bound its memory
_CODE_TYPES = {4: torch.bits4x2, 8: torch.uint8}


class Panels(NamedTuple):
    """Outputs are padded to whole panels, and inputs to a `depth` of whole vectors."""

    values: Tensor  # [STREAMS, panels, depth / STREAMS, LANES], lanes paired as `load` expects
    scales: Tensor | None  # [1, panels, groups, LANES]; a weight is (value - zero) * scale
    zeros: Tensor | None
    bias: Tensor  # [panels, 1, LANES] float32
    group_size: int


def pack(weight: Weight, bias: Tensor | None, arena: Arena, *, gated: bool) -> Panels:
    """With `gated`, a panel is HALF outputs of the gate beside the same ones of the up rows."""
    outputs, depth = weight.shape[0], round_up(weight.shape[1], LANES)
    rows = _row_order(outputs, gated)
    bias = torch.zeros(outputs, dtype=torch.float32) if bias is None else bias.float()
    biases = _transpose(bias[:, None], rows, 1).contiguous()
    if not isinstance(weight, Quantized):
        values = _pack_values(weight, rows, depth, weight.dtype, arena, STREAMS)
        return Panels(values, None, None, biases, depth)
    groups = weight.scales.shape[1]
    return Panels(
        _pack_values(weight.codes, rows, depth, _CODE_TYPES[weight.bits], arena, STREAMS),
        _pack_values(weight.scales, rows, groups, weight.scales.dtype, arena),
        _pack_values(weight.zeros, rows, groups, torch.uint8, arena),
        biases,
        weight.group_size,
    )


def _row_order(outputs: int, gated: bool) -> Tensor:
    """The matrix row of each lane of each panel. Padding repeats a row, and is never stored."""
    if not gated:
        return torch.arange(round_up(outputs, LANES)).clamp(max=outputs - 1)
    gate = torch.arange(round_up(outputs // 2, HALF)).clamp(max=outputs // 2 - 1).view(-1, HALF)
    return torch.cat([gate, gate + outputs // 2], dim=1).flatten()


def _transpose(matrix: Tensor, rows: Tensor, depth: int) -> Tensor:
    padded = torch.nn.functional.pad(matrix.index_select(0, rows), (0, depth - matrix.shape[1]))
    return padded.view(-1, LANES, depth).transpose(1, 2)


def _pack_values(
    matrix: Tensor, rows: Tensor, depth: int, dtype: torch.dtype, arena: Arena, streams: int = 1
) -> Tensor:
    nibbles = dtype == torch.bits4x2
    shape = (streams, len(rows) // LANES, depth // streams, HALF if nibbles else LANES)
    packed = arena.take(shape, matrix.dtype)
    slices = zip(packed.split(_SLICE_ROWS // LANES, dim=1), rows.split(_SLICE_ROWS), strict=True)
    for out, some_rows in slices:
        if dtype == torch.bfloat16:
            some_rows = some_rows.view(-1, 2, HALF).transpose(1, 2).flatten()
        panels = _transpose(matrix, some_rows, depth).unflatten(1, (-1, streams)).movedim(2, 0)
        out.copy_(panels[..., :HALF] | panels[..., HALF:] << 4 if nibbles else panels)
    return packed.view(dtype)
