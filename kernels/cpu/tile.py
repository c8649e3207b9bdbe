"""Register tiles, and the float32 one's arithmetic. `integer/dot.py` has the integer one's.

A tile holds the sums of some rows by LANES columns. Each sum is one chain of multiply-adds in the
order of its terms, so a row's result does not depend on the tile's height or its other rows.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba import types

from warmkv.kernels.cpu.native import F32, I64, VECTOR, Address, inline, primitive
from warmkv.kernels.cpu.storage import emit_load, emit_store
from warmkv.kernels.cpu.target import HALF, LANES, TILE_HEIGHTS
from warmkv.kernels.cpu.vector import emit_fma, lanes_of

Rows = list[ir.Value]


def each_row(builder: ir.IRBuilder, tile: Rows, first: Address, stride: ir.Value) -> Any:
    for row, sums in enumerate(tile):
        yield sums, first.plus(builder, builder.mul(stride, I64(row)))


@primitive(lambda height: types.UniTuple(VECTOR, height.literal_value))
def _zero_tile(builder: ir.IRBuilder, height: ir.Constant) -> Rows:
    return [ir.VectorType(F32, LANES)(None)] * int(height.constant)


@primitive(lambda tile, *_: tile)
def add_outer_product(
    builder: ir.IRBuilder, tile: Rows, column: Address, stride: ir.Value, vector: ir.Value
) -> Rows:
    """`tile[row] += column[row * stride] * vector`."""
    return [
        emit_fma(builder, builder.load(element.to(builder, F32)), vector, sums)
        for sums, element in each_row(builder, tile, column, stride)
    ]


@primitive(lambda tile, *_: tile)
def add_products(
    builder: ir.IRBuilder, tile: Rows, first: Address, stride: ir.Value, vector: ir.Value
) -> Rows:
    """`tile[row] += load(first + row * stride) * vector`."""
    return [
        emit_fma(builder, emit_load(builder, row), vector, sums)
        for sums, row in each_row(builder, tile, first, stride)
    ]


@primitive(lambda tile, _: tile)
def scale_tile(builder: ir.IRBuilder, tile: Rows, vector: ir.Value) -> Rows:
    return [builder.fmul(sums, vector) for sums in tile]


@primitive(lambda tile, *_: tile)
def load_tile(builder: ir.IRBuilder, like: Rows, first: Address, stride: ir.Value) -> Rows:
    return [emit_load(builder, row) for _, row in each_row(builder, like, first, stride)]


@primitive(types.none)
def store_tile(
    builder: ir.IRBuilder, tile: Rows, first: Address, stride: ir.Value, high_half_at: ir.Value
) -> None:
    """With `high_half_at` under HALF, a row's high half overwrites the end of its low half."""
    for sums, row in each_row(builder, tile, first, stride):
        emit_store(builder, row, lanes_of(builder, sums, range(HALF)))
        emit_store(
            builder, row.plus(builder, high_half_at), lanes_of(builder, sums, range(HALF, LANES))
        )


@primitive(types.none)
def store_rows(
    builder: ir.IRBuilder, tile: Rows, first: Address, stride: ir.Value, count: ir.Value
) -> None:
    """Store only the tile's first `count` rows."""
    for index, (sums, row) in enumerate(each_row(builder, tile, first, stride)):
        with builder.if_then(builder.icmp_signed("<", I64(index), count)):
            emit_store(builder, row, sums)


def tiled(
    work: Callable[..., None], heights: tuple[int, ...] = TILE_HEIGHTS
) -> Callable[..., None]:
    """Turn `work(zero_tile, *arguments)` into a function of `(rows, arguments)`.

    It runs `work` on the lowest tile that has that many rows. A tile's further rows are computed
    too, so buffers must have room for TILE_ROWS.
    """
    height, lower = heights[0], heights[1:]
    fits_lower = lower[0] if lower else 0
    run_lower = tiled(work, lower) if lower else _nothing

    def run(rows: int, arguments: tuple[Any, ...]) -> None:
        if rows > fits_lower:
            work(_zero_tile(height), *arguments)
        else:
            run_lower(rows, arguments)

    # Inlined before typing, or LLVM would compile each tile again at every link of the chain.
    return cast(Callable[..., None], numba.njit(inline="always")(run))


@inline
def _nothing(rows: int, arguments: tuple[Any, ...]) -> None:
    pass
