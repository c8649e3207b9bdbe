"""The store as a scheduler sees it. Everything here runs on the engine's thread, and is quick."""

import operator
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from warmkv.engine.kv.block import Lease
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.sequence import Loaded, Sequence
from warmkv.engine.store.keeper import BLOCK_AGE_S, Keeper
from warmkv.engine.store.loader import Loader

Job = Callable[[], object]

FLUSH_DEADLINE_S = 30.0


@dataclass(slots=True)
class _Offered:
    blocks: int  # how many of a running sequence's the keeper has been told of
    started_at: float


class KVStore:
    """`submit` has the keeper's thread run a job, in order. It may drop one."""

    def __init__(
        self,
        kv: KVCacheManager,
        keeper: Keeper,
        loader: Loader[Any],
        submit: Callable[[Job], object],
        clock: Callable[[], float],
    ) -> None:
        self.keeper, self.loader = keeper, loader
        self._kv, self._submit, self._clock = kv, submit, clock
        self._offered: dict[Sequence, _Offered] = {}

    def exchange(
        self, running: Mapping[Sequence, Lease], waiting: Iterable[Sequence]
    ) -> list[Loaded]:
        run_blocks = self.keeper.limits.run_blocks
        for sequence, lease in running.items():
            if (offered := self._offered.get(sequence)) is None:
                offered = self._offered[sequence] = _Offered(0, self._clock())
            # Blocks that are still held are safe from eviction, so whole runs go at once.
            if whole := (lease.shared - offered.blocks) // run_blocks * run_blocks:
                view = self._kv.view(lease, offered.blocks, offered.blocks + whole)
                self._submit(partial(self.keeper.save, view, offered.started_at))
                offered.blocks += whole
        return self.loader.advance([it for it in running if it.is_loading], waiting)

    def release(self, sequence: Sequence, *, discard: bool = False) -> None:
        self.loader.cancel(sequence)
        self._offered.pop(sequence, None)
        if (lease := sequence.lease) and lease.shared:
            used_at = self._clock()
            for view in [self._kv.view(lease, 0, lease.shared), *self._kv.view_snapshots(lease)]:
                if discard:
                    hashes = view.chain.hashes[view.start : view.stop]
                    self._submit(partial(self.keeper.discard, hashes))
                else:
                    self._submit(partial(self.keeper.save, view, used_at))

    def wait(self, timeout_s: float) -> None:
        wait(self.loader.next_reads(), timeout_s, FIRST_COMPLETED)

    def flush(self, attempt: Callable[[Job], object] = operator.call) -> None:
        """Write all of the pool that is not stored yet, best first, whatever the budget.

        Unlike the rest, this is a job for the keeper's thread. The engine must have stopped.
        """
        used_at = self._clock()
        for chain in self._kv.prefixes(limit=None):
            snapshot = self._kv.view_snapshot(chain, len(chain.hashes))
            for view in filter(None, [self._kv.view_cached(chain), snapshot]):
                attempt(partial(self.keeper.save, view, used_at, is_exempt=True))
            used_at -= len(chain.hashes) * BLOCK_AGE_S
