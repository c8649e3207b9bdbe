import pytest

from warmkv.deployments.routing.scaling import Signals, desired_replicas

IDLE = Signals()


def desired(signals, target=None, requests=1):
    target = len(signals) if target is None else target
    return desired_replicas(signals, target=target, requests=requests, target_ttft_s=2)


@pytest.mark.parametrize(
    ("under", "over"),
    [
        (Signals(queued_s=1.9), Signals(queued_s=2.1)),
        (Signals(slot_share=0.7), Signals(slot_share=0.8)),
        (Signals(kv_share=0.7), Signals(kv_share=0.8)),
    ],
)
def test_queue_slots_and_kv_each_add_a_replica_past_their_target(under, over):
    assert (desired([under] * 4), desired([over] * 4)) == (4, 5)


def test_a_backlog_that_grows_while_replicas_start_does_not_add_ever_more():
    assert desired([Signals(queued_s=30)] * 4) == 8
    assert desired([Signals(queued_s=3000)] * 4, target=8) == 8


def test_one_huge_prompt_does_not_grow_an_otherwise_idle_fleet():
    assert desired([Signals(queued_s=600), IDLE, IDLE]) == 3


def test_a_replica_that_was_just_added_is_not_taken_away_by_the_same_load():
    assert desired([Signals(slot_share=0.76)]) == 2
    assert desired([Signals(slot_share=0.74)], target=2) == 2
    assert desired([Signals(slot_share=0.37)] * 2) == 2
    assert desired([Signals(slot_share=0.2)] * 2) == 1


def test_short_queues_are_no_reason_to_shrink_when_the_rest_could_not_keep_up():
    assert desired([Signals(queued_s=0.05, prefill_share=0.6)] * 2) == 2
    assert desired([Signals(queued_s=0.05, prefill_share=0.2)] * 2) == 1


def test_a_fleet_shrinks_by_a_quarter_at_most_even_when_idle():
    assert desired([IDLE] * 16, requests=0) == 12
    assert desired([Signals(slot_share=0.01)] * 16) == 12


def test_only_a_last_replica_without_any_request_leaves_and_one_request_brings_it_back():
    assert desired([IDLE], requests=0) == 0
    assert desired([IDLE], requests=0.1) == 1
    assert desired([Signals(prefill_share=0.001)], requests=0) == 1
    assert (desired([], requests=0), desired([], requests=50)) == (0, 1)
