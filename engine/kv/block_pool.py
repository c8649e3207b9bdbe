"""The KV pool's bookkeeping: who holds each block, and which prefix it caches.

A block is free, cached (indexed, with no holder) or in use. Holders see only a `Lease`, so no
reference count changes outside this file.

Indexed blocks form a tree. Whoever holds a block holds its ancestors too, and leases are released
tail first, so the least recently used block is always a leaf and eviction orphans nothing.
"""

from __future__ import annotations

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from warmkv.engine.kv.token_chain import TokenChain


class Contents(NamedTuple):
    """What an indexed block holds. The hash finds it; the other fields prove it."""

    hash: int
    tokens: bytes
    parent: Block | str  # the block before it, or the salt at the start of a chain


@dataclass(slots=True, eq=False)
class Block:
    id: int
    holders: int = 0
    children: int = 0  # indexed blocks whose parent this is
    contents: Contents | None = None  # set exactly while the block is in the index


@dataclass(slots=True, eq=False)
class Lease:
    """One holder's blocks, in order. The first `shared` are indexed and must not be written."""

    chain: TokenChain
    block_ids: array[int] = field(default_factory=lambda: array("i"))
    shared: int = 0


NextBlock = tuple[int, int]  # a position in a chain, and the hash there


class BlockCounts(NamedTuple):
    free: int
    cached: int
    in_use: int


class BlockPool:
    """Taking, returning and evicting a block are O(1). Only the audit reads the fields."""

    def __init__(self, num_blocks: int, block_size: int, *, caching: bool = True) -> None:
        self.block_size = block_size
        self.caching = caching
        self.blocks = [Block(block_id) for block_id in range(num_blocks)]
        # A stack, so that memory which was never needed is never touched.
        self.free = self.blocks[::-1]
        self.cached: OrderedDict[Block, None] = OrderedDict()  # least recently used first
        self.index: dict[int, Block] = {}
        self.evictions = 0

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def counts(self) -> BlockCounts:
        return BlockCounts(len(self.free), len(self.cached), len(self.blocks) - self.available)

    def match(self, chain: TokenChain, max_blocks: int) -> list[Block]:
        """The longest indexed prefix of `chain`. Changes nothing."""
        matched: list[Block] = []
        parent: Block | str = chain.salt
        for position, block_hash in enumerate(chain.hashes[:max_blocks]):
            block = self.index.get(block_hash)
            if block is None or block.contents != (block_hash, chain.block_bytes(position), parent):
                break
            matched.append(block)
            parent = block
        return matched

    def acquire(
        self, chain: TokenChain, *, blocks: int, reusable: int, keep_available: int = 0
    ) -> Lease | None:
        """Lease `blocks` blocks, of which up to `reusable` may come from the index.

        All or nothing: when that would leave under `keep_available` blocks, nothing changes.
        """
        reusable = min(reusable, blocks)
        # Only blocks that others hold already can be had without making fewer available.
        shortfall = blocks + keep_available - self.available
        if shortfall > reusable or (shortfall > 0 and not self._is_held(chain, shortfall)):
            return None
        matched = self.match(chain, reusable)
        for block in matched:
            self._hold(block)
        lease = Lease(chain, array("i", [block.id for block in matched]), shared=len(matched))
        lease.block_ids.extend(self._take().id for _ in range(blocks - len(matched)))
        return lease

    def room_after_releases(
        self, chain: TokenChain, reusable: int, leases: list[Lease], *, needed: int
    ) -> Iterator[int]:
        """How many blocks `chain` could have after each of `leases` had ended, in order.

        Changes nothing. Yields nothing where a quick count shows that `needed` are out of reach.
        """
        matched = {block.id for block in self.match(chain, reusable) if block.holders}
        room, ended = self.available + len(matched), Counter[int]()
        if room + sum(len(lease.block_ids) for lease in leases) < needed:
            return
        for lease in leases:
            ended.update(lease.block_ids)
            own = (it for it in lease.block_ids if ended[it] == self.blocks[it].holders)
            room += sum(block_id not in matched for block_id in own)
            yield room

    def grow(self, lease: Lease) -> bool:
        """Add one block to `lease`, if there is one."""
        if not self.available:
            return False
        lease.block_ids.append(self._take().id)
        return True

    def publish(self, lease: Lease, written_tokens: int) -> None:
        """Index the whole blocks among the first `written_tokens`, whose KV is now written."""
        chain, block_ids = lease.chain, lease.block_ids
        while self.caching and lease.shared < written_tokens // self.block_size:
            position = lease.shared
            parent = self.blocks[block_ids[position - 1]] if position else chain.salt
            contents = Contents(chain.hashes[position], chain.block_bytes(position), parent)
            own, twin = self.blocks[block_ids[position]], self.index.get(contents.hash)
            if twin is None:
                self._index(own, contents)
            elif twin.contents == contents:
                # Keeping one copy keeps the index a tree, and frees a block.
                self._hold(twin)
                self._drop(own)
                block_ids[position] = twin.id
            else:
                return  # a hash collision: this block and those after it stay private
            lease.shared += 1

    def next_to_publish(self, lease: Lease) -> NextBlock | None:
        """A new block whose tokens `lease` knows, but has yet to publish."""
        position, hashes = lease.shared, lease.chain.hashes
        if position < len(hashes) and self.caching and hashes[position] not in self.index:
            return position, hashes[position]
        return None

    def release(self, lease: Lease, *, discard: bool = False) -> None:
        """End a lease. With `discard`, also forget those of its blocks that nobody builds on."""
        while lease.block_ids:
            block = self.blocks[lease.block_ids.pop()]
            if discard and block.holders == 1 and block.children == 0:
                self._unindex(block)
            self._drop(block)
        lease.shared = 0

    def _is_held(self, chain: TokenChain, blocks: int) -> bool:
        """Whether `chain`'s first `blocks` are in use. A refusal, asked for each step, is O(1)."""
        last = self.index.get(chain.hashes[blocks - 1])
        return last is not None and last.holders > 0 and len(self.match(chain, blocks)) == blocks

    def _take(self) -> Block:
        if self.free:
            block = self.free.pop()
        else:
            block, _ = self.cached.popitem(last=False)
            self._unindex(block)
            self.evictions += 1
        block.holders = 1
        return block

    def _hold(self, block: Block) -> None:
        if block.holders == 0:
            del self.cached[block]
        block.holders += 1

    def _drop(self, block: Block) -> None:
        block.holders -= 1
        if block.holders == 0:
            if block.contents:
                self.cached[block] = None
            else:
                self.free.append(block)

    def _index(self, block: Block, contents: Contents) -> None:
        block.contents = contents
        self.index[contents.hash] = block
        if isinstance(contents.parent, Block):
            contents.parent.children += 1

    def _unindex(self, block: Block) -> None:
        if contents := block.contents:
            block.contents = None
            del self.index[contents.hash]
            if isinstance(contents.parent, Block):
                contents.parent.children -= 1
