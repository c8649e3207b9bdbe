"""Lets another thread copy indexed blocks out of the pool, without holding them."""

from __future__ import annotations

from dataclasses import dataclass

from warmkv.engine.kv.block import Block, Contents
from warmkv.engine.kv.token_chain import TokenChain


@dataclass(frozen=True, slots=True)
class BlockSnapshot:
    """Blocks `start` to `stop` of a chain. They may be evicted at any time.

    A block is never written while it is indexed, and gets a new `Contents` whenever it enters the
    index. So a copy is true if the snapshot is still intact afterwards.
    """

    chain: TokenChain
    start: int
    _blocks: list[Block]
    _contents: list[Contents | None]

    @classmethod
    def of(cls, chain: TokenChain, start: int, blocks: list[Block]) -> BlockSnapshot:
        return cls(chain, start, blocks, [block.contents for block in blocks])

    @property
    def stop(self) -> int:
        return self.start + len(self._blocks)

    @property
    def block_ids(self) -> list[int]:
        return [block.id for block in self._blocks]

    def part(self, start: int, stop: int) -> BlockSnapshot:
        within = slice(start - self.start, stop - self.start)
        return BlockSnapshot(self.chain, start, self._blocks[within], self._contents[within])

    def is_intact(self) -> bool:
        pairs = zip(self._blocks, self._contents, strict=True)
        return all(block.contents is contents for block, contents in pairs)
