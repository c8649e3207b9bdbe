"""Packs a weight matrix for the integer tile. `layout` describes the result."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from warmkv.kernels.cpu.integer.dense import Rounding, choose_input_scales, round_weights
from warmkv.kernels.cpu.integer.layout import CHUNK, LEAST_GROUP, QUAD, Panels
from warmkv.kernels.cpu.integer.small_floats import E2M1_ZERO, recode_e2m1, recode_e4m3
from warmkv.kernels.cpu.memory import Arena, round_up
from warmkv.kernels.cpu.panels import STREAMS, output_order, pack_bias, pack_columns, slices
from warmkv.kernels.cpu.program import E2M1, INT12, SHIFTED8, UINT4, Call
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.weights import Quantized


def pack_dense(
    weight: Tensor, bias: Tensor | None, arena: Arena, run: Callable[[Call], None], *, gated: bool
) -> Panels:
    """Rounds the weights to 12 bits."""
    (outputs, inputs), order = weight.shape, output_order(len(weight), gated)
    panels, depth = len(order) // LANES, round_up(inputs, LEAST_GROUP)
    values = _take_values(arena, panels, depth, 12).view(INT12)
    scales = arena.take((1, panels, -(-depth // CHUNK), LANES), torch.float32)
    input_scales = functional.pad(choose_input_scales(weight), (0, depth - inputs), value=1)
    source = weight.contiguous(), order.int()
    run(round_weights(Rounding(values, scales, input_scales, *source, panels, inputs, depth)))
    biases, activations = pack_bias(bias, outputs, order), torch.empty(0, dtype=torch.int16)
    return Panels(values, scales, None, input_scales, biases, _log2(CHUNK), activations, CHUNK)


def pack_quantized(
    weight: Quantized, bias: Tensor | None, arena: Arena, activations: torch.dtype, *, gated: bool
) -> Panels:
    """Keeps the codes' size. Scales are repeated where a group does not divide a chunk."""
    (outputs, inputs), order = weight.shape, output_order(weight.shape[0], gated)
    depth = round_up(inputs, LEAST_GROUP)
    group = CHUNK if weight.group_size >= depth else math.gcd(weight.group_size, CHUNK)
    sources = torch.arange(0, depth, group) // weight.group_size
    codes, scales, input_scales = weight.codes, weight.scales[:, sources], None
    storage = UINT4 if weight.bits == 4 else torch.uint8
    if weight.encoding == "e4m3":
        (codes, scales, input_scales), storage = recode_e4m3(codes, scales, group), SHIFTED8
    elif weight.encoding == "e2m1":
        (codes, scales, input_scales), storage = recode_e2m1(codes, scales), E2M1

    values = _take_values(arena, len(order) // LANES, depth, weight.bits)
    # The activations beside the padding may be anything.
    padding, zero_code = (0, depth - inputs), E2M1_ZERO if weight.encoding == "e2m1" else 0
    for out, rows in slices(values, order):
        padded = functional.pad(codes.index_select(0, rows), padding, value=zero_code)
        words = _words(padded, weight.bits, activations)
        # From [outputs, quads, vectors].
        by_stream = words.view(-1, LANES, words.shape[1] // STREAMS, STREAMS, words.shape[2])
        out.unflatten(2, (-1, words.shape[2])).copy_(by_stream.permute(3, 0, 2, 4, 1))
    return Panels(
        values.view(storage),
        pack_columns(scales, order, arena),
        None if weight.zeros is None else pack_columns(weight.zeros[:, sources], order, arena),
        None if input_scales is None else functional.pad(input_scales, padding, value=1),
        pack_bias(bias, outputs, order),
        _log2(group),
        torch.empty(0, dtype=activations),
        LEAST_GROUP if activations == torch.int8 else group,
    )


def _take_values(arena: Arena, panels: int, depth: int, bits: int) -> Tensor:
    return arena.take((STREAMS, panels, depth * bits // 32 // STREAMS, LANES), torch.int32)


def _words(codes: Tensor, bits: int, activations: torch.dtype) -> Tensor:
    if activations == torch.int8:
        return codes.view(torch.int32).view(len(codes), -1, QUAD)
    a, b, c, d = codes.short().view(torch.int32).view(len(codes), -1, QUAD).unbind(dim=2)
    if bits == 4:
        return (a | b << 4 | c << 8 | d << 12)[..., None]
    return torch.stack([a | b << 8, c | d << 8], dim=2)


def _log2(power: int) -> int:
    return power.bit_length() - 1
