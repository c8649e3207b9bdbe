"""A block of the KV pool, and a holder's claim on some.

A block is free, cached (indexed, with no holder) or in use. Indexed blocks form a tree, and whoever
holds a block holds its ancestors too.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from warmkv.engine.kv.token_chain import TokenChain


class Contents(NamedTuple):
    """What an indexed block holds. The hash finds it; the other fields prove it."""

    hash: int
    tokens: bytes
    parent: Block | str  # the block before it, or the namespace at the start of a chain


@dataclass(slots=True, eq=False)
class Block:
    id: int
    holders: int = 0
    children: int = 0  # indexed blocks whose parent this is
    contents: Contents | None = None  # set exactly while the block is in the index
    reuse_class: int = 0  # of a cached block: at least that of each child

    def lineage(self) -> Iterator[Block]:
        """This indexed block, then its ancestors."""
        link: Block | str = self
        while isinstance(link, Block) and link.contents:
            yield link
            link = link.contents.parent


@dataclass(slots=True, eq=False)
class Lease:
    """One holder's blocks, in order. The first `shared` are indexed and must not be written."""

    chain: TokenChain
    block_ids: array[int] = field(default_factory=lambda: array("i"))
    shared: int = 0

    @property
    def writable(self) -> int:
        """Up to which of its blocks a step may compute."""
        return len(self.block_ids)
