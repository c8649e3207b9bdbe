"""Loads for a hybrid model, whose stored KV is of use only up to a stored snapshot."""

from bisect import bisect_left
from dataclasses import dataclass

from warmkv.engine.kv.hybrid.chain import last_hash
from warmkv.engine.kv.hybrid.manager import HybridCacheManager
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.scheduler.sequence import Loaded, Sequence
from warmkv.engine.store.keeper import Keeper
from warmkv.engine.store.loader import KV, Load, Loader, Reader


@dataclass(slots=True, kw_only=True)
class _SnapshotLoad(Load[KV]):
    start: int  # the sequence's hit in the pool
    boundary: int  # of the snapshot; `start` if there is none to load
    has_begun: bool = False  # it has asked the pool for room

    @property
    def is_underway(self) -> bool:
        return self.has_begun or bool(self.reads)


class SnapshotLoader(Loader[KV]):
    """A load is all or nothing: the blocks up to the last stored snapshot, and then that."""

    _kv: HybridCacheManager

    def cancel(self, sequence: Sequence) -> None:
        load = self.loads.get(sequence)
        if isinstance(load, _SnapshotLoad) and load.has_begun and sequence.lease:
            self._kv.end_load(sequence.lease, load.boundary, written=False)
        super().cancel(sequence)

    def _begin(self, sequence: Sequence, start: int) -> _SnapshotLoad[KV]:
        chain, index = sequence.chain, self._catalog.index
        hashes, stored = chain.hashes, self._stored(sequence, start)
        ends = (at for at in range(stored, start, -1) if last_hash(hashes[at - 1]) in index)
        if boundary := next(ends, 0):
            chain = self._kv.snapshot_chain(chain, boundary)
            if all(it in index for it in chain.hashes[start:]):
                stop = len(chain.hashes)
                return _SnapshotLoad(chain, start, stop, start=start, boundary=boundary)
        return _SnapshotLoad(chain, start, start, start=start, boundary=start)

    def _stored(self, sequence: Sequence, start: int) -> int:
        """How far the store has its KV, with a snapshot or without."""
        index, stop = self._catalog.index, max(sequence.reusable_blocks, start)
        return bisect_left(sequence.chain.hashes, True, start, stop, key=lambda it: it not in index)

    def _fill(self, sequence: Sequence) -> Loaded:
        loaded = self._advance(sequence)
        if loaded.is_done:
            assert sequence.lease
            self._kv.note_stored(sequence.lease, self._stored(sequence, loaded.blocks))
        return loaded

    def _advance(self, sequence: Sequence) -> Loaded:
        lease, start = sequence.lease, sequence.computed // self._kv.block_size
        assert lease
        load = self.loads.get(sequence)
        # Pool and store may both have changed while it waited.
        if not (isinstance(load, _SnapshotLoad) and load.start == start and load.is_underway):
            self.cancel(sequence)
            load = self.loads[sequence] = self._begin(sequence, start)
        if not load.has_begun and self._pays(load):
            self._kv.begin_load(lease, load.boundary)
            load.has_begun = True
        block_ids = self._kv.load_into(lease, load.boundary) if load.has_begun else None
        is_going = block_ids is not None and self._place(load, block_ids)
        if is_going and load.position == load.stop:
            del self.loads[sequence]
            self._kv.end_load(lease, load.boundary, written=True)
            return Loaded(sequence, load.boundary, True)
        if is_done := not (is_going and self._pays(load)):
            self.cancel(sequence)
        return Loaded(sequence, start, is_done)

    def _pays(self, load: Load[KV]) -> bool:
        assert isinstance(load, _SnapshotLoad)
        position, size = load.position, self._kv.block_size
        if position == load.stop or load.chain.hashes[position] not in self._catalog.index:
            return False
        load_s = (load.stop - position) * self.reader.block_s
        return load_s < self._prefill.prefill_s(load.start * size, load.boundary * size)


def loader_for(
    kv: KVCacheManager, keeper: Keeper, reader: Reader[KV], prefill: Rates
) -> Loader[KV]:
    kind = SnapshotLoader if isinstance(kv, HybridCacheManager) else Loader
    return kind(kv, keeper, reader, prefill)
