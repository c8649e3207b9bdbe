"""A mixture of experts in Triton. Every grid depends on shapes alone, so a graph can replay it.

A *choice* is one of a token's experts, and number `token * top_k + rank`. Each expert gets a list
of its choices. A matmul's program takes a tile of one list, so unchosen experts are never read.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels.cuda import rowwise
from warmkv.kernels.cuda.matmul import EXACT, TILES, Matrix, multiply_tile
from warmkv.kernels.cuda.tuning import Tuner
from warmkv.kernels.interface import Activation, Routing
from warmkv.kernels.weights import tensors_among

LIST_TILE = 1024
COMBINE_TILE = 1024


class Stacked(NamedTuple):
    """All experts' matrices as one, with each one's outputs after those of the one before."""

    matrix: Matrix
    bias: Tensor | None
    outputs: int  # of one

    @classmethod
    def of(cls, parts: Iterable[tuple[Matrix, Tensor | None]], count: int) -> Self:
        wholes: list[Tensor | None] = []
        for index, (matrix, bias) in enumerate(parts):
            tensors = matrix.data, matrix.scales, matrix.zeros, bias
            wholes = wholes or [
                None if it is None else it.new_empty(count, *it.shape) for it in tensors
            ]
            for whole, part in zip(wholes, tensors, strict=True):
                if whole is not None and part is not None:
                    whole[index].copy_(part)
        data, scales, zeros, bias = (None if it is None else it.flatten(0, 1) for it in wholes)
        assert data is not None
        return cls(replace(matrix, data=data, scales=scales, zeros=zeros), bias, len(matrix.data))


@dataclass(frozen=True)
class CudaExperts:
    router: Matrix
    router_bias: Tensor | None
    gate_up: Stacked
    down: Stacked
    routing: Routing
    scales: Tensor | None
    activation: Activation
    tuner: Tuner
    exact: bool

    @property
    def tensors(self) -> list[Tensor]:
        matrices = self.router, self.gate_up.matrix, self.down.matrix
        biases = tensors_among(self.router_bias, self.gate_up.bias, self.down.bias)
        return [tensor for matrix in matrices for tensor in matrix.tensors] + biases

    def multiply(self, out: Tensor, x: Tensor, routed: Tensor | None = None) -> None:
        (tokens, width), experts, top_k = x.shape, len(self.router.data), self.routing.top_k
        logits = x.new_empty(tokens, experts, dtype=torch.float32)
        chosen = x.new_empty(tokens * top_k, dtype=torch.int32)
        weights = torch.empty_like(chosen, dtype=torch.float32)
        lists, counts = chosen.new_empty(experts, tokens), chosen.new_empty(experts)
        routed = x if routed is None else routed
        self.router.multiply(logits, routed, self.router_bias, self.tuner, exact=self.exact)
        _route[tokens,](
            *(chosen, weights, logits, self.scales, experts, triton.next_power_of_2(experts)),
            *(top_k, triton.next_power_of_2(top_k), self.routing.renormalizes),
            num_warps=1,
        )
        _list_choices[experts,](lists, counts, chosen, tokens, top_k, LIST_TILE)

        both = self._multiply(self.gate_up, x, lists, counts)
        inner = both.new_empty(len(both), self.gate_up.outputs // 2)
        rowwise.activate(inner, both, self.activation)
        results = self._multiply(self.down, inner, lists, counts)
        _combine[tokens, triton.cdiv(width, COMBINE_TILE)](
            out, results, weights, width, top_k, COMBINE_TILE
        )

    def _multiply(self, stacked: Stacked, x: Tensor, lists: Tensor, counts: Tensor) -> Tensor:
        """A row for each choice, from a row of `x` for each token or for each choice."""
        experts, tokens = lists.shape
        choices, outputs = tokens * self.routing.top_k, stacked.outputs
        usual = choices // experts
        # Not tuned: a warm-up's tokens all choose the same experts.
        tile, *_ = EXACT if self.exact else TILES[(usual > 16) + (usual > 128)]
        most_tiles = min(choices, experts + choices // tile.kwargs["tile_tokens"])
        out = x.new_empty(choices, outputs)
        _multiply_listed[triton.cdiv(outputs, tile.kwargs["tile_outputs"]), most_tiles](
            *(out, x, stacked.bias, lists, counts, tokens, outputs),
            choices_per_row=choices // len(x),
            experts=experts,
            padded_experts=triton.next_power_of_2(experts),
            **stacked.matrix.arguments(),
            **tile.all_kwargs(),
        )
        return out


@triton.jit
def _route(
    chosen: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    top_k: tl.constexpr,
    padded_k: tl.constexpr,
    renormalizes: tl.constexpr,
) -> None:
    token, ids, ranks = tl.program_id(0), tl.arange(0, padded_experts), tl.arange(0, padded_k)
    is_free = ids < experts
    row = tl.load(logits + token.to(tl.int64) * experts + ids, is_free, -float("inf"))
    shares = tl.exp(row - tl.max(row))
    row = tl.where(row == row, row, -float("inf"))  # even a row of NaN must get real experts
    best_ids, best_shares = tl.zeros([padded_k], tl.int32), tl.zeros([padded_k], tl.float32)
    for rank in tl.static_range(top_k):
        greatest = tl.max(tl.where(is_free, row, -float("inf")))
        best = tl.min(tl.where(is_free & (row == greatest), ids, padded_experts))
        is_free &= ids != best
        best_ids = tl.where(ranks == rank, best, best_ids)
        best_shares = tl.where(
            ranks == rank, tl.sum(tl.where(ids == best, shares, 0.0)), best_shares
        )
    total = tl.sum(best_shares) if renormalizes else tl.sum(shares)
    tl.store(chosen + token * top_k + ranks, best_ids, ranks < top_k)
    best_shares /= total
    if scales is not None:
        best_shares *= tl.load(scales + best_ids)
    tl.store(weights + token * top_k + ranks, best_shares, ranks < top_k)


@triton.jit(do_not_specialize=["tokens"])
def _list_choices(
    lists: tl.tensor,  # [experts, tokens]
    counts: tl.tensor,
    chosen: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    for step in range(tl.cdiv(tokens * top_k, tile)):
        choices = step * tile + tl.arange(0, tile)
        is_own = tl.load(chosen + choices, choices < tokens * top_k, -1) == expert
        places = count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(lists + expert * tokens + places, choices, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _multiply_listed(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_length: tl.tensor,
    group_size: tl.constexpr,
    inputs: tl.tensor,
    bits: tl.constexpr,
    run: tl.constexpr,
    choices_per_row: tl.constexpr,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    """Tiles of choices are numbered through all lists. A program past the last does nothing."""
    ids, tile = tl.arange(0, padded_experts), tl.program_id(1)
    tiles = tl.cdiv(tl.load(counts + ids, ids < experts, 0), tile_tokens)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= experts:
        return
    count = tl.load(counts + expert)
    place = (tile - tl.sum(tl.where(is_before, tiles, 0))) * tile_tokens + tl.arange(0, tile_tokens)
    choice = tl.load(lists + expert * tokens + tl.minimum(place, count - 1)).to(tl.int64)[None, :]
    output = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)
    rows = expert.to(tl.int64) * outputs + tl.minimum(output, outputs - 1)[:, None]
    matrix, x_rows = (data, row_length, inputs), x + choice // choices_per_row * inputs
    sums = multiply_tile(
        matrix,
        scales,
        zeros,
        bias,
        rows,
        x_rows,
        (0, inputs),
        group_size,
        bits,
        run,
        tile_inputs,
        0,
    )
    inside = (output < outputs)[:, None] & (place < count)[None, :]
    tl.store(out + choice * outputs + output[:, None], sums, inside)


@triton.jit
def _combine(
    out: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    width: tl.tensor,
    top_k: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    total = tl.zeros([tile], tl.float32)
    for rank in tl.static_range(top_k):
        choice = token * top_k + rank
        result = tl.load(results + choice * width + columns, columns < width, 0.0).to(tl.float32)
        total += result * tl.load(weights + choice)
    tl.store(out + token * width + columns, total, columns < width)
