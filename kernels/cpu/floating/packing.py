"""Packs a weight matrix for the float32 tile, in its own precision.

The tile reads one vector for each input. Even and odd inputs form the two streams.
"""

from typing import NamedTuple

from torch import Tensor

from warmkv.kernels.cpu import panels
from warmkv.kernels.cpu.memory import Arena, round_up
from warmkv.kernels.cpu.panels import STREAMS, output_order, pack_bias, pack_columns
from warmkv.kernels.cpu.program import E2M1, E4M3, UINT4
from warmkv.kernels.cpu.target import HALF, LANES
from warmkv.kernels.weights import FLOAT16_GAIN, Quantized, Weight


class Panels(NamedTuple):
    """Outputs are padded to whole panels, and inputs to a `depth` of whole vectors."""

    values: Tensor  # [STREAMS, panels, depth / STREAMS, LANES], lanes paired as `load` expects
    scales: Tensor | None  # [1, panels, groups, LANES]; a weight is (value - zero) * scale
    zeros: Tensor | None
    bias: Tensor  # [panels * LANES] float32
    group_size: int


def pack(weight: Weight, bias: Tensor | None, arena: Arena, *, gated: bool) -> Panels:
    outputs, depth = weight.shape[0], round_up(weight.shape[1], LANES)
    order = output_order(outputs, gated)
    biases = pack_bias(bias, outputs, order)
    if not isinstance(weight, Quantized):
        return Panels(pack_columns(weight, order, arena, depth, STREAMS), None, None, biases, depth)
    if weight.bits == 4:
        values = _pack_nibbles(weight.codes, order, arena, depth)
    else:
        values = pack_columns(weight.codes, order, arena, depth, STREAMS)
    if weight.zeros is not None:
        scales, zeros = (pack_columns(part, order, arena) for part in (weight.scales, weight.zeros))
        return Panels(values, scales, zeros, biases, weight.group_size)
    scales = pack_columns(weight.scales.float() * FLOAT16_GAIN[weight.encoding], order, arena)
    return Panels(
        values.view(E2M1 if weight.bits == 4 else E4M3), scales, None, biases, weight.group_size
    )


def _pack_nibbles(codes: Tensor, order: Tensor, arena: Arena, depth: int) -> Tensor:
    packed = arena.take((STREAMS, len(order) // LANES, depth // STREAMS, HALF), codes.dtype)
    for out, rows in panels.slices(packed, order):
        columns = panels.columns(codes, rows, depth, STREAMS)
        out.copy_(columns[..., :HALF] | columns[..., HALF:] << 4)
    return packed.view(UINT4)
