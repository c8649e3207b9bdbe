"""The causes of misses, from real pools and the real router."""

import random
from dataclasses import replace

import pytest

from tests.support.engines import make_request
from tests.support.monitoring import reading_of
from tests.support.replicas import BLOCK, RoutedReplicas
from tests.support.stand_in import distinct_tokens
from warmkv.deployments.api.contract import Delivery
from warmkv.deployments.metrics.streams import MISS_CAUSES, StreamMetrics
from warmkv.deployments.routing.fleet_history import MAX_NEWS_BYTES, FleetHistory
from warmkv.deployments.routing.transfers import Pull
from warmkv.engine.kv.token_chain import TokenChain

POOL = 32 * BLOCK


class Ingress:
    def __init__(self, fleet=None):
        self.fleet = fleet or RoutedReplicas("ab", blocks=POOL // BLOCK)
        self.history = FleetHistory()
        self.metrics = StreamMetrics(BLOCK, self.history)

    async def serve(self, prompt, on, *, pull=None, max_tokens=1, **fields):
        """Returns the causes that this request adds to. `answer` keeps its tokens."""
        request = make_request(prompt, max_tokens=max_tokens, **fields)

        async def stream():
            route = self.fleet.route(prompt, request.namespace)
            route = replace(route, reusable=request.reusable_blocks(BLOCK))
            route.ranked.sort(key=lambda name: name != on)
            forecast = self.metrics.forecast(route, pull)
            self.fleet.replicas[on].add(request)
            updates = self.fleet.replicas[on].drain()
            self.metrics.judge(forecast, updates[0].cached_tokens)
            yield Delivery(on, updates)

        before = self.missed()
        [(_, updates)] = [it async for it in self.metrics.follow(stream())]
        self.answer = [it.token for it in updates]
        written = TokenChain(prompt + self.answer[:-1], BLOCK, request.namespace)
        self.history.add(written.hashes, 0, 0)
        self.fleet.publish_reports()
        return {cause: n - before[cause] for cause, n in self.missed().items() if n > before[cause]}

    def total(self, name, **labels):
        return reading_of(self.metrics.collect()).total(name, **labels)

    def missed(self):
        return {it: self.total("prefix_cache_missed_tokens_total", cause=it) for it in MISS_CAUSES}

    async def push_out(self, replica):
        await self.serve(distinct_tokens(POOL - 1), on=replica)


async def test_only_whole_blocks_before_the_last_token_can_be_missed():
    ingress, prompt = Ingress(), distinct_tokens(4 * BLOCK)
    assert await ingress.serve(prompt, on="a") == {"never_seen": 3 * BLOCK}
    assert await ingress.serve(prompt, on="a") == {}
    assert ingress.total("router_decisions_total", decision="no_prefix") == 1
    assert ingress.total("router_decisions_total", decision="to_prefix") == 1
    assert ingress.total("router_predicted_hit_tokens_total") == 3 * BLOCK
    assert ingress.total("router_real_hit_tokens_total") == 3 * BLOCK


@pytest.mark.parametrize("returns_to", "ab")
async def test_an_evicted_chat_is_known_with_its_answer_on_any_replica(returns_to):
    ingress, prompt = Ingress(), distinct_tokens(2 * BLOCK)
    await ingress.serve(prompt, on="a", max_tokens=2 * BLOCK)
    turn = prompt + ingress.answer + distinct_tokens(BLOCK + 1)
    await ingress.push_out("a")
    # The answer's last token was never computed, so its block is new.
    causes = {"evicted": 3 * BLOCK, "never_seen": 2 * BLOCK}
    assert await ingress.serve(turn, on=returns_to) == causes


async def test_one_prompt_can_have_a_hit_and_all_three_causes():
    ingress, prompt = Ingress(), distinct_tokens(15 * BLOCK + 1)
    await ingress.serve(prompt[: 7 * BLOCK], on="a")
    await ingress.push_out("a")
    await ingress.serve(prompt[:BLOCK], on="a")
    await ingress.serve(prompt[: 3 * BLOCK], on="b")
    causes = {"other_replica": 2 * BLOCK, "evicted": 4 * BLOCK, "never_seen": 8 * BLOCK}
    assert await ingress.serve(prompt, on="a") == causes


async def test_a_pull_that_brings_nothing_is_a_wrong_prediction():
    ingress, prompt = Ingress(), distinct_tokens(4 * BLOCK + 1)
    await ingress.serve(prompt, on="a")
    missed = await ingress.serve(prompt, on="b", pull=Pull("a", 4 * BLOCK))
    assert missed == {"other_replica": 4 * BLOCK}
    assert ingress.total("router_decisions_total", decision="pull_prefix") == 1
    assert ingress.total("router_predicted_hit_tokens_total") == 4 * BLOCK
    assert ingress.total("router_real_hit_tokens_total") == 0


async def test_another_namespaces_prompt_was_never_seen():
    ingress, prompt = Ingress(), distinct_tokens(BLOCK + 1)
    await ingress.serve(prompt, on="a", namespace="one")
    assert await ingress.serve(prompt, on="a", namespace="two") == {"never_seen": BLOCK}


async def test_what_no_cache_could_serve_is_no_miss():
    prompt = distinct_tokens(4 * BLOCK)
    assert await Ingress().serve(prompt, on="a", prompt_logprobs=0) == {}


async def test_an_ingress_learns_what_another_has_seen():
    first, prompt = Ingress(), distinct_tokens(2 * BLOCK + 1)
    second = Ingress(first.fleet)
    await first.serve(prompt, on="a")
    await first.push_out("a")
    second.history.learn(first.history.take_news(), 0)
    assert not first.history.take_news()
    assert not second.history.take_news()
    assert await second.serve(prompt, on="b") == {"evicted": 2 * BLOCK}


def test_news_is_bounded_and_keeps_the_latest():
    history, draw = FleetHistory(slots=4096), random.Random(0).getrandbits
    for took_s in range(2000):
        history.add([draw(64) for _ in range(256)], took_s, 0)
    news = history.take_news()
    assert (sum(len(it.hashes) for it in news), news[-1].took_s) == (MAX_NEWS_BYTES, 1999)
