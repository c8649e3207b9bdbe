"""Reference counts, the free list and the prefix index. Every change is O(1)."""

from collections.abc import Callable, Iterator

from warmkv.engine.kv.block import Block, Contents
from warmkv.engine.kv.eviction import EvictionPolicy
from warmkv.engine.kv.token_chain import TokenChain

Listener = Callable[[int, bool], None]  # takes a block's hash, and whether the index now has it


class BlockPool:
    """A part of `KVCacheManager`. Nothing outside this package uses it."""

    def __init__(self, num_blocks: int, eviction: EvictionPolicy) -> None:
        self.blocks = [Block(block_id) for block_id in range(num_blocks)]
        # A stack, so that memory which was never needed is never touched.
        self.free = self.blocks[::-1]
        self.cached = eviction
        self.index: dict[int, Block] = {}
        self.listeners: list[Listener] = []
        self.evictions = 0

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    @property
    def num_cached(self) -> int:
        return len(self.cached)

    def cached_blocks(self) -> Iterator[Block]:
        """In the order of eviction."""
        return iter(self.cached)

    def match(self, chain: TokenChain, max_blocks: int | None) -> list[Block]:
        """The longest indexed prefix of `chain`. Changes nothing."""
        matched: list[Block] = []
        parent: Block | str = chain.namespace
        for position, block_hash in enumerate(chain.hashes[:max_blocks]):
            block = self.index.get(block_hash)
            if block is None or block.contents != (block_hash, chain.block_bytes(position), parent):
                break
            matched.append(block)
            parent = block
        return matched

    def take(self) -> Block:
        """An empty block, with one holder."""
        if self.free:
            block = self.free.pop()
        else:
            self.forget(block := self.cached.evict())
            self.evictions += 1
        block.holders = 1
        return block

    def hold(self, block: Block) -> None:
        if block.holders == 0:
            self.cached.remove(block)
        block.holders += 1

    def drop(self, block: Block) -> None:
        block.holders -= 1
        if block.holders == 0:
            if block.contents:
                self.cached.add(block)
            else:
                self.free.append(block)

    def remember(self, block: Block, contents: Contents) -> None:
        block.contents = contents
        self.index[contents.hash] = block
        if isinstance(contents.parent, Block):
            contents.parent.children += 1
        for listener in self.listeners:
            listener(contents.hash, True)

    def forget(self, block: Block) -> None:
        if contents := block.contents:
            block.contents, block.reuse_class = None, 0
            del self.index[contents.hash]
            if isinstance(contents.parent, Block):
                contents.parent.children -= 1
            for listener in self.listeners:
                listener(contents.hash, False)
