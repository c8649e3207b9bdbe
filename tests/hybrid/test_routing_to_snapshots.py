"""What routers and transfers make of a hybrid model's cache."""

from dataclasses import replace

from tests.support.engines import make_request
from tests.support.replicas import BLOCK, ReportingReplica, RoutedReplicas
from tests.support.stand_in import distinct_tokens
from tests.support.stand_in_store import StandInStore
from warmkv.deployments.metrics.engine import EngineMetrics
from warmkv.deployments.routing.transfers import Pull, TransferLimits, plan_hand_off, plan_pull
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.summary import CacheSummary
from warmkv.engine.kv.token_chain import TokenChain

LAYOUT = HybridLayout.of(BLOCK, window_tables=0, window_tokens=0, state_blocks=20)
LIMITS = TransferLimits(
    bytes_per_token=1, bytes_per_s=1e9, latency_s=0, max_bytes=10**6, max_s=1, layout=LAYOUT
)


def test_the_router_predicts_the_hit_that_the_engine_then_has():
    fleet, prompt = RoutedReplicas("a", layout=LAYOUT), distinct_tokens(600)
    fleet.serve(prompt)
    predictions = []
    for shared in (400, 500, 450, 600):
        branch = prompt[:shared] + distinct_tokens(50)
        predictions.append(fleet.route(branch).cached_tokens["a"])
        assert fleet.serve(branch)[1][-1].cached_tokens == predictions[-1]
    assert predictions == [0, 400, 400, 592]


def test_a_fleet_computes_a_system_prompt_twice_and_not_once_for_each_replica():
    fleet, system = RoutedReplicas(layout=LAYOUT), distinct_tokens(1000)
    hits = [fleet.serve(system + distinct_tokens(60))[1][-1].cached_tokens for _ in range(20)]
    assert hits == [0, 0] + [992] * 18


def test_a_request_that_is_on_its_way_is_a_hit_only_at_its_end():
    fleet, prompt = RoutedReplicas("a", layout=LAYOUT), distinct_tokens(600)
    fleet.send(prompt)
    for _ in range(3):  # placed, waiting and running
        hits = [fleet.route(it).cached_tokens["a"] for it in (prompt, prompt[:400])]
        assert hits == [592, 0]
        if fleet.reports["a"].load.sequences:
            fleet.replicas["a"].step()
        fleet.publish_reports()


def test_a_summary_of_a_sample_still_has_every_snapshot():
    chain = TokenChain(distinct_tokens(5000 * BLOCK), BLOCK)
    summary = CacheSummary.of(chain.hashes, ends=chain.hashes[1234:1235], max_bytes=256)
    assert summary.stride > 1
    assert [summary.match(chain.hashes[:it]) for it in (0, 1234, 1235, 5000)] == [0, 0, 1235, 1235]


def test_a_waiting_request_counts_with_the_windows_that_it_will_hold():
    windowed = HybridLayout.of(BLOCK, window_tables=5, window_tokens=64, state_blocks=0)
    replica = ReportingReplica(layout=windowed)
    replica.add(make_request(distinct_tokens(160), max_tokens=9))
    waiting = replica.reporter.report().load.kv_tokens
    replica.engine.scheduler.schedule()
    assert waiting == replica.reporter.report().load.kv_tokens == 6 * 160


def test_a_stores_summary_counts_only_whole_snapshots():
    replica, prompt = ReportingReplica(layout=LAYOUT), distinct_tokens(600)
    store, hashes = StandInStore(replica.engine, 1000), TokenChain(prompt, BLOCK).hashes
    replica.serve(prompt)
    store.settle()
    store.keeper.summarize()
    assert [store.keeper.summary.match(it) for it in (hashes, hashes[:-1])] == [37, 0]
    store.keeper.shrink(store.keeper.catalog.size_bytes - 1)
    store.keeper.summarize()
    assert store.keeper.summary.match(hashes) == 0


def test_a_prefix_moves_with_its_snapshot_or_not_at_all():
    fleet, prompt = RoutedReplicas("ab", layout=LAYOUT), distinct_tokens(600)
    holder, _ = fleet.serve(prompt)
    other, whole = ({"a", "b"} - {holder}).pop(), 592 + 20 * BLOCK
    route, prefixes = fleet.route(prompt), fleet.replicas[holder].kv.prefixes()
    stayers = {other: fleet.reports[other]}
    enough, too_few = (replace(LIMITS, max_bytes=it) for it in (whole, whole - 1))
    assert plan_pull(route, other, enough) == Pull(holder, 592)
    assert plan_pull(route, other, too_few) is None
    (move,) = plan_hand_off(prefixes, stayers, enough)
    assert (len(move.chain.tokens), move.tokens) == (592, whole)
    assert plan_hand_off(prefixes, stayers, too_few) == []


def test_metrics_show_snapshots_and_the_tokens_that_lacked_one():
    replica, prompt = ReportingReplica(layout=LAYOUT), distinct_tokens(600)
    replica.serve(prompt)
    replica.serve(prompt[:400] + distinct_tokens(50))
    metrics = EngineMetrics(replica.engine.scheduler).collect()
    assert {it.name: it.value for m in metrics for it in m.samples if "snapshot" in it.name} == {
        "warmkv_kv_snapshots": 4,  # two prompts' ends, where they part, and just before
        "warmkv_kv_skipped_snapshots_total": 0,
        "warmkv_kv_snapshot_missed_tokens_total": 400,
    }
