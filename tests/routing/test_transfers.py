from dataclasses import replace

import pytest

from tests.support.engines import make_request
from tests.support.replicas import BLOCK, ReportingReplica, RoutedReplicas
from tests.support.stand_in import distinct_tokens
from warmkv.deployments.routing.transfers import (
    Pull,
    TransferLimits,
    plan_hand_off,
    plan_pull,
    plan_warm_start,
)

AMPLE = TransferLimits(
    bytes_per_token=1000, bytes_per_s=1e8, latency_s=0.1, max_bytes=10**9, max_s=100
)


def replica_with(prompts, **options):
    replica = ReportingReplica(**options)
    for prompt in prompts:
        replica.serve(prompt)
    return replica


def hand_off(leaver, stayers, limits=AMPLE):
    reports = {name: stayer.reporter.report() for name, stayer in stayers.items()}
    return plan_hand_off(leaver.kv.prefixes(), reports, limits)


@pytest.mark.parametrize(
    ("replica", "held", "changes", "pull"),
    [
        ("b", 800, {}, Pull("a", 800)),
        ("a", 800, {}, None),
        ("b", 32, {}, None),
        ("b", 800, {"bytes_per_s": 1e5}, None),
        ("b", 800, {"max_bytes": 330_000}, Pull("a", 320)),
        ("b", 800, {"max_s": 0.1033}, Pull("a", 320)),
    ],
    ids=["long", "already there", "short", "slow link", "byte limit", "time limit"],
)
def test_a_prefix_is_pulled_only_where_that_beats_computing_it(replica, held, changes, pull):
    fleet, prompt = RoutedReplicas("ab"), distinct_tokens(900)
    fleet.replicas["a"].serve(prompt[:held])
    fleet.publish_reports()
    assert plan_pull(fleet.route(prompt), replica, replace(AMPLE, **changes)) == pull


def test_shared_prefixes_go_first_then_the_latest_and_no_block_goes_twice():
    system, old, new = distinct_tokens(64), distinct_tokens(32), distinct_tokens(32)
    chats = [system + distinct_tokens(32) for _ in range(3)]
    leaver = replica_with([old, *chats, new])

    moves = hand_off(leaver, {"a": ReportingReplica()})

    assert [list(move.chain.tokens) for move in moves] == [system, new, *chats[::-1], old]
    assert sum(move.tokens for move in moves) == len(leaver.kv.hashes) * BLOCK


def test_the_prompt_of_a_running_request_goes_before_idle_ones():
    idle, running = distinct_tokens(64), distinct_tokens(64)
    leaver = replica_with([idle])
    leaver.add(make_request(running, max_tokens=9))
    leaver.step()
    moves = hand_off(leaver, {"a": ReportingReplica()})
    assert [list(move.chain.tokens) for move in moves] == [running, idle]


def test_a_prefix_goes_to_whoever_has_most_of_it_and_not_at_all_if_somebody_has_all():
    partly, wholly = distinct_tokens(320), distinct_tokens(320)
    stayers = {"a": replica_with([wholly]), "b": replica_with([partly[:160]])}
    (move,) = hand_off(replica_with([partly, wholly]), stayers)
    assert (move.receiver, list(move.chain.tokens), move.tokens) == ("b", partly, 160)


def test_full_stayers_each_give_up_only_a_small_share_of_their_pool():
    def full():
        return replica_with([distinct_tokens(160) for _ in range(9)], blocks=90)

    moves = hand_off(full(), {"a": full(), "b": full()})
    gifts = [(move.receiver, move.tokens) for move in moves]
    assert gifts == [("a", 160), ("b", 160), ("a", 80), ("b", 80)]


@pytest.mark.parametrize("changes", [{"max_bytes": 410_000}, {"max_s": 0.3041}])
def test_a_hand_off_keeps_to_its_limits_by_cutting_the_last_prefix(changes):
    leaver = replica_with([distinct_tokens(160) for _ in range(6)])
    moves = hand_off(leaver, {"a": ReportingReplica()}, replace(AMPLE, **changes))
    assert [len(move.chain.tokens) for move in moves] == [160, 160, 80]


def test_the_last_replica_hands_over_nothing():
    assert hand_off(replica_with([distinct_tokens(64)]), {}) == []


def test_a_moved_prefix_keeps_its_tenants_salt():
    leaver, prompt = ReportingReplica(), distinct_tokens(64)
    leaver.serve(prompt, namespace="A")
    (move,) = hand_off(leaver, {"a": replica_with([prompt])})
    assert (move.chain.namespace, move.chain.hashes) == ("A", list(leaver.kv.hashes))


def test_a_list_of_prefixes_outlives_their_eviction():
    prompt = distinct_tokens(128)
    replica = replica_with([prompt], blocks=10)
    prefixes = replica.kv.prefixes()
    replica.serve(distinct_tokens(159))
    assert [list(chain.tokens) for chain in prefixes] == [prompt]


def test_a_new_replica_first_takes_the_prefix_in_heavy_use_and_leaves_room():
    sibling, hot = replica_with([distinct_tokens(160) for _ in range(9)]), distinct_tokens(160)
    for _ in range(4):
        sibling.add(make_request([*hot, 1], max_tokens=9))
    sibling.step()
    sibling.step()
    joiner = ReportingReplica(blocks=100).reporter.report()

    chains = plan_warm_start(sibling.kv.prefixes(), joiner, 2, AMPLE)

    assert list(chains[0].tokens) == hot
    assert [len(chain.tokens) for chain in chains] == [160, 160, 80]
