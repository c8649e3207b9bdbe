"""The fused kernels between matmuls. A program sees one token, so batches cannot matter."""

import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels import interface
from warmkv.kernels.interface import PLAIN_BRANCH, Activation, Branch, Gate, Norm

TILE = 1024

SILU, GELU = tl.constexpr(int(Activation.SILU)), tl.constexpr(int(Activation.GELU))
GELU_GATE, SIGMOID_GATE = tl.constexpr(int(Gate.GELU)), tl.constexpr(int(Gate.SIGMOID))
GELU_LINEAR, GELU_CUBIC = tl.constexpr(interface.GELU_LINEAR), tl.constexpr(interface.GELU_CUBIC)
ALPHA, LIMIT = tl.constexpr(interface.SWIGLU_ALPHA), tl.constexpr(interface.SWIGLU_LIMIT)


def add_norm(
    out: Tensor,
    residual: Tensor,
    delta: Tensor | None,
    norm: Norm | None,
    branch: Branch = PLAIN_BRANCH,
) -> None:
    tokens, features = residual.shape
    padded = triton.next_power_of_2(features)
    _add_norm[tokens,](
        *(out, residual, delta, *(norm or (None, 0.0)), *(branch.norm or (None, 0.0))),
        *(float(branch.scale), branch.gain, residual.stride(0), features, padded),
        num_warps=min(max(padded // 512, 1), 16),
    )


def normalize(x: Tensor, norm: Norm) -> None:
    add_norm(x, x, None, norm)


def activate(out: Tensor, gate_up: Tensor, activation: Activation) -> None:
    tokens, features = out.shape
    _activate[tokens, triton.cdiv(features, TILE)](out, gate_up, features, int(activation), TILE)


def gate(out: Tensor, x: Tensor, gates: Tensor, kind: Gate, scale: float = 1.0) -> None:
    tokens, features = out.shape
    _gate[tokens, triton.cdiv(features, TILE)](
        *(out, x, gates, float(scale), x.stride(0), gates.stride(0), features),
        *(gates.shape[1] == 1, int(kind), TILE),
    )


def soft_cap(logits: Tensor, cap: float) -> None:
    tokens, features = logits.shape
    _soft_cap[tokens, triton.cdiv(features, TILE)](logits, float(cap), features, TILE)


@triton.jit
def soft_capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(x / cap)`."""
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)


@triton.jit
def _add_norm(
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    branch_weight: tl.tensor,
    branch_epsilon: tl.tensor,
    branch_scale: tl.tensor,
    gain: tl.tensor,
    stride: tl.constexpr,
    features: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    columns = tl.arange(0, padded)
    offsets, inside = tl.program_id(0).to(tl.int64) * stride + columns, columns < features
    x = tl.load(residual + offsets, inside, 0.0)
    if delta is not None:
        addend = tl.load(delta + offsets, inside, 0.0).to(tl.float32)
        addend = _normalized(addend, branch_weight, branch_epsilon, features) * branch_scale
        total = x.to(tl.float32) + addend
        if gain is not None:
            total *= tl.load(gain)
        x = total.to(x.dtype)
    normed = _normalized(x.to(tl.float32), weight, epsilon, features)
    tl.debug_barrier()  # every thread has now read what these stores overwrite
    if delta is not None:
        tl.store(residual + offsets, x, inside)
    tl.store(out + offsets, normed, inside)


@triton.jit
def _normalized(
    x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, features: tl.constexpr
) -> tl.tensor:
    if weight is not None:
        columns = tl.arange(0, x.shape[0])
        x *= tl.rsqrt(tl.sum(x * x) / features + epsilon)
        x *= tl.load(weight + columns, columns < features, 0.0).to(tl.float32)
    return x


@triton.jit
def _activate(
    out: tl.tensor,
    gate_up: tl.tensor,
    features: tl.tensor,
    activation: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * features
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < features
    gate = tl.load(gate_up + 2 * row + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + features + columns, inside, 0.0).to(tl.float32)
    if activation == SILU:
        opening = gate
    elif activation == GELU:
        opening = gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)
    else:  # written so that NaN stays NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        opening = ALPHA * gate
    tl.store(out + row + columns, gate * tl.sigmoid(opening) * up, inside)


@triton.jit
def _gate(
    out: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    scale: tl.tensor,
    x_stride: tl.constexpr,
    gates_stride: tl.constexpr,
    features: tl.constexpr,
    has_one_gate: tl.constexpr,
    kind: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < features
    own = gates + row * gates_stride + (0 * columns if has_one_gate else columns)
    opening = tl.load(own, inside, 0.0).to(tl.float32) * scale
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if kind != SIGMOID_GATE:
        values *= opening
    if kind == GELU_GATE:
        opening *= GELU_LINEAR + GELU_CUBIC * opening * opening
    tl.debug_barrier()  # every thread has now read what this store overwrites
    tl.store(out + row * features + columns, values * tl.sigmoid(opening), inside)


@triton.jit
def _soft_cap(logits: tl.tensor, cap: tl.tensor, features: tl.tensor, tile: tl.constexpr) -> None:
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    places, inside = logits + tl.program_id(0).to(tl.int64) * features + columns, columns < features
    tl.store(places, soft_capped(tl.load(places, inside, 0.0), cap), inside)
