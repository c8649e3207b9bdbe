"""The order in which cached blocks are given up."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain
from typing import Literal, Protocol

import numpy as np

from warmkv.engine.kv.block import Block
from warmkv.engine.kv.reuse import AGE_LIMITS_S, AGES, CLASSES, NO_DENSITIES, Densities


class EvictionPolicy(Collection[Block], Protocol):
    """Holds the cached blocks. It iterates over them in the order in which it would evict them.

    A block is added after all of its children, and must be evicted after them too.
    """

    def add(self, block: Block) -> None:
        """Its last holder has let it go."""

    def remove(self, block: Block) -> None:
        """It has a holder again."""

    def evict(self) -> Block: ...

    def learn(self, densities: Densities) -> None:
        """Take the latest estimate of what blocks are worth."""


class LeastRecentlyUsed(OrderedDict[Block, None]):
    def add(self, block: Block) -> None:
        self[block] = None

    def remove(self, block: Block) -> None:
        del self[block]

    def evict(self) -> Block:
        return self.popitem(last=False)[0]

    def learn(self, densities: Densities) -> None:
        pass


class LowestHitDensity:
    """Evicts the block that is worth least. Among equals, it is `LeastRecentlyUsed`.

    Worth falls with age, so only the oldest block of each class is a candidate.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._densities = NO_DENSITIES
        # By class, oldest first: each block's place in the order of arrival, and its time.
        self._queues = [OrderedDict[Block, tuple[int, float]]() for _ in range(CLASSES)]
        self._added = self._size = 0

    def __len__(self) -> int:
        return self._size

    def __contains__(self, block: object) -> bool:
        return isinstance(block, Block) and block in self._queues[block.reuse_class]

    def __iter__(self) -> Iterator[Block]:
        blocks = list(chain(*self._queues))
        entries = chain.from_iterable(chain(*(queue.values() for queue in self._queues)))
        places, times = np.fromiter(entries, float, 2 * len(blocks)).reshape(-1, 2).T
        rows = np.repeat(np.arange(CLASSES) * AGES, list(map(len, self._queues)))
        ages = np.searchsorted(AGE_LIMITS_S, self._clock() - times, "right")
        worths = np.frombuffer(self._densities, np.uint8)[rows + ages]
        return map(blocks.__getitem__, np.lexsort((places, worths)).tolist())

    def add(self, block: Block) -> None:
        self._added += 1
        self._size += 1
        self._queues[block.reuse_class][block] = self._added, self._clock()

    def remove(self, block: Block) -> None:
        self._size -= 1
        del self._queues[block.reuse_class][block]

    def evict(self) -> Block:
        now, candidates = self._clock(), []
        for queue in filter(None, self._queues):
            block = next(iter(queue))
            place, added_at = queue[block]
            age = bisect_right(AGE_LIMITS_S, now - added_at)
            candidates.append((self._densities[block.reuse_class * AGES + age], place, block))
        self.remove(block := min(candidates)[2])
        return block

    def learn(self, densities: Densities) -> None:
        self._densities = densities


def eviction_policy(
    setting: Literal["learned", "lru"], clock: Callable[[], float]
) -> Callable[[], EvictionPolicy]:
    return partial(LowestHitDensity, clock) if setting == "learned" else LeastRecentlyUsed
