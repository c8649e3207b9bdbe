"""Lets another thread copy indexed blocks out of the pool, without holding them."""

from __future__ import annotations

from dataclasses import dataclass

from warmkv.engine.kv.block import Block, Contents
from warmkv.engine.kv.token_chain import TokenChain


@dataclass(frozen=True, slots=True)
class BlockView:
    """Blocks `start` to `stop` of a chain. They may be evicted at any time.

    A block is never written while it is indexed, and gets a new `Contents` whenever it enters the
    index. So a copy is true if the view is still intact afterwards.
    """

    chain: TokenChain
    start: int
    block_ids: list[int]
    _blocks: list[Block]  # for each: itself, or the attachment that it is part of
    _contents: list[Contents | None]

    @classmethod
    def of(
        cls, chain: TokenChain, start: int, blocks: list[Block], block_ids: list[int] | None = None
    ) -> BlockView:
        block_ids = block_ids or [block.id for block in blocks]
        return cls(chain, start, block_ids, blocks, [block.contents for block in blocks])

    @property
    def stop(self) -> int:
        return self.start + len(self._blocks)

    def part(self, start: int, stop: int) -> BlockView:
        within = slice(start - self.start, stop - self.start)
        lists = self.block_ids[within], self._blocks[within], self._contents[within]
        return BlockView(self.chain, start, *lists)

    def is_intact(self) -> bool:
        pairs = zip(self._blocks, self._contents, strict=True)
        return all(block.contents is contents for block, contents in pairs)
