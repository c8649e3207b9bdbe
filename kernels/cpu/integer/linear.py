"""Matrix multiplication on the integer tile. A task is one panel by one block of rows.

A task works through its panel chunk by chunk: a chunk's weights are unpacked once, and stay in the
first-level cache while every row passes. One or two rows leave enough registers to take them
straight from their packed form. The dot products are exact, so both ways give the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from torch import Tensor

from warmkv.kernels.cpu.integer.activations import (
    FACTORS,
    FEW_ROWS,
    Rounded,
    group_at,
    rescaled,
    round_input,
)
from warmkv.kernels.cpu.integer.dot import add_dots, as_floats, load_words, no_dots, per_word
from warmkv.kernels.cpu.integer.layout import CHUNK, LEAST_GROUP, QUAD, Panels
from warmkv.kernels.cpu.integer.unpacking import add_quad, code_at, unpack_quad
from warmkv.kernels.cpu.memory import round_up
from warmkv.kernels.cpu.native import (
    F32,
    I64,
    Address,
    Pointer,
    Tile,
    as_int32,
    as_pointer_like,
    inline,
    moved,
    prefetch,
    primitive,
)
from warmkv.kernels.cpu.panels import (
    STREAMS,
    Addend,
    Groups,
    add_to_sums,
    blocks_of,
    work_of,
    write_rows,
)
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import emit_load, emit_store, lane, load, store
from warmkv.kernels.cpu.target import LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import Rows, each_row, tiled
from warmkv.kernels.cpu.vector import emit_fma, splat, spread

_BLOCK_INPUTS = 128 * 1024  # a block of rounded rows should stay in the second-level cache
_LEAST_BLOCK_ROWS = 96  # but each pass over the weights must serve enough rows to pay for itself
_MOST_BLOCK_ROWS = 3072 // LANES  # and its sums should stay in the first-level cache
_PREFETCH_LEAD = 2048  # weights, in each stream
_UNPACKED_FLOATS = CHUNK * LANES // 2


class Weights(NamedTuple):
    values: Pointer  # the first eight are a `Panels`
    scales: Pointer
    zeros: Pointer
    input_scales: Pointer
    bias: Pointer
    scale_shift: int
    activations: Pointer
    group_size: int
    panels: int
    depth: int
    panel_scales: int  # vectors


class Matmul(NamedTuple):
    weights: Weights
    out: Pointer
    x: Rounded
    rows: int
    outputs: int
    block_rows: int
    activation: int
    groups: Any  # `Groups`, if the weights are stacked experts
    addend: Any  # an `Addend`, in a step with adapters


class Lookup(NamedTuple):
    weights: Weights
    out: Pointer
    token_ids: Pointer
    inputs: int


class Part(NamedTuple):
    """A tile's rows, at one group."""

    x: Pointer
    factors: Pointer
    sums: Pointer  # [rows, LANES], in the thread's scratch


class Prefetches(NamedTuple):
    first: Pointer  # in the first stream
    pace: int  # weights, from one round of the tile to the next


def multiply(
    panels: Panels,
    threads: int,
    workspace: Callable[[int], Tensor],
    activation: int,
    out: Tensor,
    x: Tensor,
    groups: Groups | None = None,
    addend: Addend | None = None,
) -> list[Call]:
    weights, (rows, outputs) = _weights(panels, x.shape[1]), out.shape
    rounded, rounding = round_input(x, panels, workspace, groups)
    most_rows = min(max(_BLOCK_INPUTS // weights.depth, _LEAST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    block_rows, tasks = blocks_of(rows, most_rows, weights.panels, threads, groups)
    matmul = Matmul(weights, out, rounded, rows, outputs, block_rows, activation, groups, addend)
    return [rounding, _multiply.call(matmul, tasks, _UNPACKED_FLOATS + block_rows * LANES)]


def lookup(panels: Panels, out: Tensor, token_ids: Tensor) -> Call:
    rows, inputs = out.shape
    arguments = Lookup(_weights(panels, inputs), out, token_ids, inputs)
    return _lookup.call(arguments, rows, _UNPACKED_FLOATS)


def _weights(panels: Panels, inputs: int) -> Weights:
    count, scales, _ = panels.scales.shape[-3:]
    return Weights(*panels, count, round_up(inputs, LEAST_GROUP), scales)


@inline
def _of_expert(w: Weights, expert: int) -> Weights:
    vectors = expert * w.panels * LANES
    values, bias = w.values + vectors * w.depth, w.bias + vectors
    scales, zeros = w.scales + vectors * w.panel_scales, moved(w.zeros, vectors * w.panel_scales)
    return Weights(
        values,
        scales,
        zeros,
        w.input_scales,
        bias,
        w.scale_shift,
        w.activations,
        w.group_size,
        w.panels,
        w.depth,
        w.panel_scales,
    )


@inline
def _stream_at(w: Weights, stream: int, panel: int, k: int) -> Pointer:
    return w.values + ((stream * w.panels + panel) * w.depth + k) * (LANES // STREAMS)


@inline
def _scale_index(w: Weights, panel: int, k: int) -> int:
    return (panel * w.panel_scales + (k >> w.scale_shift)) * LANES


@inline
def _part(x: Rounded, row: int, k: int, sums: Pointer) -> Part:
    integers, factors = group_at(x, row, k)
    return Part(integers, factors, sums)


@primitive(types.none)
def _add_scaled(builder: ir.IRBuilder, dots: Rows, sums: Address, *operands: Any) -> None:
    """`sums[row] += (dots[row] * row's scale - zeros * row's sum) * scales`."""
    factors, scales, zeros, index = operands
    scales = emit_load(builder, scales.plus(builder, index))
    zeros = emit_load(builder, zeros.plus(builder, index)) if isinstance(zeros, Address) else None
    for row, (dot, place) in enumerate(each_row(builder, dots, sums, I64(LANES))):
        scale, minus_sum = (
            builder.load(factors.plus(builder, I64(row * FACTORS + i)).to(builder, F32))
            for i in range(2)
        )
        value = builder.fmul(dot, spread(builder, scale))
        if zeros is not None:
            value = emit_fma(builder, zeros, minus_sum, value)
        emit_store(builder, place, emit_fma(builder, value, scales, emit_load(builder, place)))


@inline
def _add_group(dots: Tile, w: Weights, panel: int, k: int, part: Part) -> None:
    index = _scale_index(w, panel, k)
    prefetch(w.scales + (index + 8 * LANES))
    _add_scaled(as_floats(dots), part.sums, part.factors, w.scales, w.zeros, index)


@inline
def _add_streamed_quad(dots: Tile, x: Pointer, quad: Pointer) -> Tile:
    for line in range(0, QUAD * per_word(x) * LANES, 16 * per_word(quad)):
        prefetch(quad + (_PREFETCH_LEAD + line))
    return add_quad(dots, x, quad)


@inline
def _multiply_packed(
    like: Tile, w: Weights, panel: int, x: Rounded, row: int, sums: Pointer
) -> None:
    even, odd = _stream_at(w, 0, panel, 0), _stream_at(w, 1, panel, 0)
    quad_inputs = QUAD * per_word(x.like)
    for k in range(0, w.depth, w.group_size):
        part, dots = _part(x, row, k, sums), no_dots(like)
        for i in range(0, min(w.group_size, w.depth - k), STREAMS * quad_inputs):
            dots = _add_streamed_quad(dots, part.x + i, even)
            dots = _add_streamed_quad(dots, part.x + (i + quad_inputs), odd)
            even += quad_inputs * LANES
            odd += quad_inputs * LANES
        _add_group(dots, w, panel, k, part)


_multiply_few = tiled(_multiply_packed, (FEW_ROWS, 1))


@inline
def _unpack_chunk(out: Pointer, w: Weights, panel: int, first: int) -> None:
    for k in range(first, min(first + CHUNK, w.depth), STREAMS * QUAD * per_word(w.activations)):
        for stream in range(STREAMS):
            unpack_quad(out, _stream_at(w, stream, panel, k), w.activations)
            out += QUAD * LANES


@tiled
@inline
def _multiply_unpacked(
    like: Tile, w: Weights, panel: int, k: int, weights: Pointer, part: Part, later: Prefetches
) -> None:
    """A round is two words. Unrolled further, LLVM reorders the additions and spills the tile."""
    x, factors, word = part.x, part.factors, per_word(part.x)
    ahead, to_odd = later.first, w.panels * w.depth * (LANES // STREAMS)
    stop = min(k + CHUNK, w.depth)
    while k < stop:
        dots = no_dots(like)
        for _ in range(0, min(w.group_size, stop - k), 2 * word):
            prefetch(ahead)
            prefetch(ahead + to_odd)
            dots = add_dots(dots, x, CHUNK, load_words(weights))
            dots = add_dots(dots, x + word, CHUNK, load_words(weights + LANES))
            ahead += later.pace
            weights += 2 * LANES
            x += 2 * word
        _add_group(dots, w, panel, k, Part(x, factors, part.sums))
        factors += w.group_size // LEAST_GROUP * 2
        k += w.group_size


@inline
def _multiply_many(
    w: Weights, panel: int, x: Rounded, first: int, rows: int, scratch: Pointer
) -> None:
    unpacked, sums = as_int32(scratch), scratch + _UNPACKED_FLOATS
    # Spreading the prefetches of later weights over all of a chunk's tiles keeps memory and the
    # multipliers busy at the same time.
    rounds, tiles = CHUNK // (2 * per_word(x.like)), -(-rows // TILE_ROWS)
    pace = -(-CHUNK * LANES // STREAMS // (2 * rounds * tiles)) * 2  # even, for packed weights
    for k in range(0, w.depth, CHUNK):
        _unpack_chunk(unpacked, w, panel, k)
        ahead = _stream_at(w, 0, panel, k) + _PREFETCH_LEAD
        for row in range(0, rows, TILE_ROWS):
            part = _part(x, first + row, k, sums + row * LANES)
            _multiply_unpacked(rows - row, (w, panel, k, unpacked, part, Prefetches(ahead, pace)))
            ahead += pace * rounds


@Kernel
def _multiply(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    m: Matmul = arguments[0]
    expert, panel, first, rows = work_of(m.groups, task, m.weights.panels, m.block_rows, m.rows)
    if not rows:
        return
    w, sums = _of_expert(m.weights, expert), scratch + _UNPACKED_FLOATS
    for row in range(rows if rows <= FEW_ROWS else -(-rows // TILE_ROWS) * TILE_ROWS):
        store(sums + row * LANES, splat(0.0))
    if rows <= FEW_ROWS:
        _multiply_few(rows, (w, panel, m.x, first, sums))
    else:
        _multiply_many(w, panel, m.x, first, rows, scratch)
    add_to_sums(sums, m.addend, m.outputs, m.activation, panel, first, rows)
    write_rows(m.out + first * m.outputs, m.outputs, w.bias, m.activation, panel, sums, rows)


@inline
def _zero_at(zeros: Pointer, index: int, column: int) -> float:
    if zeros is None:
        return 0.0
    zero: float = lane(load(zeros + index), column)
    return zero


@Kernel
def _lookup(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    a: Lookup = arguments[0]
    w = a.weights
    panel, column = divmod(a.token_ids[row], LANES)
    out = a.out + row * a.inputs
    codes, width = as_pointer_like(scratch, w.activations), per_word(w.activations)
    for first in range(0, a.inputs, CHUNK):
        _unpack_chunk(as_int32(scratch), w, panel, first)
        for k in range(first, min(first + CHUNK, a.inputs)):
            index, (word, place) = _scale_index(w, panel, k), divmod(k - first, width)
            code = code_at(codes + ((word * LANES + column) * width + place))
            scale = lane(load(w.scales + index), column)
            out[k] = (code - _zero_at(w.zeros, index, column)) * scale
        count = min(CHUNK, a.inputs - first)
        weights = rescaled(out + first, count, w.input_scales, first, scratch)
        for i in range(count):
            out[first + i] = weights[i]
