"""The prefixes that were cached at one moment, from which transfers are planned."""

from array import array
from collections.abc import Iterator
from itertools import accumulate

from warmkv.engine.kv.block import Block
from warmkv.engine.kv.block_pool import BlockPool
from warmkv.engine.kv.token_chain import TokenChain

HOT_USES = 3  # holders, or branches, that make a prefix a shared one
MAX_PREFIXES = 1024


class CachedPrefixes:
    """A pool's prefixes, most valuable first: the widely shared, then the last to be evicted.

    Make it on the pool's thread, which is quick. Any thread may then read it. With `since`, it has
    only the prefixes that are new or have grown since then. With `ends`, the most recently used
    first, it has only those that end in one of these blocks.
    """

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        since: "CachedPrefixes | None",
        limit: int | None,
        ends: list[Block] | None = None,
    ) -> None:
        self._block_size = block_size
        self._contents = {block: block.contents for block in pool.index.values() if block.contents}
        if ends is None:
            ends = self._shared_then_leaves(pool)
        else:
            ends = sorted(ends, key=lambda it: max(it.holders, it.children) < HOT_USES)
        old = since._contents if since else {}
        self._ends = [it for it in ends if old.get(it) != it.contents][:limit]

    def _shared_then_leaves(self, pool: BlockPool) -> list[Block]:
        hot = [it for it in self._contents if it.holders >= HOT_USES or it.children >= HOT_USES]
        # A prefix that several requests hold is one prefix, which ends where they part.
        holders_past = {self._contents[block].parent: block.holders for block in hot}
        shared = [it for it in hot if it.children > 1 or holders_past.get(it) != it.holders]
        shared.sort(key=lambda block: max(block.holders, block.children), reverse=True)
        in_use = [it for it in self._contents if 0 < it.holders < HOT_USES]
        leaves = [block for block in (*in_use, *reversed([*pool.cached])) if not block.children]
        return shared + leaves

    def __iter__(self) -> Iterator[TokenChain]:
        for end in self._ends:
            blocks, classes = [], list[int]()
            link: Block | str = end
            while isinstance(link, Block):
                blocks.append(self._contents[link].tokens)
                classes.append(link.reuse_class)
                link = self._contents[link].parent
            # The pool has gone on since then, so a class may no longer be that block's.
            highest = accumulate(classes, max)
            ordered = bytes(highest)[::-1]
            tokens = array("i", b"".join(reversed(blocks)))
            yield TokenChain(tokens, self._block_size, link, ordered)
