"""The real store's rules over files that exist only by name. A write takes no time."""

from array import array
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from itertools import count

from warmkv.deployments.simulator.clock import Clock
from warmkv.deployments.simulator.settings import SimulationSettings
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.kv.view import BlockView
from warmkv.engine.store.catalog import Piece, Run
from warmkv.engine.store.keeper import SCAN_PERIOD_S, Keeper, StoreLimits
from warmkv.engine.store.loader import Loader
from warmkv.engine.store.store import Job, KVStore


class Folder:
    """Replicas that share it also share its keeper, and so know of each other's files at once."""

    def __init__(self, settings: SimulationSettings, clock: Clock, replicas: int = 1) -> None:
        self._block_bytes = settings.block_size * settings.kv_bytes_per_token
        quota_bytes = replicas * settings.store_blocks * self._block_bytes
        bytes_per_day = settings.kv_store_gb_per_day * 1e9
        limits = StoreLimits(quota_bytes, bytes_per_day, self._block_bytes)
        self.keeper = Keeper(self, limits, clock.time)
        self._settings, self._clock = settings, clock
        self._names = map(str, count())
        self._is_summary_due = False

    def open(self, kv: KVCacheManager, on_read: Callable[[], None]) -> KVStore:
        block_s = self._block_bytes / (self._settings.kv_store_gb_per_s * 1e9)
        reader = _Reader(self, self._clock, block_s, on_read)
        loader = Loader(kv, self.keeper, reader, self._settings.rates)
        return KVStore(kv, self.keeper, loader, self._run, self._clock.time)

    def names(self) -> Collection[str]:
        return self.keeper.catalog.runs.keys()

    def describe(self, name: str) -> Run | None:
        return self.keeper.catalog.runs.get(name)

    def write(self, blocks: BlockView, used_at: float) -> Run:
        hashes = array("Q", blocks.chain.hashes[blocks.start : blocks.stop])
        return Run(next(self._names), hashes, len(hashes) * self._block_bytes, used_at)

    def touch(self, run: Run) -> None:
        pass

    def remove(self, run: Run) -> None:
        pass

    def _run(self, job: Job) -> None:
        job()
        if not self._is_summary_due:
            self._is_summary_due = True
            self._clock.at(self._clock.now + SCAN_PERIOD_S, self._summarize)

    def _summarize(self) -> None:
        self._is_summary_due = False
        self.keeper.summarize()


class _Reader:
    """One replica's reads take turns at the full rate."""

    def __init__(
        self, folder: Folder, clock: Clock, block_s: float, on_read: Callable[[], None]
    ) -> None:
        self.block_s = self.expected_block_s = block_s
        self._folder, self._clock, self._on_read = folder, clock, on_read
        self._busy_until = 0.0

    def read(self, piece: Piece, chain: TokenChain) -> Future[Run | None]:
        future: Future[Run | None] = Future()

        def finish() -> None:
            if not future.cancelled():
                future.set_result(self._folder.describe(piece.run.name))
                self._on_read()

        took_s = len(piece.run.hashes) * self.block_s
        self._busy_until = max(self._busy_until, self._clock.now) + took_s
        self._clock.at(self._busy_until, finish)
        return future

    def place(self, kv: Run, first: int, block_ids: Sequence[int]) -> None:
        pass
