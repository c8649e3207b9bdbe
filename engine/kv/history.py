"""Which prefixes have been computed, how often and when, whether or not a cache still holds them.

In a fleet this memory belongs to the ingresses: once a prefix is evicted, nothing draws its next
request to the replica that knew it.
"""

import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmkv.engine.kv.reuse import CLASSES, Outlook, ReuseStatistics

SLOTS = 2**21  # 26 MiB

Hashes = Sequence[int] | NDArray[np.uint64]


class PrefixHistory:
    """Each block has one slot, where it stays until another takes that.

    Slots and tags come from the block's hash and a secret salt. So the history shows nobody which
    prompts it has seen, and no client can aim at another's entries.
    """

    def __init__(self, slots: int = SLOTS, salt: int | None = None) -> None:
        self._salt = np.uint64(secrets.randbits(64) if salt is None else salt)
        self._tags = np.zeros(slots, np.uint32)  # 0 in an empty slot
        self._classes = np.zeros(slots, np.uint8)
        self._used_at = np.zeros(slots)
        self._statistics = ReuseStatistics()

    def known_blocks(self, hashes: Hashes) -> int:
        """Hashes are chained, so any one that is still here vouches for all before it."""
        return _length(self._find(hashes)[2])

    def outlook(self, hashes: Hashes) -> Outlook:
        slots, _, is_known = self._find(hashes)
        classes = self._next_classes(slots, is_known, is_known)
        return Outlook(classes[: _length(is_known) + 1].tobytes(), self._statistics.densities)

    def record(self, hashes: Hashes, took_s: float, now: float) -> None:
        """A request has ended. Requests that overlap, like a prompt's choices, count once."""
        slots, tags, is_known = self._find(hashes)
        ages_s = now - took_s - self._used_at[slots]
        is_reused = is_known & (ages_s >= 0)
        classes = self._next_classes(slots, is_known, is_reused)[:-1]
        joined, reused = classes[is_reused | ~is_known], self._classes[slots[is_reused]]
        self._statistics.count(joined, reused, ages_s[is_reused], now)
        self._tags[slots], self._classes[slots], self._used_at[slots] = tags, classes, now

    def _find(
        self, hashes: Hashes
    ) -> tuple[NDArray[np.uint64], NDArray[np.uint32], NDArray[np.bool_]]:
        keys = np.asarray(hashes, np.uint64) ^ self._salt
        for _ in range(2):  # so that every bit depends on all of the salt
            keys = (keys ^ keys >> 32) * np.uint64(0x9E3779B97F4A7C15)
        slots, tags = (keys >> 32) % len(self._tags), keys.astype(np.uint32) | np.uint32(1)
        return slots, tags, self._tags[slots] == tags

    def _next_classes(
        self, slots: NDArray[np.uint64], is_known: NDArray[np.bool_], is_reused: NDArray[np.bool_]
    ) -> NDArray[np.uint8]:
        """For each block and for one more. None is below that of a block after it."""
        classes = np.zeros(len(slots) + 1, np.uint8)
        classes[:-1] = np.minimum(self._classes[slots] + is_reused, CLASSES - 1) * is_known
        return np.maximum.accumulate(classes[::-1])[::-1]


def _length(is_known: NDArray[np.bool_]) -> int:
    known = np.flatnonzero(is_known)
    return int(known[-1]) + 1 if len(known) else 0
