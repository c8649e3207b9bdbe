"""Outside the pool, a snapshot is a run of ordinary blocks that continues its prefix's chain."""

from array import array
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from warmkv.engine.kv.token_chain import TokenChain

NO_TOKEN = -1  # it fills a snapshot's blocks

# Such a block's hash is that of its prefix, but the low bits count up to `_LAST`. So whoever has
# only hashes can tell which prefixes have a snapshot's last block.
_COUNTER, _LAST = 2**24 - 1, 0xD1CE5A


class SnapshotChain(TokenChain):
    """The first `boundary` blocks of `chain`, and then the `blocks` of their snapshot."""

    def __init__(self, chain: TokenChain, boundary: int, blocks: int) -> None:
        super().__init__((), chain.block_size, chain.namespace, chain.classes)
        self.boundary = boundary
        self.tokens = chain.tokens[: boundary * chain.block_size]
        self.tokens += array("i", [NO_TOKEN]) * (blocks * chain.block_size)
        last = last_hash(chain.hashes[boundary - 1])
        self.hashes = [*chain.hashes[:boundary], *range(last + 1 - blocks, last + 1)]

    def prefix(self, tokens: int) -> TokenChain:
        """A snapshot cannot be cut."""
        return self if tokens > self.boundary * self.block_size else super().prefix(tokens)

    def reuse_class(self, index: int) -> int:
        return super().reuse_class(min(index, self.boundary - 1))


def last_hash(prefix_hash: int) -> int:
    """Of the last block of a prefix's snapshot."""
    return prefix_hash & ~_COUNTER | _LAST


def last_hashes(hashes: Collection[int]) -> NDArray[np.uint64]:
    """Those of `hashes` that end a snapshot. Their upper halves are their prefixes'."""
    found = np.fromiter(hashes, np.uint64, len(hashes))
    ends: NDArray[np.uint64] = found[found & _COUNTER == _LAST]
    return ends
