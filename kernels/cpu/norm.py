"""The residual addition and RMSNorm. A task is one row."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.native import Pointer, inline
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load_up_to, store_up_to
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.cpu.vector import fma, splat, sum_lanes
from warmkv.kernels.interface import Norm


class AddNorm(NamedTuple):
    out: Pointer
    residual: Pointer
    delta: Pointer
    adds: int
    weight: Pointer
    epsilon: float
    width: int


def add_norm(out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> Call:
    rows, width = out.shape
    addend, adds = (out, 0) if delta is None else (delta, 1)
    arguments = AddNorm(out, residual, addend, adds, norm.weight, float(norm.epsilon), width)
    return _add_norm.call(arguments, rows)


@inline
def normalize(out: Pointer, x: Pointer, weight: Pointer, epsilon: float, width: int) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        values = load_up_to(x + i, width - i, 0.0)
        squares = fma(values, values, squares)
    scale = 1 / math.sqrt(sum_lanes(squares) / width + epsilon)
    for i in range(0, width, LANES):
        scaled = load_up_to(x + i, width - i, 0.0) * scale
        store_up_to(out + i, scaled * load_up_to(weight + i, width - i, 0.0), width - i)


@Kernel
def _add_norm(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    a: AddNorm = arguments[0]
    residual, delta = a.residual + row * a.width, a.delta + row * a.width
    if a.adds:
        for i in range(0, a.width, LANES):
            rest = a.width - i
            total = load_up_to(residual + i, rest, 0.0) + load_up_to(delta + i, rest, 0.0)
            store_up_to(residual + i, total, rest)
    normalize(a.out + row * a.width, residual, a.weight, a.epsilon, a.width)
