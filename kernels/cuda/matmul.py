"""Matrix multiplications in Triton, over dense, 8-bit and 4-bit weights.

One program computes a tile of outputs, and adds along the inputs in order. The formats differ only
in `_load_weights`, which widens codes in registers: weights stay packed in device memory.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from warmkv.kernels.weights import FLOAT16_GAIN, Quantized, Weight

LOOKUP_INPUTS = 512
BAND_TILES = tl.constexpr(8)  # neighbouring programs share this many tiles of tokens in L2
TWO_TO_THE_23 = tl.constexpr(0x4B000000)  # as float32; its lowest bits count whole numbers
E4M3_GAIN, E2M1_GAIN = (tl.constexpr(FLOAT16_GAIN[it]) for it in ("e4m3", "e2m1"))


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


TILES = (
    Tile(tokens=16, outputs=32, inputs=256, warps=4, stages=4),
    Tile(tokens=64, outputs=64, inputs=64, warps=4, stages=4),
    Tile(tokens=128, outputs=128, inputs=64, warps=8, stages=3),
)
EXACT = TILES[1]  # for every batch: shape decides the instructions, and so the rounding


@dataclass(frozen=True)
class Matrix:
    """A weight matrix in device memory."""

    inputs: int
    data: Tensor  # [outputs, inputs], or half as wide for 4 bits, an even input's in the low half
    scales: Tensor | None = None  # as in `Quantized`
    zeros: Tensor | None = None
    bits: int = 16
    group_size: int = 0  # with scales but no zeros, the codes are floats

    @classmethod
    def upload(cls, weight: Weight, device: torch.device, dtype: torch.dtype) -> Self:
        if not isinstance(weight, Quantized):
            return cls(weight.shape[1], weight.to(device, dtype, copy=True).contiguous())
        codes = weight.codes.to(device, copy=True)
        if weight.bits == 4:
            codes = functional.pad(codes, (0, codes.shape[1] % 2))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        scales = weight.scales.to(device, copy=True).contiguous()
        zeros = None if weight.zeros is None else weight.zeros.to(device, copy=True).contiguous()
        return cls(
            weight.shape[1], codes.contiguous(), scales, zeros, weight.bits, weight.group_size
        )

    def multiply(self, out: Tensor, x: Tensor, bias: Tensor | None, *, exact: bool) -> None:
        tokens, outputs = out.shape
        tile = EXACT if exact else TILES[(tokens > 32) + (tokens > 128)]
        _multiply[triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs),](
            *(out, x, bias, tokens, outputs),
            tile_tokens=tile.tokens,
            tile_outputs=tile.outputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self.arguments(tile.inputs),
        )

    def lookup(self, out: Tensor, row_ids: Tensor) -> None:
        grid = len(out), triton.cdiv(self.inputs, LOOKUP_INPUTS)
        _lookup[grid](out, row_ids, num_warps=1, **self.arguments(LOOKUP_INPUTS))

    def arguments(self, tile_inputs: int) -> dict[str, Any]:
        return {
            "data": self.data,
            "scales": self.scales,
            "zeros": self.zeros,
            "row_length": self.data.shape[1],
            "group_size": self.group_size,
            "inputs": self.inputs,
            "bits": self.bits,
            "tile_inputs": tile_inputs,
            "run": math.gcd(self.group_size, tile_inputs),
        }


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_length: tl.tensor,
    group_size: tl.tensor,
    inputs: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    band_programs = BAND_TILES * tl.cdiv(outputs, tile_outputs)
    band_start = tl.program_id(0) // band_programs * BAND_TILES
    band_tiles = tl.minimum(tl.cdiv(tokens, tile_tokens) - band_start, BAND_TILES)
    in_band = tl.program_id(0) % band_programs
    token = (band_start + in_band % band_tiles) * tile_tokens + tl.arange(0, tile_tokens)
    output = in_band // band_tiles * tile_outputs + tl.arange(0, tile_outputs)
    # Past an edge, a tile reads the last row again and stores nothing.
    x_rows = x + tl.minimum(token, tokens - 1).to(tl.int64)[None, :] * inputs
    rows = tl.minimum(output, outputs - 1).to(tl.int64)[:, None]
    matrix = (data, row_length, group_size, inputs)
    sums = multiply_tile(matrix, scales, zeros, bias, rows, x_rows, bits, run, tile_inputs)
    inside = (output < outputs)[:, None] & (token < tokens)[None, :]
    tl.store(out + token.to(tl.int64)[None, :] * outputs + output[:, None], sums, inside)


@triton.jit
def multiply_tile(
    matrix: tl.tuple,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,  # [outputs, 1], of the matrix
    x_rows: tl.tensor,  # [1, tokens], as pointers
    bits: tl.constexpr,
    run: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> tl.tensor:
    """Weights are the left operand, the only one that Hopper's tensor cores take from registers."""
    inputs = matrix[3]
    sums = tl.zeros([rows.shape[0], x_rows.shape[1]], tl.float32)
    for step in range(tl.cdiv(inputs, tile_inputs)):
        columns = step * tile_inputs + tl.arange(0, tile_inputs)[:, None]
        activations = tl.load(x_rows + columns, columns < inputs, 0.0)
        weights = _load_weights(matrix, scales, zeros, rows, step, bits, run, tile_inputs)
        sums = tl.dot(weights.to(activations.dtype), activations, sums)
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)
    return sums


@triton.jit
def _lookup(
    out: tl.tensor,
    row_ids: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_length: tl.tensor,
    group_size: tl.tensor,
    inputs: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    token, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(row_ids + token).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    matrix = (data, row_length, group_size, inputs)
    weights = _load_weights(matrix, scales, zeros, row, step, bits, run, tile_inputs)
    columns = step * tile_inputs + tl.arange(0, tile_inputs)[None, :]
    tl.store(out + token * inputs + columns, weights, columns < inputs)


@triton.jit
def _load_weights(
    matrix: tl.tuple,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,  # [rows, 1]
    step: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,  # consecutive inputs that always lie in one group
    tile_inputs: tl.constexpr,
) -> tl.tensor:
    """`[rows, tile_inputs]` weights from `step * tile_inputs` on; finite past a row's end."""
    data, row_length, group_size, inputs = matrix
    width: tl.constexpr = tile_inputs // 2 if bits == 4 else tile_inputs
    columns = step * width + tl.arange(0, width)[None, :]
    weights = tl.load(data + rows * row_length + columns, columns < row_length, 0)
    if bits == 4:
        weights = tl.interleave(weights & 15, weights >> 4)
    if scales is not None:
        starts = step * tile_inputs + tl.arange(0, tile_inputs // run)[None, :] * run
        groups = rows * tl.cdiv(inputs, group_size) + tl.minimum(starts, inputs - 1) // group_size
        codes = tl.reshape(weights, [rows.shape[0], tile_inputs // run, run])
        scale = tl.load(scales + groups).to(tl.float32)[:, :, None]
        if zeros is None:
            steps, scale = _as_float16(codes, bits), scale * (E4M3_GAIN if bits == 8 else E2M1_GAIN)
        else:
            steps = _offset_float(codes) - _offset_float(tl.load(zeros + groups))[:, :, None]
        weights = tl.reshape(steps * scale, [rows.shape[0], tile_inputs])
    return weights


@triton.jit
def _offset_float(codes: tl.tensor) -> tl.tensor:
    """`2**23 + codes`, by setting bits: converting integers runs at a fraction of that speed."""
    return (codes.to(tl.int32) | TWO_TO_THE_23).to(tl.float32, bitcast=True)


@triton.jit
def _as_float16(codes: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """The bits of e4m3 or e2m1 in a float16's fields. sm_80 has no conversion of its own."""
    sign: tl.constexpr = 1 << (bits - 1)
    wide = codes.to(tl.uint16)
    moved = (wide & sign) << (16 - bits) | (wide & (sign - 1)) << (7 if bits == 8 else 9)
    return moved.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
