"""Limits what a store writes in a day, because flash wears out. It is a token bucket."""

from collections.abc import Callable

DAY_S = 86_400
BURST_SHARE = 0.25  # of a day's budget
TIGHT_SHARE = 0.5  # of the burst: the rest is kept for prefixes that have been seen before


class WriteBudget:
    def __init__(self, bytes_per_day: float, clock: Callable[[], float]) -> None:
        self._bytes_per_s, self._clock = bytes_per_day / DAY_S, clock
        self._left = self._burst = BURST_SHARE * bytes_per_day
        self._filled_at = clock()

    def allows(self, size_bytes: int, *, is_seen_before: bool) -> bool:
        self._refill()
        return self._left - size_bytes >= (0 if is_seen_before else TIGHT_SHARE * self._burst)

    def spend(self, size_bytes: int) -> None:
        self._refill()
        self._left = max(self._left - size_bytes, -self._burst)

    def _refill(self) -> None:
        now = self._clock()
        earned = max(now - self._filled_at, 0) * self._bytes_per_s
        self._left, self._filled_at = min(self._left + earned, self._burst), now
