"""A bounded summary of the blocks that a replica holds: a Bloom filter of their hashes.

All of a hash's bits lie in one 64-bit word, so a probe is one lookup. A summary may overstate a
match by a block or two, and never understates one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

HASHES_PER_WORD = 4  # under 1% of probes are false positives
MAX_SUMMARY_BYTES = 256 * 1024  # from 131,072 blocks on, false positives grow instead
CONFIRMATIONS = 4

_WORD = np.dtype(np.uint64)


class Query:
    """A chain's hashes, prepared once for matching against many summaries."""

    def __init__(self, hashes: Sequence[int]) -> None:
        slots, masks = _slots_and_masks(np.fromiter(hashes, _WORD, len(hashes)))
        self._slots, self._masks = slots.data, masks.data

    def match(self, summary: "CacheSummary") -> int:
        """How many leading blocks are held.

        Who holds a block holds all before it. So bisection finds the end of the match, and a gap
        just before that end shows that a false positive led it astray.
        """
        words = memoryview(summary.words).cast("Q")
        size, slots, masks = len(words), self._slots, self._masks
        held, end = 0, len(slots)
        while True:
            while held < end:
                at = (held + end) // 2
                mask = masks[at]
                if words[slots[at] % size] & mask == mask:
                    held = at + 1
                else:
                    end = at
            for at in range(max(end - 1 - CONFIRMATIONS, 0), end - 1):
                mask = masks[at]
                if words[slots[at] % size] & mask != mask:
                    held, end = 0, at
                    break
            else:
                return end


@dataclass(frozen=True, slots=True)
class CacheSummary:
    words: bytes = bytes(_WORD.itemsize)

    def __repr__(self) -> str:
        """Ray Serve broadcasts a report only when its text has changed."""
        return f"CacheSummary({xxh3_64_hexdigest(self.words)})"

    @classmethod
    def of(cls, *groups: Collection[int]) -> Self:
        count = sum(map(len, groups))
        slots, masks = _slots_and_masks(np.fromiter(chain(*groups), _WORD, count))
        size = min(count // HASHES_PER_WORD + 16, MAX_SUMMARY_BYTES // _WORD.itemsize)
        words = np.zeros(size, _WORD)
        np.bitwise_or.at(words, slots % size, masks)
        return cls(words.tobytes())

    def match(self, hashes: Sequence[int]) -> int:
        return Query(hashes).match(self)


def _slots_and_masks(hashes: NDArray[np.uint64]) -> tuple[NDArray[np.int32], NDArray[np.uint64]]:
    """A hash's low 30 bits choose its word, and its top 24 choose four bits in that word."""
    masks = np.zeros_like(hashes)
    for shift in 40, 46, 52, 58:
        masks |= np.uint64(1) << (hashes >> shift & 63)
    return (hashes & 2**30 - 1).astype(np.int32), masks
