"""Gives each sequence's blocks their classes, by which the cache evicts and the store writes."""

from collections.abc import Callable
from functools import cached_property

from warmkv.engine.kv.history import PrefixHistory
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.sequence import Sequence


class ReuseTracker:
    """A request from an ingress brings its outlook. For others, the engine keeps a history."""

    def __init__(self, kv: KVCacheManager, clock: Callable[[], float]) -> None:
        self._kv, self._clock = kv, clock
        self._started_at: dict[Sequence, float] = {}  # of those that it is to record

    @cached_property
    def _history(self) -> PrefixHistory:
        return PrefixHistory()

    def start(self, sequence: Sequence) -> None:
        outlook = sequence.request.outlook
        if outlook is None:
            outlook = self._history.outlook(sequence.chain.hashes)
            self._started_at.setdefault(sequence, self._clock())  # it may have been preempted
        sequence.chain.classes = outlook.classes
        self._kv.learn(outlook.densities)

    def finish(self, sequence: Sequence) -> None:
        if (started_at := self._started_at.pop(sequence, None)) is not None:
            now, blocks = self._clock(), sequence.computed // self._kv.block_size
            self._history.record(sequence.chain.hashes[:blocks], now - started_at, now)
