"""A bounded summary of the blocks that a replica holds: a Bloom filter of their hashes.

All of a hash's bits lie in one 64-bit word, so a probe is one lookup. A summary may overstate a
match by a block or two. Of more blocks than fit, it has a sample that their hashes choose, and a
match then ends at a sampled block.

A hybrid model's hit must end in a snapshot, so its summary also lists where those are.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

HASHES_PER_WORD = 4  # under 1% of probes are false positives
MAX_HASHES_PER_WORD = 8  # in a summary of the greatest size
MAX_SUMMARY_BYTES = 256 * 1024
CONFIRMATIONS = 4
MAX_ENDS = 16384

_WORD = np.dtype(np.uint64)


class Query:
    """A chain's hashes, prepared once for matching against many summaries."""

    def __init__(self, hashes: Sequence[int]) -> None:
        self._hashes = np.fromiter(hashes, _WORD, len(hashes))
        self._probes: dict[int, _Probes] = {}  # by stride

    def match(self, summary: "CacheSummary") -> int:
        """How many leading blocks would be a hit."""
        held = self.held(summary)
        if summary.ends is None:
            return held
        if not (summary.ends and len(self._hashes)):
            return 0
        # A block with a snapshot is held, though a sample may not show it.
        keys = _keys(self._hashes if summary.stride > 1 else self._hashes[:held])
        ends = np.frombuffer(summary.ends, np.uint32)
        found = np.flatnonzero(ends.take(ends.searchsorted(keys), mode="clip") == keys)
        return int(found[-1]) + 1 if len(found) else 0

    def held(self, summary: "CacheSummary") -> int:
        """How many leading blocks have their KV there, with a snapshot or without."""
        if (stride := summary.stride) not in self._probes:
            sampled = np.flatnonzero(_is_sampled(self._hashes, stride))
            slots, masks = _slots_and_masks(self._hashes[sampled])
            self._probes[stride] = _Probes((sampled + 1).data, slots.data, masks.data)
        probes = self._probes[stride]
        found = probes.leading_hits(memoryview(summary.words).cast("Q"))
        return probes.lengths[found - 1] if found else 0


class _Probes(NamedTuple):
    lengths: memoryview  # of the prefix that ends with each probed block
    slots: memoryview
    masks: memoryview

    def leading_hits(self, words: memoryview) -> int:
        """Who holds a block holds all before it. So bisection finds the end of the match, and a gap
        just before that end shows that a false positive led it astray.
        """
        size, slots, masks = len(words), self.slots, self.masks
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
    stride: int = 1  # it has one in this many blocks
    ends: bytes | None = None  # the sorted upper halves of the hashes at which a hit may end

    def __repr__(self) -> str:
        """Ray Serve broadcasts a report only when its text has changed."""
        return f"CacheSummary({xxh3_64_hexdigest(self.words + (self.ends or b''), self.stride)})"

    @classmethod
    def of(
        cls,
        *groups: Collection[int],
        ends: Iterable[int] | None = None,
        max_bytes: int = MAX_SUMMARY_BYTES,
    ) -> Self:
        """Of too many `ends`, it keeps the last."""
        hashes = np.fromiter(chain(*groups), _WORD, sum(map(len, groups)))
        max_words = max_bytes // _WORD.itemsize
        # A power of two, so that a query prepares only a few samples.
        stride = 1 << (max(len(hashes) - 1, 0) // (max_words * MAX_HASHES_PER_WORD)).bit_length()
        slots, masks = _slots_and_masks(hashes[_is_sampled(hashes, stride)])
        words = np.zeros(min(len(slots) // HASHES_PER_WORD + 16, max_words), _WORD)
        np.bitwise_or.at(words, slots % len(words), masks)
        if ends is None:
            return cls(words.tobytes(), stride)
        keys = _keys(np.fromiter(ends, _WORD)[-MAX_ENDS:])
        return cls(words.tobytes(), stride, np.unique(keys).tobytes())

    def match(self, hashes: Sequence[int]) -> int:
        return Query(hashes).match(self)


def _keys(hashes: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return (hashes >> 32).astype(np.uint32)


def _is_sampled(hashes: NDArray[np.uint64], stride: int) -> NDArray[np.bool_]:
    """By the ten bits that choose neither word nor mask."""
    return ~(hashes >> 30 & min(stride, 2**10) - 1).astype(np.bool_)


def _slots_and_masks(hashes: NDArray[np.uint64]) -> tuple[NDArray[np.int32], NDArray[np.uint64]]:
    """A hash's low 30 bits choose its word, and its top 24 choose four bits in that word."""
    masks = np.zeros_like(hashes)
    for shift in 40, 46, 52, 58:
        masks |= np.uint64(1) << (hashes >> shift & 63)
    return (hashes & 2**30 - 1).astype(np.int32), masks
