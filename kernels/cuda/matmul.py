"""Matrix multiplications in Triton, over dense, 8-bit and 4-bit weights.

One program computes a tile of outputs, and adds along the inputs in order. Codes are widened in
registers: weights stay packed in device memory.

A narrow matrix has too few tiles to fill a GPU, so its sums are cut into parts, by its shape alone.
A small batch gives each part a program, and a second kernel adds the parts in order. Under `exact`,
a large batch adds the same parts in the same order within one program.

4-bit codes lie in 16-bit words. Of 64 inputs, word `i` has `i`, `i + 16`, `i + 32` and `i + 48`. So
one shift and mask of a tile gives a *plane*, an operand as it stands, and no code changes threads.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from warmkv.kernels.cuda.tuning import Shapes, Tuner, shape
from warmkv.kernels.weights import FLOAT16_GAIN, Quantized, Weight, tensors_among

LOOKUP_INPUTS = 512
ADD_TILE = 512
MOST_SPLIT_TOKENS = 64  # more have enough tiles
WANTED_PROGRAMS = 512  # of 64 outputs
LEAST_PART, PART_MULTIPLE = 512, 256  # inputs; every tile's divide the latter

BAND_TILES = tl.constexpr(8)  # neighbouring programs share this many tiles of tokens in L2
PLANE = tl.constexpr(16)  # consecutive inputs
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # which runs no PTX
E4M3_GAIN, E2M1_GAIN = (tl.constexpr(FLOAT16_GAIN[it]) for it in ("e4m3", "e2m1"))


def _shapes(*tiles: tuple[int, int, int, int, int]) -> Shapes:
    return tuple(
        shape(tile_tokens=tokens, tile_outputs=outputs, tile_inputs=inputs, warps=warps, stages=n)
        for tokens, outputs, inputs, warps, n in tiles
    )


# For few, more and many tokens: tokens, outputs, inputs, warps and stages.
TILES = (
    _shapes((16, 64, 128, 4, 4), (16, 64, 256, 4, 3), (16, 128, 128, 4, 4)),
    _shapes((64, 64, 64, 4, 4), (64, 128, 64, 4, 4), (64, 64, 128, 4, 4)),
    _shapes((128, 128, 64, 8, 3), (128, 128, 64, 4, 4), (256, 128, 64, 8, 3)),
)
# For every batch: shape decides the instructions, and so the rounding. Stages only prefetch.
EXACT = _shapes((64, 64, 64, 4, 4), (64, 64, 64, 4, 3), (64, 64, 64, 4, 6))


@dataclass(frozen=True)
class Matrix:
    """A weight matrix in device memory."""

    inputs: int
    data: Tensor  # [outputs, inputs], or for 4 bits [outputs, words]
    scales: Tensor | None = None  # as in `Quantized`
    zeros: Tensor | None = None
    bits: int = 16
    group_size: int = 0  # with scales but no zeros, the codes are floats

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_among(self.data, self.scales, self.zeros)

    @classmethod
    def upload(cls, weight: Weight, device: torch.device, dtype: torch.dtype) -> Self:
        if not isinstance(weight, Quantized):
            return cls(weight.shape[1], weight.to(device, dtype, copy=True).contiguous())
        codes = weight.codes.to(device, copy=True)
        if weight.bits == 4:
            padded = functional.pad(codes, (0, -codes.shape[1] % (4 * PLANE.value)))
            a, b, c, d = padded.unflatten(1, (-1, 4, PLANE.value)).unbind(2)
            codes = torch.stack([a | b << 4, c | d << 4], dim=3).flatten(1).view(torch.int16)
        scales = weight.scales.to(device, copy=True).contiguous()
        zeros = None if weight.zeros is None else weight.zeros.to(device, copy=True).contiguous()
        inputs = weight.shape[1]
        # Where a whole row is one group, it is one for any tile.
        group = (
            weight.group_size if weight.group_size < inputs else _round_up(inputs, LOOKUP_INPUTS)
        )
        return cls(inputs, codes.contiguous(), scales, zeros, weight.bits, group)

    def multiply(
        self, out: Tensor, x: Tensor, bias: Tensor | None, tuner: Tuner, *, exact: bool
    ) -> None:
        tokens, outputs = out.shape
        wanted = min(WANTED_PROGRAMS // triton.cdiv(outputs, 64), self.inputs // LEAST_PART, 8)
        part_inputs = _round_up(triton.cdiv(self.inputs, max(wanted, 1)), PART_MULTIPLE)
        parts = triton.cdiv(self.inputs, part_inputs)
        splits = parts > 1 and tokens <= MOST_SPLIT_TOKENS
        target = out.new_empty(parts, tokens, outputs, dtype=torch.float32) if splits else out
        tuner.launch(
            _multiply,
            lambda it: (
                triton.cdiv(tokens, it["tile_tokens"]) * triton.cdiv(outputs, it["tile_outputs"]),
                parts if splits else 1,
            ),
            EXACT if exact else TILES[(tokens > 32) + (tokens > 128)],
            ["outputs", "inputs", "bits", "part_inputs"],
            out=target,
            x=x,
            bias=None if splits else bias,
            tokens=tokens,
            outputs=outputs,
            part_inputs=part_inputs if splits else _round_up(self.inputs, PART_MULTIPLE),
            fold_inputs=part_inputs if exact and parts > 1 and not splits else 0,
            **self.arguments(),
        )
        if splits:
            grid = tokens, triton.cdiv(outputs, ADD_TILE)
            _add_parts[grid](out, target, bias, outputs, parts, ADD_TILE)

    def lookup(self, out: Tensor, row_ids: Tensor) -> None:
        grid = len(out), triton.cdiv(self.inputs, LOOKUP_INPUTS)
        _lookup[grid](out, row_ids, tile_inputs=LOOKUP_INPUTS, num_warps=1, **self.arguments())

    def arguments(self) -> dict[str, Any]:
        return {
            "data": self.data,
            "scales": self.scales,
            "zeros": self.zeros,
            "row_length": self.data.shape[1],
            "group_size": self.group_size,
            "inputs": self.inputs,
            "bits": self.bits,
            "run": math.gcd(self.group_size, LOOKUP_INPUTS),
        }


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    out: tl.tensor,  # [parts, tokens, outputs]
    x: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    part_inputs: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_length: tl.tensor,
    group_size: tl.constexpr,
    inputs: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,
    fold_inputs: tl.constexpr,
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
    first = tl.program_id(1) * part_inputs
    span, matrix = (first, tl.minimum(first + part_inputs, inputs)), (data, row_length, inputs)
    sums = multiply_tile(
        matrix,
        scales,
        zeros,
        bias,
        rows,
        x_rows,
        span,
        group_size,
        bits,
        run,
        tile_inputs,
        fold_inputs,
    )
    inside = (output < outputs)[:, None] & (token < tokens)[None, :]
    out_rows = (tl.program_id(1) * tokens + token).to(tl.int64)[None, :]
    tl.store(out + out_rows * outputs + output[:, None], sums, inside)


@triton.jit
def multiply_tile(
    matrix: tl.tuple,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,  # [outputs, 1], of the matrix
    x_rows: tl.tensor,  # [1, tokens], as pointers
    span: tl.tuple,  # of inputs, from the start of a tile
    group_size: tl.constexpr,
    bits: tl.constexpr,
    run: tl.constexpr,  # consecutive inputs that always lie in one group
    tile_inputs: tl.constexpr,
    fold_inputs: tl.constexpr,  # if not 0, so many are summed from zero, and then added to the rest
) -> tl.tensor:
    """Weights are the left operand, the only one that Hopper's tensor cores take from registers."""
    inputs = matrix[2]
    dtype: tl.constexpr = x_rows.dtype.element_ty
    sums = tl.zeros([rows.shape[0], x_rows.shape[1]], tl.float32)
    folded = tl.zeros_like(sums)
    for step in range(span[0] // tile_inputs, tl.cdiv(span[1], tile_inputs)):
        codes = _load_codes(matrix, rows, step, bits, tile_inputs)
        for plane in tl.static_range(4 if bits == 4 else 1):
            columns = _columns(step, plane, bits, tile_inputs)[:, None]
            activations = tl.load(x_rows + columns, columns < inputs, 0.0)
            weights = _widen(
                codes, scales, zeros, rows, step, inputs, plane, group_size, bits, run, dtype
            )
            sums = tl.dot(weights, activations, sums)
        if fold_inputs and (step + 1) * tile_inputs % fold_inputs == 0:
            folded, sums = folded + sums, tl.zeros_like(sums)
    if fold_inputs:
        sums += folded
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)
    return sums


@triton.jit
def _add_parts(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    count: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    total, inside = tl.zeros([tile], tl.float32), columns < outputs
    for part in tl.static_range(count):
        total += tl.load(parts + (part * tl.num_programs(0) + token) * outputs + columns, inside)
    if bias is not None:
        total += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + token * outputs + columns, total, inside)


@triton.jit
def _lookup(
    out: tl.tensor,
    row_ids: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_length: tl.tensor,
    group_size: tl.constexpr,
    inputs: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    token, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dtype: tl.constexpr = out.dtype.element_ty
    row = tl.load(row_ids + token).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    codes = _load_codes((data, row_length, inputs), row, step, bits, tile_inputs)
    for plane in tl.static_range(4 if bits == 4 else 1):
        weights = _widen(
            codes, scales, zeros, row, step, inputs, plane, group_size, bits, run, dtype
        )
        columns = _columns(step, plane, bits, tile_inputs)[None, :]
        tl.store(out + token * inputs + columns, weights, columns < inputs)


@triton.jit
def _load_codes(
    matrix: tl.tuple,
    rows: tl.tensor,
    step: tl.tensor,
    bits: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> tl.tensor:
    data, row_length, _ = matrix
    width: tl.constexpr = tile_inputs // 4 if bits == 4 else tile_inputs
    places = step * width + tl.arange(0, width)[None, :]
    return tl.load(data + rows * row_length + places, places < row_length, 0)


@triton.jit
def _columns(
    step: tl.tensor, plane: tl.constexpr, bits: tl.constexpr, tile_inputs: tl.constexpr
) -> tl.tensor:
    """The inputs that a plane has. Codes of other sizes are all one plane."""
    if bits == 4:
        words = tl.arange(0, tile_inputs // 4)
        offsets = (words // PLANE * 4 + plane) * PLANE + words % PLANE
    else:
        offsets = tl.arange(0, tile_inputs)
    return step * tile_inputs + offsets


@triton.jit
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,  # [rows, 1]
    step: tl.tensor,
    inputs: tl.tensor,
    plane: tl.constexpr,
    group_size: tl.constexpr,
    bits: tl.constexpr,
    run: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A plane's weights; finite past a row's end."""
    weights = codes
    if scales is not None:
        width: tl.constexpr = codes.shape[1]
        tile_inputs: tl.constexpr = 4 * width if bits == 4 else width
        # A piece is the columns that share a scale: `count` of them, whose inputs are `apart`.
        if bits == 4:
            codes = codes.to(tl.uint16, bitcast=True)
            apart: tl.constexpr = min(max(run, 4 * PLANE), tile_inputs)
            first = step * tile_inputs + (plane * PLANE if run < 4 * PLANE else 0)
        else:
            apart: tl.constexpr = min(run, tile_inputs)  # type: ignore[no-redef]
            first = step * tile_inputs
        count: tl.constexpr = tile_inputs // apart
        starts = tl.minimum(first + tl.arange(0, count)[None, :] * apart, inputs - 1)
        groups = rows * tl.cdiv(inputs, group_size) + starts // group_size
        scale = _spread(tl.load(scales + groups), width)
        if zeros is None:
            gain = E4M3_GAIN if bits == 8 else E2M1_GAIN
            codes = codes >> 4 * plane & 15 if bits == 4 else codes
            weights = _as_float16(codes, bits).to(tl.float32) * (scale.to(tl.float32) * gain)
        else:
            # Two weights at a time, where the 16-bit type holds the codes and the scales exactly.
            is_exact: tl.constexpr = scales.dtype.element_ty == dtype and (
                bits == 4 or dtype == tl.float16
            )
            kind: tl.constexpr = dtype if is_exact else tl.float32
            zero = _spread(_offset_float(tl.load(zeros + groups), kind), width)
            floats = _offset_plane(codes, plane, kind) if bits == 4 else _offset_float(codes, kind)
            weights = (floats - zero) * scale.to(kind)
    return weights.to(dtype)


@triton.jit
def _spread(pieces: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Repeat each column, so that there are `width`. One column is left to broadcast."""
    if pieces.shape[1] > 1:
        shape: tl.constexpr = (pieces.shape[0], pieces.shape[1], width // pieces.shape[1])
        pieces = tl.reshape(tl.broadcast_to(pieces[:, :, None], shape), [pieces.shape[0], width])
    return pieces


@triton.jit
def _offset_float(codes: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """`codes` plus the power of two whose lowest bit counts one. Converting would be slower."""
    word = codes.to(tl.uint32 if kind == tl.float32 else tl.uint16)
    return (word | _offset_bits(kind)).to(kind, bitcast=True)


@triton.jit
def _offset_plane(words: tl.tensor, plane: tl.constexpr, kind: tl.constexpr) -> tl.tensor:
    """`_offset_float` of a plane. The compiler would shift and mask 16-bit words one by one."""
    if kind == tl.float32 or IS_INTERPRETED:
        floats = _offset_float((words >> 4 * plane) & 15, kind)
    else:
        offset = tl.inline_asm_elementwise(
            _pair_ptx(plane, kind), "=r,r", [words], tl.uint16, True, 2
        )
        floats = offset.to(kind, bitcast=True)
    return floats


@triton.constexpr_function
def _offset_bits(kind: tl.dtype) -> int:
    return int((kind.exponent_bias + kind.fp_mantissa_width) << kind.fp_mantissa_width)


@triton.constexpr_function
def _pair_ptx(plane: int, kind: tl.dtype) -> str:
    """For two words in one register. 0xEA is the truth table of `a & b | c`."""
    offsets = _offset_bits(kind) * 0x10001
    return f"shr.b32 $0, $1, {4 * plane}; lop3.b32 $0, $0, 0xF000F, {offsets}, 0xEA;"


@triton.jit
def _as_float16(codes: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """The bits of e4m3 or e2m1 in a float16's fields. sm_80 has no conversion of its own."""
    sign: tl.constexpr = 1 << (bits - 1)
    wide = codes.to(tl.uint16)
    moved = (wide & sign) << (16 - bits) | (wide & (sign - 1)) << (7 if bits == 8 else 9)
    return moved.to(tl.uint16).to(tl.float16, bitcast=True)
