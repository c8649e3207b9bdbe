"""The order in which cached blocks are given up."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Protocol

from warmkv.engine.kv.block import Block


class EvictionPolicy(Collection[Block], Protocol):
    """Holds the cached blocks. It iterates over them in the order in which it would evict them.

    A block is added after all of its children, and must be evicted after them too.
    """

    def add(self, block: Block) -> None:
        """Its last holder has let it go."""

    def remove(self, block: Block) -> None:
        """It has a holder again."""

    def evict(self) -> Block: ...


class LeastRecentlyUsed(OrderedDict[Block, None]):
    def add(self, block: Block) -> None:
        self[block] = None

    def remove(self, block: Block) -> None:
        del self[block]

    def evict(self) -> Block:
        return self.popitem(last=False)[0]
