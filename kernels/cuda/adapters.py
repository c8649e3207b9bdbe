"""Adds adapters' terms to a matmul's output. Every grid depends on shapes alone, as a graph needs.

A program takes one block of an adapter's tokens, and one module. The first product has few
outputs, so its sum is cut into parts, by the number of inputs alone, which the second kernel adds
in order. There is one tile shape, so a token's bits never depend on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels import adapters
from warmkv.kernels.adapters import LowRank

BLOCK_TOKENS = 16
LEAST_PART, MOST_PARTS = 512, 8  # inputs, and parts

TOKENS, RANKS = tl.constexpr(BLOCK_TOKENS), tl.constexpr(16)
INPUTS, OUTPUTS = tl.constexpr(128), tl.constexpr(256)
PANEL = tl.constexpr(adapters.PANEL)


def add_low_rank(out: Tensor, x: Tensor, term: LowRank) -> None:
    (pool, _, blocks), (tokens, inputs), modules = term.batch, x.shape, len(term.widths)
    part_inputs = LEAST_PART * triton.cdiv(inputs, LEAST_PART * MOST_PARTS)
    parts, rank_tiles = triton.cdiv(inputs, part_inputs), triton.cdiv(pool.max_rank, RANKS.value)
    hidden = x.new_empty(tokens, modules, parts, rank_tiles * RANKS.value, dtype=torch.float32)
    shared = (
        *(hidden, blocks, pool.weights, pool.places, term.first_module),
        *(pool.weights.shape[1], pool.places.shape[1], inputs, modules, parts, rank_tiles),
    )
    _shrink[len(blocks), modules * rank_tiles, parts](x, *shared, part_inputs, num_warps=2)
    tiles = triton.cdiv(max(term.widths), OUTPUTS.value)
    _expand[len(blocks), modules, tiles](out, *shared, *(*term.widths, 0)[:2], sum(term.widths))


@triton.jit
def _module_of(
    weights: tl.tensor,
    places: tl.tensor,
    slot: tl.tensor,
    module: tl.tensor,
    slot_panels: tl.tensor,
    slot_modules: tl.tensor,
) -> tl.tuple:
    """Its weights and its rank. A block without a slot has the rank 0."""
    place = places + 2 * (slot * slot_modules + module)
    start, rank = tl.load(place, slot >= 0, 0), tl.load(place + 1, slot >= 0, 0)
    return weights + (slot.to(tl.int64) * slot_panels + start) * PANEL, rank


@triton.jit(do_not_specialize=["first_module", "slot_panels", "slot_modules"])
def _shrink(
    x: tl.tensor,
    hidden: tl.tensor,  # [tokens, modules, parts, ranks]
    blocks: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    first_module: tl.tensor,
    slot_panels: tl.tensor,
    slot_modules: tl.tensor,
    inputs: tl.constexpr,
    modules: tl.constexpr,
    parts: tl.constexpr,
    rank_tiles: tl.constexpr,
    part_inputs: tl.constexpr,
) -> None:
    entry, part = blocks + tl.program_id(0) * (1 + TOKENS), tl.program_id(2)
    module, first_rank = tl.program_id(1) // rank_tiles, tl.program_id(1) % rank_tiles * RANKS
    slot = tl.load(entry)
    a, rank = _module_of(weights, places, slot, first_module + module, slot_panels, slot_modules)
    if first_rank >= rank:
        return
    token = tl.load(entry + 1 + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    ranks = first_rank + tl.arange(0, RANKS)[None, :]
    depth: tl.constexpr = (inputs + PANEL - 1) // PANEL * PANEL
    sums = tl.zeros([TOKENS, RANKS], tl.float32)
    for step in range(part_inputs // INPUTS):
        k = part * part_inputs + step * INPUTS + tl.arange(0, INPUTS)
        rows = tl.load(x + token * inputs + k[None, :], (token >= 0) & (k < inputs)[None, :], 0.0)
        factor = tl.load(
            a + ranks * depth + k[:, None], (ranks < rank) & (k < inputs)[:, None], 0.0
        )
        sums = tl.dot(rows, factor, sums)
    row = (token * modules + module) * parts + part
    tl.store(hidden + row * (rank_tiles * RANKS) + ranks, sums, token >= 0)


@triton.jit(do_not_specialize=["first_module", "slot_panels", "slot_modules"])
def _expand(
    out: tl.tensor,
    hidden: tl.tensor,
    blocks: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    first_module: tl.tensor,
    slot_panels: tl.tensor,
    slot_modules: tl.tensor,
    inputs: tl.constexpr,
    modules: tl.constexpr,
    parts: tl.constexpr,
    rank_tiles: tl.constexpr,
    first_width: tl.constexpr,
    second_width: tl.constexpr,
    outputs: tl.constexpr,
) -> None:
    entry, module = blocks + tl.program_id(0) * (1 + TOKENS), tl.program_id(1)
    slot = tl.load(entry)
    a, rank = _module_of(weights, places, slot, first_module + module, slot_panels, slot_modules)
    # Sums of products, from which the compiler can tell how they are aligned.
    is_second, is_third = (module > 0).to(tl.int32), (module > 1).to(tl.int32)
    first_output = is_second * first_width + is_third * second_width
    stop = first_width + is_second * second_width
    width = stop + is_third * (outputs - first_width - second_width) - first_output
    if (rank == 0) | (tl.program_id(2) * OUTPUTS >= width):
        return
    token = tl.load(entry + 1 + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    output = tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    depth: tl.constexpr = (inputs + PANEL - 1) // PANEL * PANEL
    b = a + rank * depth + output // PANEL * (rank * PANEL) + output % PANEL
    rows = hidden + (token * modules + module) * (parts * rank_tiles * RANKS)
    sums = tl.zeros([TOKENS, OUTPUTS], tl.float32)
    for first_rank in range(0, rank, RANKS):
        ranks, total = first_rank + tl.arange(0, RANKS), tl.zeros([TOKENS, RANKS], tl.float32)
        for part in tl.static_range(parts):
            total += tl.load(rows + part * rank_tiles * RANKS + ranks[None, :], token >= 0, 0.0)
        factor = tl.load(
            b + ranks[:, None] * PANEL, (ranks < rank)[:, None] & (output < width), 0.0
        )
        sums = tl.dot(total.to(factor.dtype), factor, sums)
    own, inside = out + token * outputs + first_output + output, (token >= 0) & (output < width)
    tl.store(own, tl.load(own, inside, 0.0).to(tl.float32) + sums, inside)
