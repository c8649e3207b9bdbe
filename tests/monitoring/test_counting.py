"""What an engine and an ingress count."""

import time
from dataclasses import replace
from unittest import mock

import pytest

from tests.support.engines import make_request
from tests.support.monitoring import reading_of
from tests.support.stand_in import distinct_tokens, stand_in_engine
from warmkv.deployments.api.contract import Delivery
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.metrics.engine import EngineMetrics
from warmkv.deployments.metrics.requests import RequestMetrics
from warmkv.deployments.metrics.streams import StreamMetrics
from warmkv.engine.kv.history import PrefixHistory
from warmkv.engine.scheduler.request import Update


class MeteredEngine:
    def __init__(self, blocks):
        self.engine = stand_in_engine(blocks, 8, max_sequences=2)
        self.metrics = EngineMetrics(self.engine.scheduler)

    def add(self, prompt, max_tokens):
        request = replace(make_request(prompt, max_tokens=max_tokens), arrived_at=100)
        self.engine.scheduler.add(request)
        return request

    def step(self):
        self.metrics.observe(self.engine.step().plan, seconds=0)
        return reading_of(self.metrics.collect())

    def drain(self):
        while self.engine.has_work:
            reading = self.step()
        return reading


def test_an_engines_counts_match_its_work_under_preemption():
    metered = MeteredEngine(blocks=8)
    for _ in range(3):
        metered.add(distinct_tokens(20), max_tokens=30)
    busy = metered.step()
    assert (busy.total("num_requests_running"), busy.total("num_requests_waiting")) == (2, 1)
    assert (busy.total("kv_blocks", state="in_use"), busy.total("kv_blocks")) == (6, 8)

    done = metered.drain()
    assert done.total("num_preemptions_total") == metered.engine.scheduler.preemptions > 0
    assert done.total("kv_evicted_blocks_total") > 0
    assert done.total("computed_tokens_total") == metered.engine.runner.computed_tokens
    assert done.total("sampled_tokens_total") == 90
    assert done.total("kv_blocks", state="in_use") == 0
    # A preempted request starts once, and its own blocks are no hits.
    assert done.total("request_queue_time_seconds_count") == 3
    assert done.total("prefix_cache_queries_total") == 60
    assert done.total("prefix_cache_hits_total") == 0


def test_queue_time_ends_where_the_first_step_begins():
    metered = MeteredEngine(blocks=8)
    with mock.patch("warmkv.deployments.metrics.engine.time") as clock:
        clock.monotonic.return_value = 107
        metered.add(distinct_tokens(20), max_tokens=1)
        metered.metrics.observe(metered.engine.step().plan, seconds=2)
    assert reading_of(metered.metrics.collect()).total("request_queue_time_seconds_sum") == 5


def test_a_repeated_prompt_counts_its_hits():
    metered, prompt = MeteredEngine(blocks=8), distinct_tokens(20)
    for _ in range(2):
        metered.add(prompt, max_tokens=1)
        reading = metered.drain()
    assert reading.total("prefix_cache_hits_total") == 16


async def test_tokens_that_arrive_together_share_the_wait():
    metrics, request = StreamMetrics(16, PrefixHistory()), make_request([1])

    async def stream():
        for count in (1, 4, 1):
            yield Delivery("replica", [Update(request.id, 0, 5)] * count)

    with mock.patch("warmkv.deployments.metrics.streams.time") as clock:
        clock.monotonic.side_effect = [10, 10.125, 12.125]
        assert [len(it.updates) async for it in metrics.follow(stream())] == [1, 4, 1]
    reading, name = reading_of(metrics.collect()), "inter_token_latency_seconds"
    buckets = [reading.total(f"{name}_bucket", le=it) for it in ("0.03", "0.05", "1.5", "2.0")]
    assert buckets == [0, 4, 4, 5]
    assert (reading.total(f"{name}_count"), reading.total(f"{name}_sum")) == (5, 2.125)


@pytest.mark.parametrize(
    ("status", "had_a_token", "reasons", "counted_reasons", "tokens", "latencies"),
    [
        (200, True, ["stop", "length"], ["stop", "length"], 10, 1),
        (499, True, ["abort"], ["abort"], 10, 0),
        (499, False, ["abort"], ["abort"], 0, 0),
        (503, True, ["stop", "abort"], ["stop", "error"], 10, 0),
        (429, False, ["abort"], [], 0, 0),
        (401, False, [], [], 0, 0),
    ],
)
def test_each_way_to_end_is_counted_as_itself(
    status, had_a_token, reasons, counted_reasons, tokens, latencies
):
    metrics = RequestMetrics()
    outcome = Outcome(status=status, finish_reasons=reasons, prompt_tokens=10)
    outcome.first_token_at = time.monotonic() if had_a_token else None
    metrics.record(outcome)
    reading = reading_of(metrics.collect())
    assert reading.total("http_responses_total", status=str(status)) == 1
    assert reading.total("request_success_total") == len(counted_reasons)
    assert all(reading.total("request_success_total", finished_reason=it) for it in counted_reasons)
    assert reading.total("prompt_tokens_total") == tokens
    assert reading.total("time_to_first_token_seconds_count") == had_a_token
    assert reading.total("e2e_request_latency_seconds_count") == latencies
