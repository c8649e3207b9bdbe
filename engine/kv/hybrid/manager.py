"""`KVCacheManager` for a model that cannot go on from KV alone.

Its full-attention layers' blocks are leased and indexed as ever. A hit also needs a snapshot at
its end: the sliding window before it, and the recurrent state there.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from warmkv.engine.kv.block import Block, Lease
from warmkv.engine.kv.eviction import EvictionPolicy, LeastRecentlyUsed
from warmkv.engine.kv.hybrid import sliding_window
from warmkv.engine.kv.hybrid.audit import audit_hybrid_pool
from warmkv.engine.kv.hybrid.chain import SnapshotChain
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.hybrid.lease import Attachment, HybridLease
from warmkv.engine.kv.hybrid.pool import HybridPool
from warmkv.engine.kv.manager import NO_PAUSE, KVCacheManager, NextBlock, Span
from warmkv.engine.kv.prefixes import HOT_USES, MAX_PREFIXES, CachedPrefixes
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.kv.view import BlockView


class StateCopier(Protocol):
    """The live states of running sequences. A copy follows the steps that have been launched."""

    @property
    def count(self) -> int: ...

    def save(self, slot: int, block_ids: Sequence[int]) -> None: ...

    def restore(self, slot: int, block_ids: Sequence[int]) -> None: ...


class SnapshotStats(NamedTuple):
    cached: int
    skipped: int  # that were wanted, but had no room
    missed_tokens: int  # whose KV was cached, but which were computed for want of a snapshot


class HybridCacheManager(KVCacheManager):
    """A snapshot never delays or preempts a request: it takes only blocks that nobody holds.

    While a sequence decodes, its state at the latest boundary lies in a loan from the pool. That
    becomes a snapshot when the sequence ends or is preempted.
    """

    layout: HybridLayout
    _pool: HybridPool

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        layout: HybridLayout,
        slots: StateCopier | None,
        *,
        caching: bool = True,
        eviction: Callable[[], EvictionPolicy] = LeastRecentlyUsed,
    ) -> None:
        """There are `slots` exactly if the layout has a state."""
        self.layout, self._slots = layout, slots
        super().__init__(num_blocks, block_size, caching=caching, eviction=eviction)
        self.longest_sequence = layout.longest_sequence(num_blocks) * block_size
        self.growth = 1 + layout.window_tables
        self._free_slots = list(reversed(range(slots.count if slots else 0)))
        self._skipped = self._missed_tokens = 0

    def _make_pool(self, eviction: EvictionPolicy) -> HybridPool:
        return HybridPool(self.num_blocks, eviction, self.layout)

    @property
    def snapshot_hashes(self) -> Collection[int]:
        return self._pool.snapshots.keys()

    def snapshot_stats(self) -> SnapshotStats:
        return SnapshotStats(len(self._pool.snapshots), self._skipped, self._missed_tokens)

    def hit(self, chain: TokenChain, max_blocks: int | None = None) -> int:
        return self._pool.resumable(self._pool.match(chain, max_blocks))

    def blocks_needed(self, tokens: int) -> int:
        return self.layout.sequence_blocks(super().blocks_needed(tokens))

    def admit(
        self, chain: TokenChain, *, reusable: int, keep_available: int, likely: Iterable[int] = ()
    ) -> Lease | None:
        pool, layout, size = self._pool, self.layout, self.block_size
        blocks = -(-len(chain.tokens) // size)
        if self._lacks_room(chain, blocks, reusable, keep_available):
            return None
        matched = pool.match(chain, reusable)
        hit = pool.resumable(matched)
        start = layout.window_start(hit)
        stop = min(blocks, start + layout.window + layout.lookahead)
        windows = [pool.windows[block] for block in matched[start:hit]]
        needed = blocks - sum(block.holders > 0 for block in matched[:hit])
        needed += (stop - start - sum(it.holders > 0 for it in windows)) * layout.window_tables
        if needed + keep_available > pool.available:
            return None

        # Where this prompt parts from the cached ones, more are likely to.
        wanted = [len(matched), *(tokens // size for tokens in likely)]
        last = (len(chain.tokens) - 1) // size
        lease = HybridLease(
            chain,
            array("i", [block.id for block in matched[:hit]]),
            shared=hit,
            window_start=start,
            window_stop=hit,
            slot=self._free_slots.pop() if self._slots else None,
            advanced=hit * size,
            saved_at=hit,
            written=hit,
            matched=len(matched),
            points=layout.snapshot_points(hit, last, wanted, len(matched)) if self.caching else [],
        )
        for block in matched[:hit]:
            pool.hold(block)
        for part in windows:
            pool.pin(part)
            lease.windows.append(part)
            lease.window_ids += part.block_ids
        if hit and layout.state:
            self._restore(lease, pool.states[matched[hit - 1]].block_ids)
        if hit:
            self._rank_found(lease, {pool.resumable(matched[: min(it, hit)]) for it in wanted})
        lease.block_ids += pool.take_ids(blocks - hit)
        sliding_window.extend(pool, lease, stop)
        self._missed_tokens += (len(matched) - hit) * size
        return lease

    def room_after_freeing(
        self, chain: TokenChain, reusable: int, leases: list[Lease]
    ) -> Iterator[int]:
        """It counts on no hit, since the snapshots of those leases may evict the one it needs."""
        rooms = super().room_after_freeing(chain, 0, leases)
        freed, ended = 0, Counter[Attachment]()
        for lease, room in zip(leases, rooms, strict=True):
            assert isinstance(lease, HybridLease)
            ended.update(lease.windows)
            still_held = sum(ended[part] < part.holders for part in lease.windows)
            freed += len(lease.window_ids) - still_held * self.layout.window_tables
            yield room + freed

    def grow(self, lease: Lease) -> bool:
        assert isinstance(lease, HybridLease)
        is_longer = lease.window_stop == len(lease.block_ids)
        if self.available < is_longer + self.layout.window_tables:
            return False
        lease.block_ids += self._pool.take_ids(is_longer)
        sliding_window.extend(self._pool, lease, lease.window_stop + 1)
        return True

    def next_pause(self, lease: Lease, start: int) -> int:
        assert isinstance(lease, HybridLease)
        if not (self.layout.state and self.caching):
            return NO_PAUSE
        boundary = start // self.block_size
        point = next((it for it in lease.points if it > boundary), None)
        if point is None:
            saved_at = max([lease.saved_at, *lease.points])
            point = max(boundary + 1, saved_at + self.layout.least_gain)
        return point * self.block_size

    def reach(self, lease: Lease, start: int, stop: int, keep_available: int) -> int:
        assert isinstance(lease, HybridLease)
        stop = min(stop, self.next_pause(lease, start))
        sliding_window.extend(self._pool, lease, -(-stop // self.block_size), keep_available)
        return min(stop, lease.writable * self.block_size)

    def begin_step(self, plan: Iterable[Span]) -> None:
        if not self.layout.state:
            return
        for chunk in plan:
            lease = chunk.lease
            assert isinstance(lease, HybridLease)
            if lease.advanced % self.block_size == 0 and self.caching:
                self._save(lease, lease.advanced // self.block_size)
            lease.replayed, lease.advanced = chunk.start - lease.advanced, chunk.stop

    def commit(self, lease: Lease, written_tokens: int) -> None:
        super().commit(lease, written_tokens)
        if isinstance(lease, HybridLease):
            lease.written = written_tokens // self.block_size
            sliding_window.share(self._pool, lease)
            self._keep_points(lease)
            sliding_window.slide(self._pool, lease, self.layout.window_start(lease.written))
            span = self.layout.window + self.layout.lookahead
            sliding_window.extend(self._pool, lease, lease.window_start + span)

    def next_to_commit(self, lease: Lease) -> NextBlock | None:
        """Or a block that is cached already, if `lease` is about to add its snapshot."""
        assert isinstance(lease, HybridLease)
        position = max(lease.shared, lease.matched)
        if lease.points and lease.points[0] <= position:
            return lease.points[0] - 1, lease.chain.hashes[lease.points[0] - 1]
        return self._new_block(lease.chain, position)

    def awaited_block(
        self, chain: TokenChain, reusable: int, underway: Iterable[NextBlock]
    ) -> NextBlock | None:
        block = super().awaited_block(chain, reusable, underway)
        has_more = block and any(map(self._pool.snapshots.get, chain.hashes[block[0] : reusable]))
        return None if has_more else block

    def trim(self, lease: Lease, blocks: int = 0, *, discard: bool = False) -> None:
        if isinstance(lease, HybridLease) and blocks:
            sliding_window.cut(self._pool, lease, blocks)
        elif isinstance(lease, HybridLease):
            self._end(lease, discard=discard)
        super().trim(lease, blocks, discard=discard)

    def prefixes(
        self, since: CachedPrefixes | None = None, limit: int | None = MAX_PREFIXES
    ) -> CachedPrefixes:
        """Only those that end in a snapshot."""
        ends = [self._pool.index[it] for it in reversed(self._pool.snapshots)]
        return CachedPrefixes(self._pool, self.block_size, since, limit, ends)

    def snapshot_chain(self, chain: TokenChain, boundary: int) -> SnapshotChain:
        return SnapshotChain(chain, boundary, self.layout.snapshot_blocks(boundary))

    def lacking_snapshot(self, chain: TokenChain) -> SnapshotChain | None:
        matched = self._pool.match(chain, None)
        is_lacking = self._pool.resumable(matched) < len(matched) == len(chain.hashes)
        return self.snapshot_chain(chain, len(matched)) if is_lacking else None

    def view_snapshot(self, chain: TokenChain, boundary: int) -> BlockView | None:
        matched = self._pool.match(chain, boundary)
        return (
            self._view_after(chain, boundary, matched[-1]) if 0 < boundary == len(matched) else None
        )

    def view_snapshots(self, lease: Lease) -> list[BlockView]:
        assert isinstance(lease, HybridLease)
        self._keep_latest(lease)
        views = (self._view_after(lease.chain, it, self._end_block(lease, it)) for it in lease.kept)
        return [view for view in views if view]

    def end_transfer(self, lease: Lease, *, written: bool = False) -> None:
        chain, pool, tables = lease.chain, self._pool, self.layout.window_tables
        if isinstance(chain, SnapshotChain) and written and self.caching:
            boundary = chain.boundary
            block_ids = lease.block_ids[boundary:]
            del lease.block_ids[boundary:]
            for block_id in lease.block_ids[self.layout.window_start(boundary) :]:
                pool.unpin(pool.attach(pool.windows, pool.blocks[block_id], block_ids[:tables]))
                del block_ids[:tables]
            end = self._end_block(lease, boundary)
            if self.layout.state:
                pool.unpin(pool.attach(pool.states, end, block_ids))
            pool.keep(end, chain.reuse_class(boundary))
        super().end_transfer(lease, written=written)

    def begin_load(self, lease: Lease, boundary: int) -> None:
        """Lend a sequence that has computed nothing yet the blocks for a stored snapshot."""
        assert isinstance(lease, HybridLease)
        pool, blocks = self._pool, self.layout.snapshot_blocks(boundary)
        lease.saved_at = 0  # this loan holds no state yet
        if pool.available - pool.lent_blocks >= blocks:
            pool.lend(lease, pool.take_ids(blocks))

    def load_into(self, lease: Lease, boundary: int) -> array[int] | None:
        """The blocks for that snapshot's whole chain, unless there is no room, or no longer."""
        loan = self._pool.loans.get(lease)
        return lease.block_ids[:boundary] + loan if loan else None

    def end_load(self, lease: Lease, boundary: int, *, written: bool) -> None:
        """If those were `written`, the sequence goes on from `boundary`."""
        assert isinstance(lease, HybridLease)
        pool, layout = self._pool, self.layout
        if not written:
            pool.give_back(pool.end_loan(lease))
            lease.saved_at = lease.written
            return
        sliding_window.slide(pool, lease, lease.window_stop)
        lease.window_start, lease.window_stop = layout.window_start(boundary), boundary
        loan, window_blocks = pool.end_loan(lease), layout.snapshot_blocks(boundary) - layout.state
        lease.window_ids = loan[:window_blocks]
        if layout.state:
            self._restore(lease, state := loan[window_blocks:])
            pool.lend(lease, state)
        lease.advanced, lease.saved_at = boundary * self.block_size, boundary
        later = (point for point in lease.points if point >= boundary + layout.least_gain)
        lease.points = [boundary, *later]
        self.commit(lease, lease.advanced)

    def note_stored(self, lease: Lease, boundary: int) -> None:
        """The store has its KV up to `boundary`, so there it parts from earlier prompts."""
        assert isinstance(lease, HybridLease)
        start, points = lease.advanced // self.block_size, lease.points
        if points and boundary > max(start, lease.matched):
            lease.stored = boundary
            lease.points = self.layout.snapshot_points(start, points[-1], points, boundary)

    def audit(self, running: Iterable[Lease], window: range | None = None) -> None:
        slots = range(self._slots.count if self._slots else 0)
        audit_hybrid_pool(self._pool, running, self.transfers, slots, self._free_slots, window)

    def _refresh(self, chain: TokenChain, blocks: list[Block]) -> None:
        end = chain.hashes[chain.boundary - 1 if isinstance(chain, SnapshotChain) else -1]
        if end in self._pool.snapshots:
            self._pool.keep(self._pool.index[end], 0)
        super()._refresh(chain, blocks)

    def _end_block(self, lease: Lease, boundary: int) -> Block:
        return self._pool.blocks[lease.block_ids[boundary - 1]]

    def _view_after(self, chain: TokenChain, boundary: int, end: Block) -> BlockView | None:
        if (parts := self._pool.parts(end)) is None:
            return None
        owners: list[Block] = [part for part in parts for _ in part.block_ids]
        block_ids = [block_id for part in parts for block_id in part.block_ids]
        return BlockView.of(self.snapshot_chain(chain, boundary), boundary, owners, block_ids)

    def _restore(self, lease: HybridLease, block_ids: array[int]) -> None:
        """Whatever writes to those blocks next is queued behind this, so nothing need hold them."""
        assert self._slots
        assert lease.slot is not None
        self._slots.restore(lease.slot, block_ids)

    def _save(self, lease: HybridLease, boundary: int) -> None:
        """Copy the state, which stands at `boundary`, if a snapshot may be wanted there."""
        pool, layout = self._pool, self.layout
        loan, room = pool.loans.get(lease), pool.available
        if not (is_wanted := boundary in lease.points[:1]):
            if lease.points or boundary < lease.saved_at + (1 if loan else layout.least_gain):
                return
            room -= pool.lent_blocks  # one loan is as good as another
        if not loan and room >= layout.state:
            loan = pool.lend(lease, pool.take_ids(layout.state))
        if loan:
            assert self._slots
            assert lease.slot is not None
            self._slots.save(lease.slot, loan)
        self._skipped += is_wanted and not loan
        lease.saved_at = boundary
        self._keep_points(lease)

    def _rank_found(self, lease: HybridLease, wanted: Iterable[int]) -> None:
        """A chat has no use for its earlier turns' snapshots, which would push out other chats'."""
        *passed, hit = lease.chain.hashes[: lease.shared]
        self._pool.demote(passed)
        for boundary in wanted:
            self._keep(lease, boundary)
        self._pool.count_uses(hit, 1)

    def _keep_points(self, lease: HybridLease) -> None:
        """A step that is planned ahead saves the state before the KV up to there is committed."""
        passed = min(lease.written, lease.saved_at) if self.layout.state else lease.written
        while lease.points and lease.points[0] <= passed:
            self._keep(lease, point := lease.points.pop(0))
            if point in (lease.matched, lease.stored):  # prompts part here, so it is shared
                self._pool.count_uses(lease.chain.hashes[point - 1], HOT_USES)

    def _keep_latest(self, lease: HybridLease) -> None:
        if self.layout.state and self.caching and lease.advanced == lease.written * self.block_size:
            self._save(lease, lease.written)
        self._keep(lease, lease.saved_at if self.layout.state else lease.written)

    def _keep(self, lease: HybridLease, boundary: int) -> None:
        pool = self._pool
        if not 0 < boundary <= lease.shared:
            return
        end = self._end_block(lease, boundary)
        if boundary == lease.saved_at and lease in pool.loans:
            pool.unpin(pool.attach(pool.states, end, pool.end_loan(lease)))
        if pool.keep(end, lease.chain.reuse_class(boundary - 1)) and boundary not in lease.kept:
            lease.kept.append(boundary)

    def _end(self, lease: HybridLease, *, discard: bool) -> None:
        pool = self._pool
        if not discard:
            self._keep_latest(lease)
        sliding_window.slide(pool, lease, lease.window_stop)
        pool.give_back(pool.end_loan(lease))
        if discard:  # it may have added a bad attachment to a block that others build on
            for block in map(pool.blocks.__getitem__, lease.block_ids[: lease.shared]):
                for part in (pool.windows.get(block), pool.states.get(block)):
                    if part and not part.holders:
                        pool.detach(part)
        # As recent as their blocks, and like those, the deepest is the first to go.
        for boundary in sorted(lease.kept, reverse=True):
            self._keep(lease, boundary)
        if lease.slot is not None:
            self._free_slots.append(lease.slot)
            lease.slot = None
