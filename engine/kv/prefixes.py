"""A snapshot of the cached prefixes, from which transfers are planned."""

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
    only the prefixes that are new or have grown since then.
    """

    def __init__(
        self, pool: BlockPool, block_size: int, since: "CachedPrefixes | None", limit: int | None
    ) -> None:
        self._block_size = block_size
        self._contents = {block: block.contents for block in pool.index.values() if block.contents}
        hot = [it for it in self._contents if it.holders >= HOT_USES or it.children >= HOT_USES]
        # A prefix that several requests hold is one prefix, which ends where they part.
        holders_past = {self._contents[block].parent: block.holders for block in hot}
        shared = [it for it in hot if it.children > 1 or holders_past.get(it) != it.holders]
        shared.sort(key=lambda block: max(block.holders, block.children), reverse=True)
        in_use = [it for it in self._contents if 0 < it.holders < HOT_USES]
        leaves = [block for block in (*in_use, *reversed([*pool.cached])) if not block.children]
        old = since._contents if since else {}
        new = [it for it in shared + leaves if old.get(it) != it.contents]
        self._ends = new[:limit]

    def __iter__(self) -> Iterator[TokenChain]:
        for end in self._ends:
            blocks, classes = [], list[int]()
            link: Block | str = end
            while isinstance(link, Block):
                blocks.append(self._contents[link].tokens)
                classes.append(link.reuse_class)
                link = self._contents[link].parent
            # The pool has gone on since the snapshot, so a class may no longer be that block's.
            highest = accumulate(classes, max)
            ordered = bytes(highest)[::-1]
            tokens = array("i", b"".join(reversed(blocks)))
            yield TokenChain(tokens, self._block_size, link, ordered)
