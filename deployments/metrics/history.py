"""Which prefixes the fleet has computed, whether or not any replica still holds them.

A replica could remember only its own evictions. But once a prefix is gone, nothing draws its next
request to that replica, so this memory belongs to the ingresses.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SLOTS = 2**21  # 16 MiB
MAX_NEWS = 2**18

Hashes = NDArray[np.uint64]


class PrefixHistory:
    """Each block hash has one slot, where it stays until another hash takes that."""

    def __init__(self, slots: int = SLOTS) -> None:
        self._table = np.zeros(slots, np.uint64)
        self._news = bytearray()

    def known_blocks(self, hashes: Sequence[int]) -> int:
        """Hashes are chained, so any one that is still here vouches for all before it."""
        chain = np.array(hashes, np.uint64)
        known = np.flatnonzero(self._table[self._slots(chain)] == chain)
        return int(known[-1]) + 1 if len(known) else 0

    def add(self, hashes: Sequence[int]) -> None:
        chain = np.array(hashes, np.uint64)
        new = chain[self._table[self._slots(chain)] != chain]
        self._table[self._slots(new)] = new
        self._news += new.tobytes()
        del self._news[: -MAX_NEWS * new.itemsize]

    def take_news(self) -> bytes:
        """The latest additions since the last call, for another history to `learn`."""
        news, self._news = self._news, bytearray()
        return bytes(news)

    def learn(self, news: bytes) -> None:
        hashes = np.frombuffer(news, np.uint64)
        self._table[self._slots(hashes)] = hashes

    def _slots(self, hashes: Hashes) -> Hashes:
        return hashes % np.uint64(len(self._table))
