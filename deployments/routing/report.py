"""What a replica tells the routers and the autoscaler about itself."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from warmkv.deployments.routing.scaling import Signals
from warmkv.engine.kv.hybrid.lease import HybridLease
from warmkv.engine.kv.summary import CacheSummary
from warmkv.engine.scheduler.rates import RateEstimator, Rates, Work
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.scheduler.sequence import Chunk
from warmkv.engine.store.store import KVStore

MAX_ACKNOWLEDGED = 256


class Load(NamedTuple):
    """Waiting requests count as well as running ones. Cached blocks are no load."""

    prefill_s: float = 0.0  # still to compute
    decode_s: float = 0.0  # what its sequences add to each step
    sequences: int = 0
    kv_tokens: int = 0


class Stored(NamedTuple):
    """A replica's KV store."""

    summary: CacheSummary
    block_s: float  # the time to load a block

    @classmethod
    def of(cls, store: KVStore) -> "Stored":
        return cls(store.keeper.summary, store.loader.reader.expected_block_s)


class Adapters(NamedTuple):
    """A replica's slots for adapters."""

    digests: frozenset[str]  # of those that it has
    has_room: bool  # for another, without waiting for requests to end


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """An idle replica's reports are equal, so Ray Serve does not broadcast them again."""

    summary: CacheSummary  # what it holds, and what its requests are about to compute
    load: Load
    rates: Rates | None  # None until measured
    slots: int
    pool_tokens: int
    free_tokens: int  # neither in use nor cached
    acknowledged: frozenset[int]  # hashes of the latest requests that this report accounts for
    stored: Stored | None = None
    adapters: Adapters | None = None


def request_hash(request_id: str) -> int:
    return xxh3_64_intdigest(request_id.encode(errors="surrogatepass"))


class Reporter:
    """Watches one scheduler. Call it only from the thread that owns the scheduler."""

    def __init__(self, scheduler: Scheduler, now: float, store: KVStore | None = None) -> None:
        self._scheduler, self._store = scheduler, store
        self._estimator = RateEstimator()
        self._acknowledged: deque[int] = deque(maxlen=MAX_ACKNOWLEDGED)
        self._signalled_at = now
        self._prefilled_s = 0.0  # since `_signalled_at`
        # The last summary, and the blocks to come that it includes. A change of the index voids it.
        self._summary = CacheSummary()
        self._coming: Set[int] | None = None
        self._ends: list[int] | None = None
        scheduler.kv.subscribe(self._void_summary)

    def acknowledge(self, request_id: str) -> None:
        """Note that a request has reached the scheduler."""
        self._acknowledged.append(request_hash(request_id))

    def observe(self, plan: list[Chunk], seconds: float) -> None:
        """Learn from a step that has ended."""
        if plan:
            work = Work.of(plan)
            self._estimator.observe(work, seconds)
            if work.prefill_tokens:
                self._prefilled_s += seconds

    def report(self) -> Report:
        kv, rates = self._scheduler.kv, self._estimator.rates()
        load, coming = measure_load(self._scheduler, rates or Rates())
        ends = [*kv.snapshot_hashes, *_coming_snapshots(self._scheduler)] if kv.layout else None
        if (coming, ends) != (self._coming, self._ends):
            self._summary = CacheSummary.of(kv.hashes, coming, ends=ends)
            self._coming, self._ends = coming, ends
        slots = self._scheduler.adapters
        return Report(
            summary=self._summary,
            load=load,
            rates=rates,
            slots=self._scheduler.max_sequences,
            pool_tokens=kv.num_tokens,
            free_tokens=kv.stats().free * kv.block_size,
            acknowledged=frozenset(self._acknowledged),
            stored=Stored.of(self._store) if self._store else None,
            adapters=Adapters(slots.digests(), slots.has_room) if slots else None,
        )

    def signals(self, now: float) -> Signals:
        """For the autoscaler alone: each call covers the time since the one before."""
        scheduler, kv = self._scheduler, self._scheduler.kv
        load, _ = measure_load(scheduler, self._estimator.rates() or Rates())
        prefilled_s, elapsed_s = self._prefilled_s, now - self._signalled_at
        # A step counts when it ends, so it may be longer than the period. The rest carries over.
        counted_s = min(prefilled_s, elapsed_s)
        self._prefilled_s, self._signalled_at = prefilled_s - counted_s, now
        return Signals(
            queued_s=load.prefill_s,
            slot_share=load.sequences / scheduler.max_sequences,
            kv_share=load.kv_tokens / kv.num_tokens,
            prefill_share=counted_s / elapsed_s if counted_s else 0.0,
        )

    def _void_summary(self, block_hash: int, is_stored: bool) -> None:
        self._coming = None


def _coming_snapshots(scheduler: Scheduler) -> Iterator[int]:
    for lease in scheduler.running.values():
        assert isinstance(lease, HybridLease)
        yield from (lease.chain.hashes[point - 1] for point in lease.points)
    for sequence in scheduler.waiting if scheduler.kv.caching else ():
        yield from sequence.chain.hashes[: sequence.reusable_blocks][-1:]


def measure_load(scheduler: Scheduler, rates: Rates) -> tuple[Load, Set[int]]:
    """The load, and the hashes of the blocks that it will add. A shared prefix counts once."""
    kv = scheduler.kv
    index, ends, block_size = kv.hashes, kv.snapshot_hashes, kv.block_size
    coming: set[int] = set()
    prefill_s = decode_s = 0.0
    kv_tokens = kv.stats().in_use * block_size
    for sequence in chain(scheduler.running, scheduler.waiting):
        hashes, length, start = sequence.chain.hashes, len(sequence.tokens), sequence.computed
        if sequence.lease is None:
            blocks = bisect_left(
                hashes,
                True,
                hi=sequence.reusable_blocks,
                key=lambda block_hash: block_hash not in index and block_hash not in coming,
            )
            while blocks and not (hashes[blocks - 1] in ends or hashes[blocks - 1] in coming):
                blocks -= 1
            start = blocks * block_size
            kv_tokens += length - start
            if kv.layout:
                kv_tokens += kv.layout.window_blocks(-(-length // block_size)) * block_size
        if length - start > 1:
            prefill_s += rates.prefill_s(start, length)
            if kv.caching:
                coming.update(hashes[start // block_size :])
        decode_s += rates.decode_s(length)
    return Load(prefill_s, decode_s, len(scheduler.sequences), kv_tokens), coming
