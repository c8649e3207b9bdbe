"""A bounded summary of the blocks that a replica holds: a Bloom filter of their hashes.

All of a hash's bits lie in one 64-bit word, so a probe is one lookup. A summary may overstate a
match by a block or two, and never understates one.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

import numpy as np

HASHES_PER_WORD = 4  # under 1% of probes are false positives
MAX_SUMMARY_BYTES = 256 * 1024  # from 131,072 blocks on, false positives grow instead
CONFIRMATIONS = 4

_WORD = np.dtype(np.uint64)
# A hash's top 24 bits choose its four bits in a word: two pairs, each from this table.
_PAIRS = [1 << (index >> 6) | 1 << (index & 63) for index in range(4096)]
_PAIR_ARRAY = np.array(_PAIRS, _WORD)


@dataclass(frozen=True, slots=True)
class CacheSummary:
    words: bytes = field(default=bytes(_WORD.itemsize), repr=False)

    @classmethod
    def of(cls, *groups: Collection[int]) -> Self:
        count = sum(map(len, groups))
        hashes = np.fromiter(chain(*groups), _WORD, count)
        size = min(count // HASHES_PER_WORD + 16, MAX_SUMMARY_BYTES // _WORD.itemsize)
        words = np.zeros(size, _WORD)
        masks = _PAIR_ARRAY[hashes >> 52] | _PAIR_ARRAY[hashes >> 40 & 4095]
        np.bitwise_or.at(words, (hashes % size).astype(np.intp), masks)
        return cls(words.tobytes())

    def match(self, hashes: Sequence[int]) -> int:
        """How many leading blocks of a chain are held.

        Who holds a block holds all before it. So bisection finds the end of the match, and a gap
        just before that end shows that a false positive led it astray.
        """
        words = memoryview(self.words).cast("Q")
        size = len(words)

        def lacks(block_hash: int) -> bool:
            mask = _PAIRS[block_hash >> 52] | _PAIRS[block_hash >> 40 & 4095]
            return words[block_hash % size] & mask != mask

        end = len(hashes)
        while True:
            end = bisect_left(hashes, True, hi=end, key=lacks)
            for position in range(max(end - 1 - CONFIRMATIONS, 0), end - 1):
                if lacks(hashes[position]):
                    end = position
                    break
            else:
                return end
