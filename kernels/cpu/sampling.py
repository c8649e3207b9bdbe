"""Drawing tokens and normalizing logits, without sorting. A task is one row."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from warmkv.kernels.cpu.memory import round_up
from warmkv.kernels.cpu.native import Pointer, Vector, inline
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.storage import load, load_up_to, store
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.cpu.vector import exp, max_lane, maximum, splat, sum_lanes, where_below
from warmkv.kernels.interface import Control

_CONTROLS = len(Control)
_ONE_AS_BITS = 0x3F800000


class Rows(NamedTuple):
    out: Pointer
    logits: Pointer
    vocab_size: int
    controls: Pointer


def sample(tokens: Tensor, logits: Tensor, controls: Tensor) -> Call:
    rows, size = logits.shape
    return _sample.call(Rows(tokens, logits, size, controls), rows, round_up(size, LANES))


def log_sum_exp(out: Tensor, logits: Tensor) -> Call:
    rows, size = logits.shape
    return _log_sum_exp.call(Rows(out, logits, size, None), rows, round_up(size, LANES))


@inline
def _some(logits: Pointer, first: int, size: int) -> Vector:
    return load_up_to(logits + first, size - first, -math.inf)


@inline
def _greatest(logits: Pointer, size: int) -> float:
    """NaN if any logit is."""
    peaks, nans = splat(-math.inf), splat(0.0)
    for i in range(0, size, LANES):
        values = _some(logits, i, size)
        peaks = maximum(values, peaks)
        nans += where_below(values, math.inf, 0.0, values)
    peak: float = max_lane(peaks) + sum_lanes(nans)
    return peak


@inline
def _first_equal(logits: Pointer, size: int, peak: float) -> int:
    token = 0
    while max_lane(_some(logits, token, size)) < peak:
        token += LANES
    while logits[token] < peak:
        token += 1
    return token


@inline
def _write_weights(weights: Pointer, logits: Pointer, size: int, peak: float, scale: float) -> None:
    for i in range(0, size, LANES):
        store(weights + i, exp((_some(logits, i, size) - peak) * scale))


@inline
def _total_from(weights: Pointer, size: int, threshold: float, counting: bool) -> float:
    """The sum, or the number, of the weights that reach `threshold`."""
    totals = splat(0.0)
    for i in range(0, size, LANES):
        values = load(weights + i)
        totals += where_below(values, threshold, 0.0, splat(1.0) if counting else values)
    total: float = sum_lanes(totals)
    return total


@inline
def _from_bits(bits: int) -> float:
    return float(np.int32(bits).view(np.float32))


@inline
def _highest_threshold(weights: Pointer, size: int, needed: float, counting: bool) -> float:
    """Bisects over bit patterns, which positive floats order as they do their values."""
    low, high = 0, _ONE_AS_BITS + 1
    while high - low > 1:
        middle = (low + high) // 2
        if _total_from(weights, size, _from_bits(middle), counting) >= needed:
            low = middle
        else:
            high = middle
    return _from_bits(low)


@inline
def _draw(weights: Pointer, size: int, threshold: float, uniform: float) -> int:
    total = 0.0
    for i in range(0, size, LANES):
        kept = where_below(load(weights + i), threshold, 0.0, load(weights + i))
        store(weights + i, kept)
        total += sum_lanes(kept)
    # The same additions again: since `uniform < 1`, they are sure to pass the target.
    target, first, running = uniform * total, 0, 0.0
    for first in range(0, size, LANES):
        passed = running + sum_lanes(load(weights + first))
        if passed > target:
            break
        running = passed
    token = first
    for candidate in range(first, first + LANES):
        if weights[candidate] > 0 and running <= target:
            token = candidate
            running += weights[candidate]
    return token


@Kernel
def _sample(arguments: Any, row: int, previous_task: int, weights: Pointer) -> None:
    a: Rows = arguments[0]
    size, logits, controls = (
        a.vocab_size,
        a.logits + row * a.vocab_size,
        a.controls + row * _CONTROLS,
    )
    temperature = controls[Control.TEMPERATURE.value]
    top_k, top_p = controls[Control.TOP_K.value], controls[Control.TOP_P.value]
    peak = _greatest(logits, size)
    if not math.isfinite(peak):
        a.out[row] = size
    elif temperature == 0:
        a.out[row] = _first_equal(logits, size, peak)
    else:
        _write_weights(weights, logits, size, peak, 1 / temperature)
        threshold = _highest_threshold(weights, size, top_k, True) if 0 < top_k < size else 0.0
        if top_p < 1:
            needed = top_p * _total_from(weights, size, threshold, False)
            threshold = max(threshold, _highest_threshold(weights, size, needed, False))
        threshold = max(threshold, controls[Control.MIN_P.value])
        a.out[row] = _draw(weights, size, threshold, controls[Control.UNIFORM.value])


@Kernel
def _log_sum_exp(arguments: Any, row: int, previous_task: int, weights: Pointer) -> None:
    a: Rows = arguments[0]
    logits = a.logits + row * a.vocab_size
    peak = _greatest(logits, a.vocab_size)
    _write_weights(weights, logits, a.vocab_size, peak, 1.0)
    a.out[row] = peak + math.log(_total_from(weights, a.vocab_size, 0.0, False))
