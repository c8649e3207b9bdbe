"""Matrix multiplication on the integer tile. A task is one panel by one block of rows.

A thread rounds a block of rows once, for all the panels that it then takes. It works through a
panel chunk by chunk: a chunk's weights are unpacked once, and stay in the first-level cache while
every row passes. One or two rows take them straight from their packed form instead. The dot
products are exact, so both ways give the same bits.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from torch import Tensor

from warmkv.kernels.cpu.integer.dot import add_dots, as_floats, load_words, no_dots, per_word
from warmkv.kernels.cpu.integer.layout import CHUNK, LEAST_GROUP, QUAD, Panels
from warmkv.kernels.cpu.integer.rounding import round_group, scale_by_length, scale_by_peak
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
    prefetch,
    primitive,
)
from warmkv.kernels.cpu.panels import STREAMS, rows_in_block, write_rows
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import emit_load, emit_store, lane, load, load_up_to, store
from warmkv.kernels.cpu.target import LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import Rows, each_row, tiled
from warmkv.kernels.cpu.vector import emit_fma, splat, spread

_BLOCK_INPUTS = 128 * 1024  # a block of rounded rows should stay in the second-level cache
_LEAST_BLOCK_ROWS = 96  # but each pass over the weights must serve enough rows to pay for itself
_MOST_BLOCK_ROWS = 3072 // LANES  # and its sums should stay in the first-level cache
_FEW_ROWS = 2  # more would leave no registers for unpacking
_PREFETCH_LEAD = 2048  # weights, in each stream
_FACTORS = 2 * CHUNK // LEAST_GROUP  # of a row's chunk: each group's scale, then minus its sum
_UNPACKED_FLOATS = CHUNK * LANES // 2


class Matmul(NamedTuple):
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
    out: Pointer
    x: Pointer  # or token ids, in a lookup
    rows: int
    inputs: int
    outputs: int
    block_rows: int
    gated: int


class Block(NamedTuple):
    """A block of rows in a thread's scratch."""

    sums: Pointer  # [rows, LANES]
    factors: Pointer  # [chunks, rows, _FACTORS]
    x: Pointer  # [chunks, rows, CHUNK], rounded


class Prefetches(NamedTuple):
    first: Pointer  # in the first stream
    pace: int  # weights, from one round of the tile to the next


def multiply(weights: Panels, threads: int, gated: bool, out: Tensor, x: Tensor) -> Call:
    (rows, inputs), (_, panels, scales, _) = x.shape, weights.scales.shape
    depth = round_up(inputs, LEAST_GROUP)
    most_rows = min(max(_BLOCK_INPUTS // depth, _LEAST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    block_rows = rows_in_block(rows, most_rows, panels, threads)
    matmul = Matmul(
        *weights, panels, depth, scales, out, x, rows, inputs, out.shape[1], block_rows, int(gated)
    )
    scratch = _UNPACKED_FLOATS + block_rows * (LANES + -(-depth // CHUNK) * (_FACTORS + CHUNK // 2))
    return _multiply.call(matmul, panels * -(-rows // block_rows), scratch)


def lookup(weights: Panels, out: Tensor, token_ids: Tensor) -> Call:
    (rows, inputs), (_, panels, scales, _) = out.shape, weights.scales.shape
    depth = round_up(inputs, LEAST_GROUP)
    matmul = Matmul(*weights, panels, depth, scales, out, token_ids, rows, inputs, 0, 0, 0)
    return _lookup.call(matmul, rows, _UNPACKED_FLOATS)


@inline
def _stream_at(m: Matmul, stream: int, panel: int, k: int) -> Pointer:
    return m.values + ((stream * m.panels + panel) * m.depth + k) * (LANES // STREAMS)


@inline
def _scale_index(m: Matmul, panel: int, k: int) -> int:
    return (panel * m.panel_scales + (k >> m.scale_shift)) * LANES


@inline
def _part(m: Matmul, block: Block, row: int, k: int) -> Block:
    """Its rows from `row` on, at the group that starts with input `k`."""
    at, within = k // CHUNK * m.block_rows + row, k % CHUNK
    factors = block.factors + (at * _FACTORS + within // LEAST_GROUP * 2)
    return Block(block.sums + row * LANES, factors, block.x + (at * CHUNK + within))


@inline
def _rescaled(x: Pointer, count: int, input_scales: Pointer, k: int, spare: Pointer) -> Pointer:
    if input_scales is None:
        return x
    for i in range(0, count, LANES):
        store(spare + i, load_up_to(x + i, count - i, 0.0) * load(input_scales + (k + i)))
    return spare


@inline
def _round_rows(m: Matmul, block: Block, first: int, rows: int, spare: Pointer) -> None:
    """Inputs past a row's end may stay as they are: their weights are 0."""
    for row in range(_computed_rows(rows)):
        for k in range(0, m.depth, m.group_size):
            part, scale, total = _part(m, block, row, k), 0.0, 0.0
            if row < rows:  # a tile's further rows get zeros, since stale bits may be subnormal
                x, count = m.x + ((first + row) * m.inputs + k), min(m.group_size, m.inputs - k)
                x = _rescaled(x, count, m.input_scales, k, spare)
                has_8_bits = per_word(block.x) == 4
                scale = scale_by_peak(x, count, 127) if has_8_bits else scale_by_length(x, count)
                total = round_group(part.x, x, count, scale)
            part.factors[0], part.factors[1] = scale, -total * scale


@inline
def _computed_rows(rows: int) -> int:
    return rows if rows <= _FEW_ROWS else -(-rows // TILE_ROWS) * TILE_ROWS


@primitive(types.none)
def _add_scaled(builder: ir.IRBuilder, dots: Rows, sums: Address, *operands: Any) -> None:
    """`sums[row] += (dots[row] * row's scale - zeros * row's sum) * scales`."""
    factors, scales, zeros, index = operands
    scales = emit_load(builder, scales.plus(builder, index))
    zeros = emit_load(builder, zeros.plus(builder, index)) if isinstance(zeros, Address) else None
    for row, (dot, place) in enumerate(each_row(builder, dots, sums, I64(LANES))):
        scale, minus_sum = (
            builder.load(factors.plus(builder, I64(row * _FACTORS + i)).to(builder, F32))
            for i in range(2)
        )
        value = builder.fmul(dot, spread(builder, scale))
        if zeros is not None:
            value = emit_fma(builder, zeros, minus_sum, value)
        emit_store(builder, place, emit_fma(builder, value, scales, emit_load(builder, place)))


@inline
def _add_group(dots: Tile, m: Matmul, panel: int, k: int, part: Block) -> None:
    index = _scale_index(m, panel, k)
    prefetch(m.scales + (index + 8 * LANES))
    _add_scaled(as_floats(dots), part.sums, part.factors, m.scales, m.zeros, index)


@inline
def _add_streamed_quad(dots: Tile, x: Pointer, quad: Pointer) -> Tile:
    for line in range(0, QUAD * per_word(x) * LANES, 16 * per_word(quad)):
        prefetch(quad + (_PREFETCH_LEAD + line))
    return add_quad(dots, x, quad)


@inline
def _multiply_packed(like: Tile, m: Matmul, panel: int, block: Block) -> None:
    even, odd = _stream_at(m, 0, panel, 0), _stream_at(m, 1, panel, 0)
    quad_inputs = QUAD * per_word(block.x)
    for k in range(0, m.depth, m.group_size):
        part, dots = _part(m, block, 0, k), no_dots(like)
        for i in range(0, min(m.group_size, m.depth - k), STREAMS * quad_inputs):
            dots = _add_streamed_quad(dots, part.x + i, even)
            dots = _add_streamed_quad(dots, part.x + (i + quad_inputs), odd)
            even += quad_inputs * LANES
            odd += quad_inputs * LANES
        _add_group(dots, m, panel, k, part)


_multiply_few = tiled(_multiply_packed, (_FEW_ROWS, 1))


@inline
def _unpack_chunk(out: Pointer, m: Matmul, panel: int, first: int) -> None:
    for k in range(first, min(first + CHUNK, m.depth), STREAMS * QUAD * per_word(m.activations)):
        for stream in range(STREAMS):
            unpack_quad(out, _stream_at(m, stream, panel, k), m.activations)
            out += QUAD * LANES


@tiled
@inline
def _multiply_unpacked(
    like: Tile, m: Matmul, panel: int, k: int, weights: Pointer, part: Block, later: Prefetches
) -> None:
    """A round is two words. Unrolled further, LLVM reorders the additions and spills the tile."""
    x, factors, word = part.x, part.factors, per_word(part.x)
    ahead, to_odd = later.first, m.panels * m.depth * (LANES // STREAMS)
    stop = min(k + CHUNK, m.depth)
    while k < stop:
        dots = no_dots(like)
        for _ in range(0, min(m.group_size, stop - k), 2 * word):
            prefetch(ahead)
            prefetch(ahead + to_odd)
            dots = add_dots(dots, x, CHUNK, load_words(weights))
            dots = add_dots(dots, x + word, CHUNK, load_words(weights + LANES))
            ahead += later.pace
            weights += 2 * LANES
            x += 2 * word
        _add_group(dots, m, panel, k, Block(part.sums, factors, x))
        factors += m.group_size // LEAST_GROUP * 2
        k += m.group_size


@inline
def _multiply_many(m: Matmul, panel: int, rows: int, block: Block, unpacked: Pointer) -> None:
    # Spreading the prefetches of later weights over all of a chunk's tiles keeps memory and the
    # multipliers busy at the same time.
    rounds, tiles = CHUNK // (2 * per_word(block.x)), -(-rows // TILE_ROWS)
    pace = -(-CHUNK * LANES // STREAMS // (2 * rounds * tiles)) * 2  # even, for packed weights
    for k in range(0, m.depth, CHUNK):
        _unpack_chunk(unpacked, m, panel, k)
        ahead = _stream_at(m, 0, panel, k) + _PREFETCH_LEAD
        for row in range(0, rows, TILE_ROWS):
            part, later = _part(m, block, row, k), Prefetches(ahead, pace)
            _multiply_unpacked(rows - row, (m, panel, k, unpacked, part, later))
            ahead += pace * rounds


@Kernel
def _multiply(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    m: Matmul = arguments[0]
    index, panel = (0, task) if task < m.panels else divmod(task, m.panels)
    first = index * m.block_rows
    rows = min(m.block_rows, m.rows - first)
    sums = scratch + _UNPACKED_FLOATS
    factors = sums + m.block_rows * LANES
    x = factors + -(-m.depth // CHUNK) * m.block_rows * _FACTORS
    block = Block(sums, factors, as_pointer_like(x, m.activations))
    if not 0 <= previous_task - index * m.panels < m.panels:
        _round_rows(m, block, first, rows, scratch)

    for row in range(_computed_rows(rows)):
        store(sums + row * LANES, splat(0.0))
    if rows <= _FEW_ROWS:
        _multiply_few(rows, (m, panel, block))
    else:
        _multiply_many(m, panel, rows, block, as_int32(scratch))
    write_rows(m.out + first * m.outputs, m.outputs, m.bias, m.gated, panel, sums, rows)


@inline
def _zero_at(zeros: Pointer, index: int, column: int) -> float:
    if zeros is None:
        return 0.0
    zero: float = lane(load(zeros + index), column)
    return zero


@Kernel
def _lookup(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    m: Matmul = arguments[0]
    panel, column = divmod(m.x[row], LANES)
    out = m.out + row * m.inputs
    codes, width = as_pointer_like(scratch, m.activations), per_word(m.activations)
    for first in range(0, m.inputs, CHUNK):
        _unpack_chunk(as_int32(scratch), m, panel, first)
        for k in range(first, min(first + CHUNK, m.inputs)):
            index, (word, place) = _scale_index(m, panel, k), divmod(k - first, width)
            code = code_at(codes + ((word * LANES + column) * width + place))
            scale = lane(load(m.scales + index), column)
            out[k] = (code - _zero_at(m.zeros, index, column)) * scale
        count = min(CHUNK, m.inputs - first)
        weights = _rescaled(out + first, count, m.input_scales, first, scratch)
        for i in range(count):
            out[first + i] = weights[i]
