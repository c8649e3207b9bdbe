"""Sampling and log-sum-exp in Triton. One program walks a row, so batches cannot matter.

Nothing is sorted. Top-k and top-p each come down to a threshold on the weights, and floats in
[0, 1] are ordered like their 30 bits, which a search fixes three at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from warmkv.kernels.interface import Control

TILE = tl.constexpr(4096)
WARPS = 16
INFINITY = tl.constexpr(float("inf"))
CONTROLS = tl.constexpr(len(Control))
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = (tl.constexpr(int(column)) for column in Control)


def sample(tokens: Tensor, logits: Tensor, controls: Tensor) -> None:
    _sample[len(logits),](tokens, logits, controls, logits.shape[1], num_warps=WARPS)


def log_sum_exp(out: Tensor, logits: Tensor) -> None:
    _log_sum_exp[len(logits),](out, logits, logits.shape[1], num_warps=WARPS)


@triton.jit
def _sample(tokens: tl.tensor, logits: tl.tensor, controls: tl.tensor, vocab: tl.tensor) -> None:
    logits += tl.program_id(0).to(tl.int64) * vocab
    controls += tl.program_id(0) * CONTROLS
    greatest, token = _first_greatest(logits, vocab)
    temperature = tl.load(controls + TEMPERATURE)
    if tl.abs(greatest) == INFINITY:
        token = vocab
    elif temperature > 0:
        row = (logits, vocab, greatest, 1 / temperature)
        top_k, top_p = tl.load(controls + TOP_K), tl.load(controls + TOP_P)
        lightest = tl.full([], 0, tl.float32)
        if (top_k > 0) & (top_k < vocab):
            lightest = _threshold(row, top_k, False)
        if top_p < 1:
            lightest = tl.maximum(lightest, _threshold(row, top_p * _mass(row, lightest), True))
        lightest = tl.maximum(lightest, tl.load(controls + MIN_P))
        token = _first_past(row, lightest, tl.load(controls + UNIFORM) * _mass(row, lightest))
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _log_sum_exp(out: tl.tensor, logits: tl.tensor, vocab: tl.tensor) -> None:
    logits += tl.program_id(0).to(tl.int64) * vocab
    greatest, _ = _first_greatest(logits, vocab)
    mass = _mass((logits, vocab, greatest, 1.0), 0.0)
    tl.store(out + tl.program_id(0), greatest + tl.log(mass))


@triton.jit
def _first_greatest(logits: tl.tensor, vocab: tl.tensor) -> tl.tuple:
    """The greatest logit, NaN counting as +inf, and the first token that has it."""
    best, where = tl.full([TILE], -INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, vocab, TILE):
        ids = start + tl.arange(0, TILE)
        x = tl.load(logits + ids, ids < vocab, -INFINITY)
        x = tl.where(x == x, x, INFINITY)
        best, where = tl.maximum(best, x), tl.where(x > best, ids, where)
    greatest = tl.max(best)
    return greatest, tl.min(tl.where(best == greatest, where, vocab))


@triton.jit
def _weights(row: tl.tuple, start: tl.tensor) -> tl.tensor:
    logits, vocab, greatest, inverse_temperature = row
    ids = start + tl.arange(0, TILE)
    return tl.exp((tl.load(logits + ids, ids < vocab, -INFINITY) - greatest) * inverse_temperature)


@triton.jit
def _mass(row: tl.tuple, lightest: tl.tensor) -> tl.tensor:
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, row[1], TILE):
        weights = _weights(row, start)
        sums += tl.where(weights >= lightest, weights, 0)
    return tl.sum(sums)


@triton.jit
def _threshold(row: tl.tuple, needed: tl.tensor, by_mass: tl.constexpr) -> tl.tensor:
    """The greatest weight such that those at least as great have `needed` mass, or members."""
    bits = tl.full([], 0, tl.int32)
    for digit in range(10):
        candidates = bits + (tl.arange(0, 8) << (27 - 3 * digit))
        limits = candidates.to(tl.float32, bitcast=True)[:, None]
        sums = tl.zeros([8, TILE], tl.float32)
        for start in range(0, row[1], TILE):
            weights = _weights(row, start)[None, :]
            sums += tl.where(weights >= limits, weights if by_mass else 1.0, 0.0)
        bits = tl.max(tl.where(tl.sum(sums, 1) >= needed, candidates, bits))
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _first_past(row: tl.tuple, lightest: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first survivor whose running sum exceeds `target`; the last, if rounding leaves none."""
    first, last = tl.zeros([TILE], tl.int32) + row[1], tl.zeros([TILE], tl.int32)
    before = tl.full([], 0, tl.float32)
    for start in range(0, row[1], TILE):
        ids, weights = start + tl.arange(0, TILE), _weights(row, start)
        weights = tl.where(weights >= lightest, weights, 0)
        is_past = (weights > 0) & (before + tl.cumsum(weights) > target)
        first = tl.where(is_past, tl.minimum(first, ids), first)
        last = tl.where(weights > 0, ids, last)
        before += tl.sum(weights)
    return tl.minimum(tl.min(first), tl.max(last))
