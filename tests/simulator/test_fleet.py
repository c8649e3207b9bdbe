from collections import Counter

import pytest

from tests.support.traces import BLOCK, chat_rows, steady_trace, write_rows
from warmkv.deployments.routing.routing import RECOMPUTE_WEIGHT
from warmkv.deployments.simulator import replica
from warmkv.deployments.simulator.fleet import simulate
from warmkv.deployments.simulator.policies import POLICIES
from warmkv.deployments.simulator.results import hit_rate, measured_window, summarize
from warmkv.deployments.simulator.settings import SimulationSettings
from warmkv.deployments.simulator.trace import TracedRequest, read_trace

SMALL_POOL = 128 * BLOCK
# A replica computes about one request of `steady_trace` a second.
SLOW = {"prefill_tokens_per_s": 4400, "kv_cache_tokens": SMALL_POOL}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    path = write_rows(tmp_path_factory.mktemp("trace") / "chats.jsonl", chat_rows(100))
    return read_trace(path, BLOCK, SMALL_POOL)


def run(trace, policy="warmkv", **settings):
    defaults = {"jitter_s": 0, "kv_cache_tokens": SMALL_POOL}
    return simulate(trace, policy, SimulationSettings(**defaults | settings))


def sizes(result):
    return [size for _, size in result.sizes]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_lone_request_and_its_repeat_take_the_cost_models_time(policy):
    first = TracedRequest(0, 3000, 11, [1, 2, 3, 4, 5, 6])
    cold, warm = run([first, first._replace(at_s=9)], policy, replicas=1).outcomes

    assert cold.ttft_s == pytest.approx(2 * 0.006 + 3000 * (1 + 1500 / 30_000) / 30_000)
    assert cold.finished_at - cold.first_token_at == pytest.approx(10 * (0.006 + 3004.5 * 43e-9))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 2560)
    assert warm.ttft_s == pytest.approx(0.006 + 440 * (1 + 2780 / 30_000) / 30_000)


@pytest.mark.parametrize("pool_blocks", [24, 128], ids=["waiting for blocks", "roomy"])
def test_repeating_decode_steps_at_once_changes_no_result(chats, monkeypatch, pool_blocks):
    def times():
        settings = {"replicas": 2, "speed": 3, "kv_cache_tokens": pool_blocks * BLOCK}
        outcomes = run(chats[:150], "two_choices", **settings).outcomes
        return [x for it in outcomes for x in (it.cached_tokens, it.first_token_at, it.finished_at)]

    at_once = times()
    monkeypatch.setattr(replica, "MAX_REPEATS", 1)
    assert times() == pytest.approx(at_once, rel=1e-9)


@pytest.mark.parametrize(("routers", "ttft_ratio"), [(1, 1.25), (4, 1.4)])
def test_our_rule_comes_close_to_a_pooled_cache_on_chats(chats, routers, ttft_ratio):
    settings = SimulationSettings(kv_cache_tokens=SMALL_POOL, routers=routers, speed=4)
    ours, round_robin, pooled = (
        summarize(simulate(chats, policy, settings), measured_window(chats, settings), settings)
        for policy in ("warmkv", "round_robin", "pooled")
    )
    assert ours.hit_rate > max(0.95 * pooled.hit_rate, 2.5 * round_robin.hit_rate)
    assert ours.mean_ttft_s < ttft_ratio * pooled.mean_ttft_s


@pytest.mark.parametrize(("transfers", "least_share"), [(True, 0.2), (False, 0.05)])
def test_a_hot_prefix_overflows_to_others_and_a_new_replica_gets_work(transfers, least_share):
    trace = steady_trace(9, 60, hot_blocks=6, hot_share=0.9)  # too much for two replicas
    changes = {"replicas": 3, "resize_at_s": 20, "resize_to": 4, "startup_s": 10}
    outcomes = run(trace, transfers=transfers, **changes, **SLOW).outcomes

    prompt_s = SimulationSettings(**SLOW).rates.prefill_s(0, 8 * BLOCK)
    assert max(it.ttft_s for it in outcomes) < (RECOMPUTE_WEIGHT + 2) * prompt_s
    served = Counter(it.replica for it in outcomes if it.arrived_at > 32)
    assert least_share < served["3"] / served.total()
    assert max(served.values()) / served.total() < 0.5


def test_a_hand_off_keeps_chats_warm_as_far_as_its_limits_allow(chats):
    def after_resize(**settings):
        outcomes = run(chats, kv_cache_tokens=1024 * BLOCK, **settings).outcomes
        return hit_rate([it for it in outcomes if 61 < it.arrived_at < 75])

    resize = {"replicas": 4, "resize_at_s": 60, "resize_to": 2}
    always_two, handed_over = after_resize(replicas=2), after_resize(**resize)
    dropped = after_resize(**resize, transfers=False)

    assert handed_over > 0.97 * always_two
    assert dropped < after_resize(**resize, transfer_max_gb=2) < handed_over


def test_a_new_replicas_first_request_hits_a_prefix_that_it_took_at_its_start():
    trace = steady_trace(1, 40, hot_blocks=6, hot_share=1)
    changes = {"replicas": 1, "resize_at_s": 20, "resize_to": 2, "startup_s": 1, "pull_max_s": 0}
    first = next(it for it in run(trace, **changes).outcomes if it.replica == "1")
    assert first.cached_tokens == 6 * BLOCK


def test_in_an_overloaded_fleet_the_wait_in_the_ingress_counts_towards_ttft():
    trace = [TracedRequest(0, 100, 1, [block]) for block in range(1, 11)]
    outcomes = run(trace, replicas=1, max_num_seqs=1, step_ms=1000).outcomes
    assert [it.ttft_s for it in outcomes] == pytest.approx(range(1, 11), rel=0.01)


@pytest.mark.parametrize("minimum", [0, 2])
def test_after_a_burst_the_fleet_returns_to_its_minimum_and_serves_again(minimum):
    trace = [*steady_trace(5, 30), TracedRequest(900, 100, 5, [9999])]
    limits = {"replicas": 2, "min_replicas": minimum, "max_replicas": 6, "startup_s": 20}
    result = run(trace, **limits, **SLOW)

    assert max(sizes(result)) > 2
    assert [size for at, size in result.sizes if at < 900][-1] == minimum
    assert result.outcomes[-1].ttft_s == pytest.approx(0 if minimum else 20.5, abs=0.6)


@pytest.mark.parametrize("per_s", [0.7, 1.0, 1.5])
def test_steady_load_near_a_threshold_with_slow_starts_does_not_flap(per_s):
    result = run(steady_trace(per_s, 900), replicas=1, max_replicas=8, startup_s=90, **SLOW)

    later = [size for at, size in result.sizes if at > 300]
    assert later == sorted(later, reverse=True) or later == sorted(later)
    assert per_s < sizes(result)[-1] <= 2 * per_s + 1


def test_a_store_gives_back_what_the_pool_lost_at_the_cost_of_reading_it():
    first = TracedRequest(0, 3000, 1, [1, 2, 3, 4, 5, 6])
    trace = [first, TracedRequest(5, 4000, 1, [*range(7, 15)]), first._replace(at_s=9)]
    small = {"replicas": 1, "kv_cache_tokens": 8 * BLOCK, "kv_store_tokens": 64 * BLOCK}
    again = run(trace, **small).outcomes[2]
    assert (again.cached_tokens, again.stored_tokens) == (2560, 2560)
    computing_s = 0.006 + 440 * (1 + 2780 / 30_000) / 30_000
    assert again.ttft_s == pytest.approx(2560 * 131_072 / 7e9 + computing_s)
    for hindrance in ({"kv_store_gb_per_s": 3}, {"kv_store_gb_per_day": 0}):
        assert run(trace, **small | hindrance).outcomes[2].cached_tokens == 0


@pytest.mark.parametrize("is_shared", [False, True])
def test_chats_find_their_stored_prefixes_in_a_fleet(chats, is_shared):
    small = {"replicas": 4, "kv_cache_tokens": 24 * BLOCK}
    stored = run(chats, **small, kv_store_tokens=1024 * BLOCK, kv_store_shared=is_shared)
    ideal = run(chats, "pooled", replicas=4, kv_cache_tokens=1024 * BLOCK)
    assert hit_rate(run(chats, **small).outcomes) < 0.5 * hit_rate(ideal.outcomes)
    assert hit_rate(stored.outcomes) > 0.95 * hit_rate(ideal.outcomes)
