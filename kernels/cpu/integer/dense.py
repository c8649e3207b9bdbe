"""Rounds dense weights to 12 bits as they load. A task is one panel."""

import math
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from warmkv.kernels.cpu.integer.layout import CHUNK, QUAD
from warmkv.kernels.cpu.integer.rounding import LEAST_PEAK, ROUNDER
from warmkv.kernels.cpu.native import F32, I16, I32, I64, Address, Pointer, primitive
from warmkv.kernels.cpu.panels import STREAMS
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import emit_load, load, store
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.cpu.vector import fma, maximum, splat

_TOP_CODE = 2047.0
_SAMPLED_ROWS = 32
_QUAD_INPUTS = 2 * QUAD


def choose_input_scales(weight: Tensor) -> Tensor:
    """A power of two for each input whose weights are all small or mostly large, and else 1.

    Models pair huge activations with tiny weights. Within a group, the first would swamp their
    neighbours and the second round to nothing, so the scale moves from one operand to the other.
    Only maxima and medians decide it: unlike a sum, those are the same on every machine.
    """
    peaks = torch.maximum(weight.amax(dim=0), -weight.amin(dim=0)).float()
    usual = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].abs().float().median(dim=0).values
    ratios = torch.fmax((peaks / peaks.median()).clamp(max=1), usual / usual[usual > 0].median())
    ratios = ratios.nan_to_num(nan=1, posinf=1).clamp(2**-20, 2**20)
    return torch.ldexp(torch.ones_like(ratios), (ratios * math.sqrt(0.5)).frexp().exponent)


class Rounding(NamedTuple):
    values: Pointer  # the first three as in `Panels`
    scales: Pointer
    input_scales: Pointer
    weight: Pointer
    order: Pointer  # the row of `weight` for each lane of each panel
    panels: int
    inputs: int
    depth: int


def round_weights(rounding: Rounding) -> Call:
    return _round_panel.call(rounding, rounding.panels, CHUNK * LANES)


@primitive(types.float32)
def _read_weight(builder: ir.IRBuilder, pointer: Address) -> ir.Value:
    if pointer.storage == "bfloat16":
        bits = builder.zext(builder.load(pointer.to(builder, I16)), I32)
        return builder.bitcast(builder.shl(bits, I32(16)), F32)
    return builder.extract_element(emit_load(builder, pointer, 1), I32(0))


@primitive(types.none)
def _store_quad(builder: ir.IRBuilder, out: Address, rounded: Address) -> None:
    """`rounded` has a vector for each of the quad's inputs, with the codes in the low bits."""
    words = ir.VectorType(I32, LANES)

    def vector_at(pointer: Address, index: int) -> ir.Value:
        return Address(pointer.value, "int32").plus(builder, I64(index * LANES)).to(builder, words)

    codes = [
        builder.and_(builder.load(vector_at(rounded, i), align=1), words(0xFFF))
        for i in range(_QUAD_INPUTS)
    ]
    *whole, last = (
        builder.or_(low, builder.shl(high, words(16)))
        for low, high in zip(codes[::2], codes[1::2], strict=True)
    )
    for index, pairs in enumerate(whole):
        third = builder.and_(builder.lshr(last, words(8 - 4 * index)), words(0x000F000F))
        stored = builder.or_(builder.shl(pairs, words(4)), third)
        builder.store(stored, vector_at(out, index), align=1)


@Kernel
def _round_panel(arguments: Any, panel: int, previous_task: int, columns: Pointer) -> None:
    r: Rounding = arguments[0]
    for first in range(0, r.depth, CHUNK):
        count, padded = min(CHUNK, r.inputs - first), min(CHUNK, r.depth - first)
        for lane in range(LANES):
            row = r.weight + (r.order[panel * LANES + lane] * r.inputs + first)
            for k in range(padded):
                columns[k * LANES + lane] = _read_weight(row + k) if k < count else 0.0

        peaks, nans = splat(LEAST_PEAK), splat(0.0)
        for k in range(padded):
            weights = load(columns + k * LANES) / r.input_scales[first + k]
            store(columns + k * LANES, weights)
            peaks = maximum(maximum(weights, weights * -1.0), peaks)
            nans = fma(weights, 0.0, nans)
        scales = (peaks + nans) / _TOP_CODE
        store(r.scales + (panel * -(-r.depth // CHUNK) + first // CHUNK) * LANES, scales)

        for k in range(padded):
            store(columns + k * LANES, load(columns + k * LANES) / scales + ROUNDER)
        for k in range(0, padded, _QUAD_INPUTS):
            place, stream = divmod((first + k) // _QUAD_INPUTS, STREAMS)
            start = (stream * r.panels + panel) * (r.depth // STREAMS) + place * _QUAD_INPUTS
            _store_quad(r.values + start * LANES, columns + k * LANES)
