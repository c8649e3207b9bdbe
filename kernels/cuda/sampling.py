"""Sampling and log-sum-exp in Triton. No program sees two rows, so batches cannot matter.

One pass over the logits, spread across the GPU, gives each *piece* of a row its greatest logit and
its mass. That answers a greedy row, and finds the piece in which a plain draw lands. For filters it
bounds the weight of a survivor, so that only the few pieces which reach that are read again.

Nothing is sorted. Top-k and top-p each come down to a threshold on the weights, and floats in
[0, 1] are ordered like their 30 bits, which a search fixes three at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels.interface import Control

PIECE = tl.constexpr(128)
TILE_PIECES = tl.constexpr(32)
WARPS = 16
INFINITY = tl.constexpr(float("inf"))
NOWHERE = tl.constexpr(2**31 - 1)
CONTROLS = tl.constexpr(len(Control))
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = (tl.constexpr(int(column)) for column in Control)


def sample(tokens: Tensor, logits: Tensor, controls: Tensor) -> None:
    peaks, masses = _summarize(logits, controls)
    lists, padded = torch.empty_like(peaks, dtype=torch.int32), peaks.shape[1]
    _sample[len(logits),](
        tokens, logits, controls, peaks, masses, lists, logits.shape[1], padded, num_warps=WARPS
    )


def log_sum_exp(out: Tensor, logits: Tensor) -> None:
    peaks, masses = _summarize(logits, None)
    _log_sum_exp[len(logits),](out, peaks, masses, peaks.shape[1])


def _summarize(logits: Tensor, controls: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each is `[rows, pieces]`, padded with empty pieces to a power of two."""
    rows, vocab = logits.shape
    tiles = triton.next_power_of_2(triton.cdiv(vocab, TILE_PIECES.value * PIECE.value))
    peaks, masses = (logits.new_empty(rows, tiles * TILE_PIECES.value) for _ in range(2))
    _summarize_pieces[rows, tiles](peaks, masses, logits, controls, vocab)
    return peaks, masses


@triton.jit
def _summarize_pieces(
    peaks: tl.tensor, masses: tl.tensor, logits: tl.tensor, controls: tl.tensor, vocab: tl.tensor
) -> None:
    """A piece's weights are relative to its own peak. NaN counts as +inf for that."""
    row, pieces = tl.program_id(0), tl.program_id(1) * TILE_PIECES + tl.arange(0, TILE_PIECES)
    ids = pieces[:, None] * PIECE + tl.arange(0, PIECE)[None, :]
    x = tl.load(logits + row.to(tl.int64) * vocab + ids, ids < vocab, -INFINITY)
    peak = tl.max(tl.where(x == x, x, INFINITY), 1)
    exponents = x - tl.where(peak == -INFINITY, 0, peak)[:, None]
    if controls is not None:
        temperature = tl.load(controls + row * CONTROLS + TEMPERATURE)
        exponents *= 1 / tl.where(temperature > 0, temperature, 1)
    places = row * tl.num_programs(1) * TILE_PIECES + pieces
    tl.store(peaks + places, peak)
    tl.store(masses + places, tl.sum(tl.exp(exponents), 1))


@triton.jit
def _log_sum_exp(out: tl.tensor, peaks: tl.tensor, masses: tl.tensor, padded: tl.constexpr) -> None:
    places = tl.program_id(0) * padded + tl.arange(0, padded)
    peak = tl.load(peaks + places)
    greatest = tl.max(peak)
    mass = tl.sum(tl.load(masses + places) * tl.exp(peak - greatest))
    tl.store(out + tl.program_id(0), greatest + tl.log(mass))


@triton.jit
def _sample(
    tokens: tl.tensor,
    logits: tl.tensor,
    controls: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    lists: tl.tensor,  # for the pieces that are read again
    vocab: tl.tensor,
    padded: tl.constexpr,
) -> None:
    logits += tl.program_id(0).to(tl.int64) * vocab
    controls += tl.program_id(0) * CONTROLS
    pieces, first = tl.arange(0, padded), tl.program_id(0) * padded
    peak = tl.load(peaks + first + pieces)
    greatest, temperature = tl.max(peak), tl.load(controls + TEMPERATURE)
    if tl.abs(greatest) == INFINITY:
        token = vocab
    elif temperature == 0:
        ids = tl.min(tl.where(peak == greatest, pieces, padded)) * PIECE + tl.arange(0, PIECE)
        token = tl.min(
            tl.where(tl.load(logits + ids, ids < vocab, -INFINITY) == greatest, ids, vocab)
        )
    else:
        row = (logits, vocab, greatest, 1 / temperature)
        heaviest = _weigh(row, peak)
        mass = tl.load(masses + first + pieces) * heaviest
        token = _draw(row, controls, heaviest, mass, lists + first)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _draw(
    row: tl.tuple, controls: tl.tensor, heaviest: tl.tensor, mass: tl.tensor, listed: tl.tensor
) -> tl.tensor:
    """`heaviest` and `mass` have each piece's greatest weight and its sum of weights."""
    top_k, top_p = tl.load(controls + TOP_K), tl.load(controls + TOP_P)
    min_p, uniform = tl.load(controls + MIN_P), tl.load(controls + UNIFORM)
    pieces, total, vocab = tl.arange(0, mass.shape[0]), tl.sum(mass), row[1]
    has_top_k = (top_k > 0) & (top_k < vocab)
    is_filtered = has_top_k | (top_p < 1) | (min_p > 0)

    # What the pieces' heaviest tokens reach by themselves, all tokens reach too.
    lightest, target = min_p, uniform * total
    if has_top_k:
        lightest = _threshold(row, listed, 0, heaviest, top_k, False)
    elif top_p < 1:
        negligible = (1 - top_p) * total / vocab  # even if all but the heaviest were under it
        lightest = tl.maximum(lightest, tl.minimum(negligible, 1))
        lightest = tl.maximum(lightest, _threshold(row, listed, 0, heaviest, top_p * total, True))
    if is_filtered:
        is_listed = (heaviest >= lightest) & (heaviest > 0)
    else:
        piece = tl.minimum(_first_past(pieces, mass, target), tl.max(tl.where(mass > 0, pieces, 0)))
        is_listed = pieces == piece
        target -= tl.sum(tl.where(pieces < piece, mass, 0))
    count = tl.sum(is_listed.to(tl.int32))
    tl.store(listed + tl.cumsum(is_listed.to(tl.int32)) - 1, pieces, is_listed)
    tl.debug_barrier()  # other threads read the list

    if has_top_k:
        lightest = _threshold(row, listed, count, None, top_k, False)
        total = _mass(row, listed, count, lightest)
    if top_p < 1:
        lightest = tl.maximum(lightest, _threshold(row, listed, count, None, top_p * total, True))
    if is_filtered:
        lightest = tl.maximum(lightest, min_p)
        target = uniform * _mass(row, listed, count, lightest)
    return _first_survivor_past(row, listed, count, lightest, target)


@triton.jit
def _weigh(row: tl.tuple, logits: tl.tensor) -> tl.tensor:
    return tl.exp((logits - row[2]) * row[3])


@triton.jit
def _tile(row: tl.tuple, listed: tl.tensor, count: tl.tensor, start: tl.tensor) -> tl.tuple:
    """The ids and the weights of the tokens in some listed pieces."""
    places = start + tl.arange(0, TILE_PIECES)
    firsts = tl.load(listed + places, places < count, row[1]) * PIECE
    ids = tl.reshape(firsts[:, None] + tl.arange(0, PIECE)[None, :], [TILE_PIECES * PIECE])
    return ids, _weigh(row, tl.load(row[0] + ids, ids < row[1], -INFINITY))


@triton.jit
def _mass(row: tl.tuple, listed: tl.tensor, count: tl.tensor, lightest: tl.tensor) -> tl.tensor:
    sums = tl.zeros([TILE_PIECES * PIECE], tl.float32)
    for start in range(0, count, TILE_PIECES):
        _, weights = _tile(row, listed, count, start)
        sums += tl.where(weights >= lightest, weights, 0)
    return tl.sum(sums)


@triton.jit
def _threshold(
    row: tl.tuple,
    listed: tl.tensor,
    count: tl.tensor,
    given: tl.tensor,  # weights to search in place of the listed pieces', or None
    needed: tl.tensor,
    by_mass: tl.constexpr,
) -> tl.tensor:
    """The greatest weight such that those at least as great have `needed` mass, or members."""
    bits = tl.full([], 0, tl.int32)
    for digit in range(10):
        candidates = bits + (tl.arange(0, 8) << (27 - 3 * digit))
        limits = candidates.to(tl.float32, bitcast=True)[:, None]
        if given is None:
            sums = tl.zeros([8], tl.float32)
            for start in range(0, count, TILE_PIECES):
                sums += _reaching(_tile(row, listed, count, start)[1], limits, by_mass)
        else:
            sums = _reaching(given, limits, by_mass)
        bits = tl.max(tl.where(sums >= needed, candidates, bits))
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _reaching(weights: tl.tensor, limits: tl.tensor, by_mass: tl.constexpr) -> tl.tensor:
    return tl.sum(
        tl.where(weights[None, :] >= limits, weights[None, :] if by_mass else 1.0, 0.0), 1
    )


@triton.jit
def _first_past(ids: tl.tensor, weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first whose running sum exceeds `target`, or NOWHERE."""
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > target), ids, NOWHERE))


@triton.jit
def _first_survivor_past(
    row: tl.tuple, listed: tl.tensor, count: tl.tensor, lightest: tl.tensor, target: tl.tensor
) -> tl.tensor:
    """The last survivor, if rounding leaves none."""
    first, last = tl.full([], NOWHERE, tl.int32), tl.full([], 0, tl.int32)
    for start in range(0, count, TILE_PIECES):
        ids, weights = _tile(row, listed, count, start)
        weights = tl.where(weights >= lightest, weights, 0)
        first = tl.minimum(first, _first_past(ids, weights, target))
        last = tl.maximum(last, tl.max(tl.where(weights > 0, ids, 0)))
        target -= tl.sum(weights)
    return tl.minimum(first, last)
