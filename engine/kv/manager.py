"""The one door to the KV cache. Holders see only a `Lease`, and never a reference count."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView
from itertools import takewhile
from typing import NamedTuple, Protocol

from warmkv.engine.kv.audit import audit_pool
from warmkv.engine.kv.block import Block, Contents, Lease
from warmkv.engine.kv.block_pool import BlockPool, Listener
from warmkv.engine.kv.eviction import EvictionPolicy, LeastRecentlyUsed
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.prefixes import MAX_PREFIXES, CachedPrefixes
from warmkv.engine.kv.reuse import Densities
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.kv.view import BlockView

NextBlock = tuple[int, int]  # a position in a chain, and the hash there

NO_PAUSE = 2**31


class Span(Protocol):
    """The tokens of one sequence that a step computes."""

    lease: Lease
    start: int
    stop: int


class CacheStats(NamedTuple):
    """In blocks. The first three make up the pool."""

    free: int
    cached: int
    in_use: int
    evicted: int


class KVCacheManager:
    """It belongs to the scheduler's thread. Others may read `stats`.

    This one serves models that can go on from any block. `HybridCacheManager` serves the rest.
    """

    layout: HybridLayout | None = None

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        *,
        caching: bool = True,
        eviction: Callable[[], EvictionPolicy] = LeastRecentlyUsed,
    ) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.num_tokens = num_blocks * block_size
        self.longest_sequence = self.num_tokens
        self.growth = 1  # the blocks that `grow` takes
        self.caching = caching
        self.transfers: set[Lease] = set()  # blocks that are being copied in or out
        self._pool = self._make_pool(eviction())

    def _make_pool(self, eviction: EvictionPolicy) -> BlockPool:
        return BlockPool(self.num_blocks, eviction)

    @property
    def available(self) -> int:
        """The blocks that nobody holds."""
        return self._pool.available

    @property
    def hashes(self) -> KeysView[int]:
        """A live view of the indexed blocks."""
        return self._pool.index.keys()

    @property
    def snapshot_hashes(self) -> Collection[int]:
        """A live view of those after which a hit can end."""
        return self.hashes

    def stats(self) -> CacheStats:
        free = len(self._pool.free)
        cached = max(self.available - free, 0)
        return CacheStats(free, cached, self.num_blocks - free - cached, self._pool.evictions)

    def subscribe(self, listener: Listener) -> None:
        """Have `listener` told of each block that enters or leaves the index. It must be quick."""
        self._pool.listeners.append(listener)

    def learn(self, densities: Densities) -> None:
        """Pass a history's latest estimate on to the eviction policy."""
        self._pool.cached.learn(densities)

    def prefixes(
        self, since: CachedPrefixes | None = None, limit: int | None = MAX_PREFIXES
    ) -> CachedPrefixes:
        return CachedPrefixes(self._pool, self.block_size, since, limit)

    def view(self, lease: Lease, start: int, stop: int) -> BlockView:
        """Of shared blocks of `lease`. Changes nothing."""
        blocks = self._pool.blocks
        return BlockView.of(lease.chain, start, [blocks[it] for it in lease.block_ids[start:stop]])

    def view_cached(self, chain: TokenChain) -> BlockView:
        """Of the leading blocks of `chain` that are here. Changes nothing."""
        return BlockView.of(chain, 0, self._pool.match(chain, None))

    def view_snapshot(self, chain: TokenChain, boundary: int) -> BlockView | None:
        """Of the snapshot after `boundary` blocks of `chain`, if there is one. Changes nothing."""
        return None

    def view_snapshots(self, lease: Lease) -> list[BlockView]:
        """Of those that a lease which is about to end has left or used."""
        return []

    def lacking_snapshot(self, chain: TokenChain) -> TokenChain | None:
        """What has to be imported after the blocks of `chain`, before they can be a hit."""
        return None

    def match(self, chain: TokenChain, max_blocks: int | None = None) -> int:
        """How many leading blocks of `chain` are here. Changes nothing."""
        return len(self._pool.match(chain, max_blocks))

    def hit(self, chain: TokenChain, max_blocks: int | None = None) -> int:
        """After how many of those a sequence could go on. Changes nothing."""
        return self.match(chain, max_blocks)

    def blocks_needed(self, tokens: int) -> int:
        """The most that `admit` takes."""
        return -(-tokens // self.block_size)

    def admit(
        self, chain: TokenChain, *, reusable: int, keep_available: int, likely: Iterable[int] = ()
    ) -> Lease | None:
        """`allocate` for a sequence: all that it needs to compute its known tokens.

        Later prompts are `likely` to share so many of those.
        """
        blocks = self.blocks_needed(len(chain.tokens))
        return self.allocate(chain, blocks=blocks, reusable=reusable, keep_available=keep_available)

    def allocate(
        self, chain: TokenChain, *, blocks: int, reusable: int, keep_available: int = 0
    ) -> Lease | None:
        """Lease `blocks` blocks, of which up to `reusable` may come from the index.

        All or nothing: when that would leave under `keep_available` blocks, nothing changes.
        """
        pool, reusable = self._pool, min(reusable, blocks)
        if self._lacks_room(chain, blocks, reusable, keep_available):
            return None
        matched = pool.match(chain, reusable)
        for block in matched:
            pool.hold(block)
        lease = Lease(chain, array("i", [block.id for block in matched]), shared=len(matched))
        lease.block_ids.extend(pool.take().id for _ in range(blocks - len(matched)))
        return lease

    def room_after_freeing(
        self, chain: TokenChain, reusable: int, leases: list[Lease]
    ) -> Iterator[int]:
        """How many blocks `chain` could have after each of `leases` had ended. Changes nothing."""
        pool = self._pool
        matched = {block.id for block in pool.match(chain, reusable) if block.holders}
        room, ended = pool.available + len(matched), Counter[int]()
        for lease in leases:
            holders = 1
            # A block's holders hold its parent too, so this stops at the first that stays in use.
            for block_id in reversed(lease.block_ids):
                ended[block_id] += holders
                if ended[block_id] < (holders := pool.blocks[block_id].holders):
                    break
                room += block_id not in matched
            yield room

    def grow(self, lease: Lease) -> bool:
        """Make one more block of `lease` writable, if there is room."""
        if not self.available:
            return False
        lease.block_ids.append(self._pool.take().id)
        return True

    def next_pause(self, lease: Lease, start: int) -> int:
        """The next length after `start` at which a chunk must end, and not in a draft token."""
        return NO_PAUSE

    def reach(self, lease: Lease, start: int, stop: int, keep_available: int) -> int:
        """How far towards `stop` a chunk of known tokens can go. Its first must be writable."""
        return stop

    def begin_step(self, plan: Iterable[Span]) -> None:
        """These chunks, before any drafts, are about to be launched."""

    def commit(self, lease: Lease, written_tokens: int) -> None:
        """Index the whole blocks among the first `written_tokens`, whose KV is now written."""
        pool, chain, block_ids = self._pool, lease.chain, lease.block_ids
        while self.caching and lease.shared < written_tokens // self.block_size:
            position = lease.shared
            parent = pool.blocks[block_ids[position - 1]] if position else chain.namespace
            contents = Contents(chain.hashes[position], chain.block_bytes(position), parent)
            own, twin = pool.blocks[block_ids[position]], pool.index.get(contents.hash)
            if twin is None:
                pool.remember(own, contents)
            elif twin.contents == contents:
                # Keeping one copy keeps the index a tree, and frees a block.
                pool.hold(twin)
                pool.drop(own)
                block_ids[position] = twin.id
            else:
                return  # a hash collision: this block and those after it stay private
            lease.shared += 1

    def next_to_commit(self, lease: Lease) -> NextBlock | None:
        """A new block whose tokens `lease` knows, but has yet to commit."""
        return self._new_block(lease.chain, lease.shared)

    def awaited_block(
        self, chain: TokenChain, reusable: int, underway: Iterable[NextBlock]
    ) -> NextBlock | None:
        """One of those that would make the hit of `chain` longer."""
        hashes = chain.hashes
        return next(((at, it) for at, it in underway if at < reusable and hashes[at] == it), None)

    def trim(self, lease: Lease, blocks: int = 0, *, discard: bool = False) -> None:
        """Give back all but the first `blocks`, tail first. Trimming to none ends a lease.

        With `discard`, also forget those of them that nobody builds on.
        """
        pool = self._pool
        while len(lease.block_ids) > blocks:
            block = pool.blocks[lease.block_ids.pop()]
            if discard and block.holders == 1 and block.children == 0:
                pool.forget(block)
            if block.contents:
                reuse_class = lease.chain.reuse_class(len(lease.block_ids))
                block.reuse_class = max(block.reuse_class, reuse_class)
            pool.drop(block)
        lease.shared = min(lease.shared, blocks)

    def begin_export(self, chain: TokenChain) -> Lease:
        """Pin the cached prefix of `chain`, which may be empty, so that it can be copied out."""
        blocks = self.match(chain)
        lease = self.allocate(chain, blocks=blocks, reusable=blocks)
        assert lease is not None, "blocks that are already there need no room"
        self.transfers.add(lease)
        return lease

    def begin_import(self, chain: TokenChain, start: int, keep_available: int) -> Lease | None:
        """Lease the whole blocks of `chain`. The caller writes the unshared ones.

        It has those from `start` on. Without the ones before, or without room, nothing changes.
        """
        if self.match(chain, start) < start:
            return None
        blocks = len(chain.hashes)
        lease = self.allocate(chain, blocks=blocks, reusable=blocks, keep_available=keep_available)
        if lease is not None:
            self.transfers.add(lease)
        return lease

    def end_transfer(self, lease: Lease, *, written: bool = False) -> None:
        """Give back a transfer's blocks, and cache those of an import that was `written`.

        The copy must be over: from here on the blocks may be another request's.
        """
        self.transfers.remove(lease)
        if written:
            self.commit(lease, len(lease.block_ids) * self.block_size)
        self.trim(lease)

    def refresh(self, chains: Iterable[TokenChain]) -> None:
        """Count what is here of `chains` as just used, the first of them most recently.

        Transfers move the hottest prefix first, which would otherwise leave it the oldest.
        """
        pool = self._pool
        seen, ranked = set[Block](), []
        for chain in chains:
            if held := bisect_left(chain.hashes, True, key=lambda it: it not in pool.index):
                end = pool.index[chain.hashes[held - 1]]
                seen.update(new := list(takewhile(lambda it: it not in seen, end.lineage())))
                ranked.append((chain, new))
        for chain, blocks in reversed(ranked):
            self._refresh(chain, blocks)

    def forget(self, is_meant: Callable[[str], bool]) -> bool:
        """Free the cached blocks of some namespaces. False if others of theirs are in use."""
        pool, meant = self._pool, set[Block]()
        for block in pool.index.values():  # a parent entered it before its children
            assert block.contents
            parent = block.contents.parent
            if is_meant(parent) if isinstance(parent, str) else parent in meant:
                meant.add(block)
        for block in [it for it in reversed(pool.index.values()) if it in meant and not it.holders]:
            pool.hold(block)
            pool.forget(block)
            pool.drop(block)
            meant.remove(block)
        return not meant

    def audit(self, running: Iterable[Lease], window: range | None = None) -> None:
        """Raise `AuditError` unless the pool is as `running` and the transfers imply."""
        audit_pool(self._pool, [*running, *self.transfers], window)

    def _refresh(self, chain: TokenChain, blocks: list[Block]) -> None:
        """`blocks` are those of `chain` that no hotter one has, children before their parents."""
        for block in blocks:
            self._pool.hold(block)
            self._pool.drop(block)

    def _new_block(self, chain: TokenChain, position: int) -> NextBlock | None:
        hashes = chain.hashes
        if position < len(hashes) and self.caching and hashes[position] not in self._pool.index:
            return position, hashes[position]
        return None

    def _lacks_room(
        self, chain: TokenChain, blocks: int, reusable: int, keep_available: int
    ) -> bool:
        # Only blocks that others hold already can be had without making fewer available.
        shortfall = blocks + keep_available - self._pool.available
        return shortfall > reusable or (shortfall > 0 and not self._is_held(chain, shortfall))

    def _is_held(self, chain: TokenChain, blocks: int) -> bool:
        """Whether `chain`'s first `blocks` are in use. As a rule, a no takes one lookup."""
        last = self._pool.index.get(chain.hashes[blocks - 1])
        return last is not None and last.holders > 0 and self.match(chain, blocks) == blocks
