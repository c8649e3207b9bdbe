"""The small kernels between matmuls, such as the residual addition. A task is one row."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from warmkv.kernels.cpu.native import Pointer, Vector, inline
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load_up_to, store_up_to
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.cpu.vector import fma, soft_capped, splat, sum_lanes, times_sigmoid
from warmkv.kernels.interface import GELU_CUBIC, GELU_LINEAR, Branch, Gate, Norm

_SILU, _GELU = int(Gate.SILU), int(Gate.GELU)


class AddNorm(NamedTuple):
    out: Pointer
    residual: Pointer
    stride: int  # of both
    delta: Pointer
    adds: int
    weight: Pointer
    epsilon: float
    branch_weight: Pointer
    branch_epsilon: float
    branch_scale: float
    gain: Pointer
    width: int


class Gating(NamedTuple):
    out: Pointer
    x: Pointer
    x_stride: int
    gates: Pointer
    gates_stride: int
    has_one_gate: int
    kind: int
    scale: float
    width: int


class SoftCap(NamedTuple):
    logits: Pointer
    width: int
    cap: float


class Reorder(NamedTuple):
    out: Pointer
    x: Pointer
    order: Pointer
    width: int


def add_norm(
    out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm | None, branch: Branch
) -> Call:
    rows, width = out.shape
    addend = (out, 0) if delta is None else (delta, 1)
    norms = *norm_arguments(norm), *norm_arguments(branch.norm)
    arguments = AddNorm(
        out, residual, out.stride(0), *addend, *norms, float(branch.scale), branch.gain, width
    )
    return _add_norm.call(arguments, rows, width)


def gate(out: Tensor, x: Tensor, gates: Tensor, kind: Gate, scale: float) -> Call:
    inputs = x, x.stride(0), gates, gates.stride(0), int(gates.shape[1] == 1)
    return _gate.call(Gating(out, *inputs, int(kind), float(scale), out.shape[1]), len(out))


def soft_cap(logits: Tensor, cap: float) -> Call:
    return _soft_cap.call(SoftCap(logits, logits.shape[1], float(cap)), len(logits))


def reorder(out: Tensor, x: Tensor, order: Tensor) -> Call:
    """`out = x[:, order]`."""
    return _reorder.call(Reorder(out, x, order, len(order)), len(x))


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, float(norm.epsilon)) if norm else (None, 0.0)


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


@inline
def normalized(spare: Pointer, x: Pointer, weight: Pointer, epsilon: float, width: int) -> Pointer:
    """`x` itself if there is no norm."""
    if weight is None:
        return x
    normalize(spare, x, weight, epsilon, width)
    return spare


@inline
def times_element(x: Vector, factors: Pointer, index: int) -> Vector:
    """`x` itself, which may also be a float, if there are no factors."""
    if factors is None:
        return x
    return x * factors[index]


@Kernel
def _add_norm(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    a: AddNorm = arguments[0]
    out, residual = a.out + row * a.stride, a.residual + row * a.stride
    if a.adds:
        delta = normalized(
            scratch, a.delta + row * a.width, a.branch_weight, a.branch_epsilon, a.width
        )
        for i in range(0, a.width, LANES):
            rest = a.width - i
            addend = load_up_to(delta + i, rest, 0.0) * a.branch_scale
            total = load_up_to(residual + i, rest, 0.0) + addend
            store_up_to(residual + i, times_element(total, a.gain, 0), rest)
    _normalize_or_copy(out, residual, a.weight, a.epsilon, a.width)


@inline
def _normalize_or_copy(
    out: Pointer, x: Pointer, weight: Pointer, epsilon: float, width: int
) -> None:
    if weight is None:
        for i in range(width):
            out[i] = x[i]
    else:
        normalize(out, x, weight, epsilon, width)


@Kernel
def _gate(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    g: Gating = arguments[0]
    x, gates = g.x + row * g.x_stride, g.gates + row * g.gates_stride
    for i in range(0, g.width, LANES):
        rest = g.width - i
        gate = (splat(gates[0]) if g.has_one_gate else load_up_to(gates + i, rest, 0.0)) * g.scale
        values = load_up_to(x + i, rest, 0.0)
        if g.kind in (_SILU, _GELU):
            values = values * gate
        if g.kind == _GELU:
            gate = gate * fma(gate * gate, GELU_CUBIC, GELU_LINEAR)
        store_up_to(g.out + (row * g.width + i), times_sigmoid(values, gate), rest)


@Kernel
def _soft_cap(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    s: SoftCap = arguments[0]
    for i in range(0, s.width, LANES):
        place, rest = s.logits + (row * s.width + i), s.width - i
        store_up_to(place, soft_capped(load_up_to(place, rest, 0.0), s.cap), rest)


@Kernel
def _reorder(arguments: Any, row: int, previous_task: int, scratch: Pointer) -> None:
    r: Reorder = arguments[0]
    for i in range(r.width):
        r.out[row * r.width + i] = r.x[row * r.width + r.order[i]]
