"""An ingress's copy of the fleet's history. Each records its own requests, and tells the others."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from warmkv.engine.kv.history import SLOTS, PrefixHistory

SHARING_PERIOD_S = 1.0
MAX_NEWS_BYTES = 2**21  # in one period; past that, the oldest are left out


class Sighting(NamedTuple):
    hashes: bytes  # of the blocks that a request computed or reused
    took_s: float


class FleetHistory(PrefixHistory):
    def __init__(
        self, slots: int = SLOTS, salt: int | None = None, *, is_shared: bool = True
    ) -> None:
        super().__init__(slots, salt)
        self._news = deque[Sighting]()
        self._news_bytes, self.is_shared = 0, is_shared

    def add(self, hashes: Sequence[int], took_s: float, now: float) -> None:
        """`record` a request of this ingress."""
        if hashes:
            packed = np.array(hashes, np.uint64)
            self.record(packed, took_s, now)
            self._news.append(Sighting(packed.tobytes(), took_s))
            self._news_bytes += packed.nbytes
            while self._news_bytes > MAX_NEWS_BYTES * self.is_shared:
                self._news_bytes -= len(self._news.popleft().hashes)

    def take_news(self) -> list[Sighting]:
        """What has been added since the last call, for the other ingresses to `learn`."""
        news = list(self._news)
        self._news.clear()
        self._news_bytes = 0
        return news

    def learn(self, news: Iterable[Sighting], now: float) -> None:
        """Ingresses have no common clock, so news counts as of its arrival."""
        for hashes, took_s in news:
            self.record(np.frombuffer(hashes, np.uint64), took_s, now)
