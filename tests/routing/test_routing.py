import math
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.engines import make_request
from tests.support.replicas import BLOCK, CPU_RATES, ReportingReplica, RoutedReplicas
from tests.support.stand_in import distinct_tokens
from tests.support.stand_in_adapters import stand_in_adapter
from warmkv.deployments.routing.report import Adapters, Stored
from warmkv.deployments.routing.routing import MAX_PLACEMENTS, PLACEMENT_EXPIRY_S, Router
from warmkv.deployments.routing.transfer_limits import pull_limits
from warmkv.deployments.routing.transfers import plan_pull
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.kv.summary import CacheSummary
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.rates import Rates


@pytest.mark.parametrize("report", [True, False], ids=["with reports", "before any report"])
@pytest.mark.parametrize(("shared", "own"), [(0, 40), (24, 5), (24, 200), (64, 20), (96, 900)])
def test_unrelated_prompts_sent_one_after_another_spread_evenly(shared, own, report):
    fleet, template = RoutedReplicas(), distinct_tokens(shared)
    served = Counter(
        fleet.serve(template + distinct_tokens(own), report=report)[0] for _ in range(12)
    )
    assert served == dict.fromkeys("abcd", 3)


def test_a_slightly_faster_idle_replica_does_not_take_everything():
    fleet = RoutedReplicas("ab")
    fleet.replicas["a"].rates = Rates(*(0.9 * rate for rate in CPU_RATES))
    assert Counter(fleet.serve(distinct_tokens(99))[0] for _ in range(10)) == {"a": 5, "b": 5}


@pytest.mark.parametrize("report", [True, False], ids=["with reports", "before any report"])
@pytest.mark.parametrize("system_tokens", [24, 400])
def test_each_chat_returns_to_its_replica_although_all_share_a_system_prompt(system_tokens, report):
    fleet, system = RoutedReplicas(), distinct_tokens(system_tokens)
    for replica in fleet.replicas.values():
        replica.serve(system)
    fleet.publish_reports()
    chats, homes = [list(system) for _ in range(7)], []
    for _ in range(4):
        homes.append([])
        for chat in chats:
            chat += distinct_tokens(26)
            name, updates = fleet.serve(chat, max_tokens=12, report=report)
            chat += [update.token for update in updates]
            homes[-1].append(name)
    assert set(homes[0]) == set("abcd")
    assert homes == [homes[0]] * 4


@pytest.mark.parametrize("length", [20, 40, 500])
def test_a_repeated_prompt_returns_to_its_replica_however_short(length):
    fleet, prompt = RoutedReplicas(), distinct_tokens(length)
    assert len({fleet.serve(prompt)[0] for _ in range(4)}) == 1


def test_a_burst_on_a_new_prefix_is_not_scattered_for_want_of_reports():
    fleet, prefix = RoutedReplicas(max_sequences=32), distinct_tokens(1000)
    assert len({fleet.send(prefix + distinct_tokens(20))[0] for _ in range(20)}) == 1


def test_a_burst_of_unrelated_prompts_is_balanced_by_work_without_reports():
    fleet = RoutedReplicas("ab")
    busy, _ = fleet.send(distinct_tokens(2000))
    assert busy not in {fleet.send(distinct_tokens(100))[0] for _ in range(7)}


def test_a_second_router_follows_a_prompt_that_is_only_queued():
    fleet, prefix = RoutedReplicas(), distinct_tokens(1000)
    name, _ = fleet.send(prefix)
    fleet.publish_reports()
    for seed in range(4):
        route = fleet.route(prefix + distinct_tokens(20), router=Router(seed))
        assert (route.ranked[0], route.cached_tokens[name]) == (name, 992)


def test_fresh_routers_do_not_all_start_on_the_same_replica():
    fleet, prompt = RoutedReplicas(), distinct_tokens(50)
    assert {fleet.route(prompt, router=Router(seed)).ranked[0] for seed in range(30)} == set("abcd")


def test_a_request_counts_once_before_and_after_its_report():
    fleet = RoutedReplicas("ab")
    fleet.replicas["b"].add(make_request(distinct_tokens(1500)))
    fleet.publish_reports()
    assert fleet.send(distinct_tokens(1000))[0] == "a"
    assert fleet.route([1]).ranked == ["a", "b"]
    fleet.publish_reports()
    assert fleet.route([1]).ranked == ["a", "b"]
    fleet.send(distinct_tokens(1000))
    assert fleet.route([1]).ranked == ["b", "a"]


def test_a_replica_that_has_measured_nothing_does_not_look_faster_than_the_others():
    fleet = RoutedReplicas("ab")
    fleet.replicas["a"].serve(distinct_tokens(200))
    fleet.replicas["a"].add(make_request(distinct_tokens(300)))
    fleet.replicas["b"].add(make_request(distinct_tokens(3000)))
    fleet.publish_reports()
    assert fleet.route([1]).ranked == ["a", "b"]


def test_a_long_queue_outweighs_a_prefix_and_the_holder_is_named():
    fleet, prefix = RoutedReplicas("ab"), distinct_tokens(160)
    fleet.replicas["a"].serve(prefix)
    fleet.replicas["a"].add(make_request(distinct_tokens(3000)))
    fleet.publish_reports()
    route = fleet.route([*prefix, 1])
    assert (route.ranked, route.holder) == (["b", "a"], "a")
    assert route.cached_tokens == {"a": 160, "b": 0}


def test_a_replica_without_slots_sheds_requests_for_its_own_prefix():
    fleet, prefix = RoutedReplicas("ab", max_sequences=2), distinct_tokens(400)
    served = Counter(fleet.send(prefix + distinct_tokens(4))[0] for _ in range(16))
    assert min(served["a"], served["b"]) >= 4


def test_a_rejected_request_leaves_its_prefix_and_load_only_where_it_ends_up():
    fleet, prompt = RoutedReplicas("ab"), distinct_tokens(100)
    route = fleet.route(prompt)
    fleet.router.place("r", route, "a", now=0)
    fleet.router.place("r", route, "b", now=0)
    assert fleet.route(prompt).cached_tokens == {"a": 0, "b": 96}
    fleet.router.forget("r")
    assert fleet.route(prompt).cached_tokens == {"a": 0, "b": 0}


def test_a_finished_request_is_no_load_even_before_the_next_report():
    fleet = RoutedReplicas("ab")
    first, request = fleet.send(distinct_tokens(2000))
    fleet.send(distinct_tokens(100))
    fleet.router.finish(request.id)
    assert fleet.route([1]).ranked[0] == first


def test_placements_that_no_report_acknowledges_expire_and_are_bounded():
    fleet, prompt = RoutedReplicas("a"), distinct_tokens(100)
    fleet.router.place("lost", fleet.route(prompt), "a", now=0)
    assert fleet.route(prompt, now=PLACEMENT_EXPIRY_S - 1).cached_tokens == {"a": 96}
    assert fleet.route(prompt, now=PLACEMENT_EXPIRY_S).cached_tokens == {"a": 0}

    fleet.router.place("oldest", fleet.route(prompt), "a", now=0)
    other = fleet.route([1])
    for index in range(MAX_PLACEMENTS):
        fleet.router.place(str(index), other, "a", now=0)
    assert fleet.route(prompt).cached_tokens == {"a": 0}


def test_a_replica_that_leaves_or_restarts_takes_its_entries_along():
    fleet, reported, placed = RoutedReplicas("a"), distinct_tokens(100), distinct_tokens(100)
    fleet.serve(reported)
    fleet.send(placed)

    fleet.reports = {}
    assert fleet.route(placed).ranked == []
    fleet.reports = {"a": ReportingReplica().reporter.report(), "unreported": None}

    for prompt in reported, placed:
        assert fleet.route(prompt).cached_tokens == {"a": 0, "unreported": 0}


@pytest.mark.parametrize("report", [True, False], ids=["with reports", "before any report"])
def test_one_tenants_prompt_is_no_hit_for_another(report):
    fleet, prompt = RoutedReplicas(), distinct_tokens(10 * BLOCK + 1)
    home, _ = fleet.serve(prompt, namespace="A", report=report)
    name, (again,) = fleet.serve(prompt, namespace="A", report=report)
    assert (name, again.cached_tokens) == (home, 10 * BLOCK)
    assert not any(fleet.route(prompt, namespace="B").cached_tokens.values())


def with_store(report, prompt, block_s):
    summary = CacheSummary.of(TokenChain(prompt, BLOCK).hashes)
    return replace(report, stored=Stored(summary, block_s))


def test_a_stored_prefix_ranks_between_a_hit_and_a_miss_unless_loading_it_is_slower():
    fleet, prompt = RoutedReplicas(), distinct_tokens(64 * BLOCK + 1)
    fleet.replicas["c"].serve(prompt)
    fleet.publish_reports()
    fleet.reports["b"] = with_store(fleet.reports["b"], prompt, 0.001)
    fleet.reports["d"] = with_store(fleet.reports["d"], prompt, math.inf)
    route = fleet.route(prompt)
    assert route.ranked[:2] == ["c", "b"]
    assert route.hit_tokens == {"a": 0, "b": 64 * BLOCK, "c": 64 * BLOCK, "d": 0}
    limits = pull_limits(ServerSettings(), bytes_per_token=1000)
    assert plan_pull(route, "b", limits) is None is not plan_pull(route, "d", limits)


def test_a_replica_with_the_adapter_is_preferred_until_its_queue_outweighs_the_load():
    fleet, adapter = RoutedReplicas("ab"), stand_in_adapter("sql", size_bytes=10**8)

    def route():
        chain = TokenChain(distinct_tokens(8), BLOCK)
        return fleet.router.route(chain, 0, fleet.reports, 0, adapter)

    for name, digests in (("a", ()), ("b", [adapter.digest])):
        slots = Adapters(frozenset(digests), has_room=True)
        fleet.reports[name] = replace(fleet.reports[name], adapters=slots)
    chosen = []
    for number in range(40):
        chosen.append((found := route()).ranked[0])
        fleet.router.place(str(number), found, chosen[-1], now=0)
    assert chosen[:3] == ["b"] * 3
    assert "a" in chosen
