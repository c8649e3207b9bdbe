"""What one replica's engine has done, and what it holds."""

import time

from prometheus_client import Metric

from warmkv.deployments.metrics.adapters import AdapterMetrics
from warmkv.deployments.metrics.instruments import SECONDS, TOKEN_SECONDS, Instruments, reading
from warmkv.engine.kv.hybrid.manager import HybridCacheManager
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.scheduler.sequence import Chunk
from warmkv.engine.speculation.draft import SOURCES

TIERS = ("pool", "store")
BATCH_SIZES = [2**power for power in range(11)]


class EngineMetrics:
    """`observe` runs on the step loop. `collect` never waits for it, since it may be stuck."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._adapters = AdapterMetrics(scheduler.adapters) if scheduler.adapters else None
        self._instruments = make = Instruments()
        self._queue_s = make.histogram(
            "request_queue_time_seconds", "From reaching the replica to the first step.", SECONDS
        )
        self._step_s = make.histogram("step_time_seconds", "Length of a step.", TOKEN_SECONDS)
        self._batch_size = make.histogram("step_batch_size", "Requests in a step.", BATCH_SIZES)
        self._computed = make.counter("computed_tokens", "Tokens that went through the model.")
        self._sampled = make.counter("sampled_tokens", "Tokens that the model produced.")
        self._drafted = make.counter(
            "drafted_tokens", "Guessed tokens that were verified.", source=SOURCES
        )
        self._accepted = make.counter(
            "accepted_tokens", "Those of them that were right.", source=SOURCES
        )
        self._queries = make.counter("prefix_cache_queries", "Prompt tokens of started requests.")
        self._hits = make.counter("prefix_cache_hits", "Those of them that were in the cache.")
        self._tier_hits = make.counter("prefix_cache_tier_hits", "The same, by tier.", tier=TIERS)

    def observe(self, plan: list[Chunk], seconds: float) -> None:
        """Count a step that has just ended."""
        self._step_s.observe(seconds)
        drafts = [chunk for chunk in plan if chunk.draft]
        self._batch_size.observe(len(plan) - len(drafts))
        self._computed.inc(sum([chunk.stop - chunk.start for chunk in plan]))
        self._sampled.inc(sum([it.is_accepted if it.draft else it.samples for it in plan]))
        for chunk in drafts:
            self._drafted.labels(chunk.source).inc()
            self._accepted.labels(chunk.source).inc(chunk.is_accepted)
        if self._adapters:
            self._adapters.observe(plan)
        for sequence in [chunk.sequence for chunk in plan if chunk.starts_sequence]:
            self._queue_s.observe(max(0, time.monotonic() - seconds - sequence.request.arrived_at))
            self._queries.inc(len(sequence.request.prompt))
            self._hits.inc(sequence.cached_tokens)
            self._tier_hits.labels("pool").inc(sequence.cached_tokens - sequence.stored_tokens)
            self._tier_hits.labels("store").inc(sequence.stored_tokens)

    def collect(self) -> list[Metric]:
        scheduler, blocks = self._scheduler, self._scheduler.kv.stats()._asdict()
        evicted = blocks.pop("evicted")
        running = len(scheduler.running)
        waiting = max(0, len(scheduler.sequences) - running)
        return [
            *self._instruments.collect(),
            *(self._adapters.collect() if self._adapters else ()),
            reading("num_requests_running", "Requests in the batch.", running),
            reading("num_requests_waiting", "Requests in the replica's queue.", waiting),
            reading("num_preemptions_total", "Requests sent back to wait.", scheduler.preemptions),
            reading("kv_blocks", "Blocks of the KV pool.", blocks, "state"),
            reading("kv_evicted_blocks_total", "Cached blocks given up for room.", evicted),
            *self._snapshot_readings(),
        ]

    def _snapshot_readings(self) -> list[Metric]:
        if not isinstance(kv := self._scheduler.kv, HybridCacheManager):
            return []
        cached, skipped, missed = kv.snapshot_stats()
        return [
            reading("kv_snapshots", "Places in the pool at which a hit can end.", cached),
            reading("kv_skipped_snapshots_total", "Wanted snapshots that had no room.", skipped),
            reading("kv_snapshot_missed_tokens_total", "Cached KV that lacked a snapshot.", missed),
        ]
