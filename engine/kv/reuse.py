"""What keeping a block is worth, by its class and its age, as learned from the traffic.

The measure is hit density, as in LHD (Beckmann, Chen and Cidon, NSDI 2018): the hits that a block
can expect for each second for which it is kept.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CLASSES = 6  # by times seen before: 0, 1, ... and all from 5 on
# Where each bucket of ages ends. They reach from half a second to a day, and the last is open.
AGE_LIMITS_S = [0.5 * 2 ** (step / 2) for step in range(36)]
AGES = len(AGE_LIMITS_S) + 1

# Old counts lose half of their weight once this much time and this many requests have passed.
HALF_LIFE_S, HALF_LIFE_REQUESTS = 1800.0, 4096
PRIOR_REQUESTS = 32  # a class with fewer than this counts mostly as the average one
LEVELS_PER_DOUBLING = 2  # densities that differ by less tend to tie, and then age decides
REFIT_REQUESTS = 32

_WIDTHS_S = np.diff([0, *AGE_LIMITS_S, 2 * AGE_LIMITS_S[-1]])

# `[class * AGES + age bucket]` is a hit density on a log scale. It never falls with the class, nor
# rises with the age. A parent's class is at least its child's, and it is no older, so it is worth
# at least as much.
Densities = bytes
NO_DENSITIES = bytes(CLASSES * AGES)


class Outlook(NamedTuple):
    """What a history knows as a request arrives."""

    classes: bytes  # of its first blocks; the last entry holds for all further ones
    densities: Densities


class ReuseStatistics:
    """For each class: how many blocks joined it, and the ages at which they were used again."""

    def __init__(self) -> None:
        self._joined = np.zeros(CLASSES)
        self._reused = np.zeros((CLASSES, AGES))
        self._requests = 0.0
        self._new_requests = 0
        self._fitted_at: float | None = None
        self.densities = NO_DENSITIES

    def count(
        self,
        joined: NDArray[np.uint8],
        reused: NDArray[np.uint8],
        ages_s: NDArray[np.float64],
        now: float,
    ) -> None:
        """One request: the classes that its blocks join, and those that it reused, with ages."""
        self._joined += np.bincount(joined, minlength=CLASSES)
        np.add.at(self._reused, (reused, np.searchsorted(AGE_LIMITS_S, ages_s, "right")), 1)
        self._requests += 1
        self._new_requests += 1
        if self._new_requests == REFIT_REQUESTS:
            self._fit()
            self._decay(now)

    def _fit(self) -> None:
        if not (total := self._joined.sum()):
            return
        prior = PRIOR_REQUESTS * total / self._requests
        average = self._reused.sum(axis=0) / total
        chances = (self._reused + prior * average) / (self._joined[:, None] + prior)
        self.densities = _levels(hit_densities(chances)).tobytes()

    def _decay(self, now: float) -> None:
        elapsed_s = 0 if self._fitted_at is None else now - self._fitted_at
        kept = 0.5 ** min(elapsed_s / HALF_LIFE_S, self._new_requests / HALF_LIFE_REQUESTS)
        self._joined *= kept
        self._reused *= kept
        self._requests *= kept
        self._new_requests, self._fitted_at = 0, now


def hit_densities(chances: NDArray[np.float64]) -> NDArray[np.float64]:
    """From the chance of reuse in each `[class, age]`: the density of keeping a block from that age
    up to the best later one. Chats come back after a pause, so the next seconds alone say little.
    """
    # Decay can leave a class with more hits than blocks.
    chances = chances / np.maximum(chances.sum(axis=1, keepdims=True), 1)
    unused = 1 - chances.cumsum(axis=1) + chances / 2  # the share that still waits, mid-bucket
    hits, held_s = (
        np.triu(np.broadcast_to(it[:, None], (CLASSES, AGES, AGES))).cumsum(axis=2)
        for it in (chances, unused * _WIDTHS_S)
    )  # [class, from age, up to age]
    densities: NDArray[np.float64] = (hits / np.maximum(held_s, 1e-9)).max(axis=2)
    return densities


def _levels(densities: NDArray[np.float64]) -> NDArray[np.uint8]:
    ordered = np.maximum.accumulate(np.minimum.accumulate(densities, axis=1), axis=0)
    levels: NDArray[np.float64] = LEVELS_PER_DOUBLING * np.log2(np.maximum(ordered * 2**32, 1))
    return levels.astype(np.uint8)
