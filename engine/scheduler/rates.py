"""How long a replica's work takes, and how it learns that from its own steps."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmkv.engine.scheduler.sequence import Chunk

WINDOW_STEPS = 128  # of each kind: with prefill, and without
REFIT_AFTER_SHARE = 0.5
RIDGE = 1e-5
# Roughly what one of each `Work` field costs, in prefilled tokens, on any hardware. Where the
# steps so far cannot tell two costs apart, the fit splits the time in these proportions.
_TYPICAL_COSTS = np.array([30, 1, 1e-4, 1, 1e-3])


class Work(NamedTuple):
    """What a step computes. A context is the sum, over tokens, of the tokens before each."""

    steps: int
    prefill_tokens: int
    prefill_context: float
    decode_tokens: int
    decode_context: int

    @classmethod
    def of(cls, plan: list[Chunk]) -> "Work":
        prefills = decodes = decode_context = 0
        prefill_context = 0.0
        for chunk in plan:
            tokens = chunk.stop - chunk.start
            if tokens == 1:
                decodes += 1
                decode_context += chunk.start
            else:
                prefills += tokens
                prefill_context += tokens * (chunk.start + chunk.stop) / 2
        return cls(1, prefills, prefill_context, decodes, decode_context)


class Rates(NamedTuple):
    """Seconds for one of each `Work` field. The defaults are assumed for an 8B model on an H100."""

    step_s: float = 0.006
    prefill_token_s: float = 1 / 30_000
    prefill_context_s: float = 1 / 30_000**2
    decode_token_s: float = 0.0
    decode_context_s: float = 43e-9

    def seconds(self, work: Work) -> float:
        return sum(rate * amount for rate, amount in zip(self, work, strict=True))

    def prefill_s(self, start: int, stop: int) -> float:
        """The time to compute positions `start` to `stop` of a prompt."""
        return (stop - start) * (self.prefill_token_s + self.prefill_context_s * (start + stop) / 2)

    def decode_s(self, context: int) -> float:
        """What one decoding sequence adds to each step."""
        return self.decode_token_s + self.decode_context_s * context


class RateEstimator:
    """Fits `Rates` to the latest steps. A long run of decoding does not push the prefills out."""

    def __init__(self) -> None:
        self._prefill_steps: deque[tuple[float, ...]] = deque(maxlen=WINDOW_STEPS)
        self._decode_steps: deque[tuple[float, ...]] = deque(maxlen=WINDOW_STEPS)
        self._rates: Rates | None = None
        self._new_steps = 0

    def observe(self, work: Work, seconds: float) -> None:
        if seconds > 0:
            steps = self._prefill_steps if work.prefill_tokens else self._decode_steps
            steps.append((*work, seconds))
            self._new_steps += 1

    def rates(self) -> Rates | None:
        """None until a prefill has been seen."""
        if self._prefill_steps and self._new_steps > len(self._prefill_steps) * REFIT_AFTER_SHARE:
            steps = np.array([*self._prefill_steps, *self._decode_steps])
            self._new_steps = 0
            # Errors count relative to a step's time, so one stalled step weighs next to nothing.
            costs = _fit_nonnegative(steps[:, :-1] * _TYPICAL_COSTS / steps[:, -1:])
            fitted = Rates(*(costs * _TYPICAL_COSTS).tolist())
            if fitted.prefill_token_s > 0:
                self._rates = fitted
        return self._rates


def _fit_nonnegative(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Ridge regression for `rows @ x = 1`, dropping columns until none is negative."""
    gram, sums = rows.T @ rows, rows.sum(axis=0)
    gram += np.eye(len(sums)) * RIDGE * gram.trace()
    kept = sums > 0
    while True:
        solution = np.zeros(len(sums))
        solution[kept] = np.linalg.solve(gram[np.ix_(kept, kept)], sums[kept])
        if solution.min() >= 0:
            return solution
        kept[solution.argmin()] = False
