"""Follows each choice through the fleet: its route, its hits and misses, and its pace."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from prometheus_client import Metric

from warmkv.deployments.api.contract import Delivery
from warmkv.deployments.metrics.instruments import TOKEN_SECONDS, Instruments
from warmkv.deployments.routing.routing import Route
from warmkv.deployments.routing.transfers import Pull
from warmkv.engine.kv.history import PrefixHistory

DECISIONS = ("no_prefix", "to_prefix", "pull_prefix", "away_from_prefix")
MISS_CAUSES = ("never_seen", "evicted", "other_replica")

Stream = AsyncGenerator[Delivery, None]


class Forecast(NamedTuple):
    """What was known of a prompt when it was routed. Each number is the length of a prefix."""

    decision: str
    predicted: int  # in the chosen replica, after any pull
    elsewhere: int  # in the best of the others
    seen: int  # ever computed
    reusable: int  # the most that a cache could hold of it


class StreamMetrics:
    def __init__(self, block_size: int, history: PrefixHistory) -> None:
        self._block_size = block_size
        self._history = history
        self._instruments = make = Instruments()
        self._token_s = make.weighted_histogram(
            "inter_token_latency_seconds", "From one token of a choice to the next.", TOKEN_SECONDS
        )
        self._decisions = make.counter(
            "router_decisions", "Where choices were sent.", decision=DECISIONS
        )
        self._predicted = make.counter("router_predicted_hit_tokens", "Hits that were expected.")
        self._real = make.counter("router_real_hit_tokens", "Hits that the same choices had.")
        self._missed = make.counter(
            "prefix_cache_missed_tokens", "Reusable tokens that were computed.", cause=MISS_CAUSES
        )

    def forecast(self, route: Route, pull: Pull | None) -> Forecast:
        here, *others = (route.hit_tokens[name] for name in route.ranked)
        elsewhere = max(others, default=0)
        if here >= elsewhere:
            decision = "to_prefix" if here else "no_prefix"
        elif pull:
            decision, here = "pull_prefix", pull.tokens
        else:
            decision = "away_from_prefix"
        seen = self._history.known_blocks(route.chain.hashes[: route.reusable]) * self._block_size
        return Forecast(decision, here, elsewhere, seen, route.reusable * self._block_size)

    def judge(self, forecast: Forecast, hit: int) -> None:
        self._decisions.labels(forecast.decision).inc()
        self._predicted.inc(forecast.predicted)
        self._real.inc(hit)
        held = max(hit, forecast.elsewhere)
        seen = max(held, forecast.seen)
        self._missed.labels("other_replica").inc(held - hit)
        self._missed.labels("evicted").inc(seen - held)
        self._missed.labels("never_seen").inc(max(0, forecast.reusable - seen))

    async def follow(self, stream: Stream) -> Stream:
        """Pass `stream` through."""
        last_at: float | None = None
        async with aclosing(stream):
            async for delivery in stream:
                now, updates = time.monotonic(), delivery.updates
                if last_at is not None:
                    # Tokens that arrive together share the wait.
                    self._token_s.observe((now - last_at) / len(updates), len(updates))
                last_at = now
                yield delivery

    def collect(self) -> list[Metric]:
        return self._instruments.collect()
