"""The simulation passes with windows and snapshots, and fails on each fault planted in them."""

from array import array
from unittest import mock

import pytest

from tests.support import engine_simulation
from tests.support.engine_simulation import SimulationError, simulate
from tests.support.hybrid_simulation import HybridEpisode
from warmkv.engine.kv.block_pool import BlockPool
from warmkv.engine.kv.hybrid import sliding_window
from warmkv.engine.kv.hybrid.manager import HybridCacheManager
from warmkv.engine.kv.hybrid.pool import HybridPool

STEPS = 10_000


def test_random_traffic_never_leaks_stalls_or_changes_an_answer():
    seen = simulate(0, STEPS, HybridEpisode)
    paths = [
        "cache hits",
        "blocks loaded",
        "evictions",
        "exported snapshots",
        "imports of snapshots",
        "preemptions",
        "rejected drafts",
        "replayed draft tokens",
        "snapshots without room",
        "steps planned ahead",
        "steps with a window that has moved",
        "tokens that lacked a snapshot",
    ]
    assert [path for path in paths if seen[path] < 10] == []


def wrap(patch, owner, name):
    """The decorated function replaces a method, and takes that as its first argument."""
    method = getattr(owner, name)
    return lambda new: patch.setattr(owner, name, lambda *args, **kw: new(method, *args, **kw))


def a_slot_is_not_given_back(patch):
    @wrap(patch, HybridCacheManager, "_end")
    def end(method, kv, lease, *, discard):
        lease.slot = None if discard else lease.slot
        method(kv, lease, discard=discard)


def a_passed_window_stays_held(patch):
    @wrap(patch, sliding_window, "slide")
    def slide(method, pool, lease, start):
        with mock.patch.object(pool, "unpin"):
            method(pool, lease, start)


def a_rejected_draft_loses_its_window_blocks(patch):
    @wrap(patch, sliding_window, "cut")
    def cut(method, pool, lease, stop):
        with mock.patch.object(pool, "give_back"):
            method(pool, lease, stop)


def a_second_copy_of_a_snapshot_is_lost(patch):
    @wrap(patch, HybridPool, "attach")
    def attach(method, pool, attached, block, block_ids):
        return method(pool, attached, block, array("i") if block in attached else block_ids)


def a_snapshot_outlives_its_block(patch):
    patch.setattr(HybridPool, "forget", BlockPool.forget)


def a_hit_does_not_restore_its_state(patch):
    patch.setattr(HybridCacheManager, "_restore", lambda *_: None)


def a_state_is_saved_under_an_earlier_boundary(patch):
    @wrap(patch, HybridCacheManager, "_save")
    def save(method, kv, lease, boundary):
        saved_at = lease.saved_at
        method(kv, lease, boundary)
        lease.saved_at = lease.saved_at if lease.points else saved_at


def accepted_drafts_are_not_replayed(patch):
    @wrap(patch, HybridCacheManager, "begin_step")
    def begin_step(method, kv, plan):
        method(kv, plan)
        for chunk in plan:
            chunk.lease.replayed = 0


LEAKS = [
    a_slot_is_not_given_back,
    a_passed_window_stays_held,
    a_rejected_draft_loses_its_window_blocks,
    a_second_copy_of_a_snapshot_is_lost,
    a_snapshot_outlives_its_block,
]
WRONG_STATES = [
    a_hit_does_not_restore_its_state,
    a_state_is_saved_under_an_earlier_boundary,
    accepted_drafts_are_not_replayed,
]
FIRST_SEEDS = {a_rejected_draft_loses_its_window_blocks: 17}  # any would do, but take longer


@pytest.mark.parametrize("plant", LEAKS)
def test_the_audit_catches_a_planted_leak(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(SimulationError, match=r"^AuditError.*hybrid_simulation --first-seed"):
        simulate(FIRST_SEEDS.get(plant, 7), STEPS, HybridEpisode)


@pytest.mark.parametrize("plant", WRONG_STATES)
def test_a_wrong_state_shows_in_an_answer(plant, monkeypatch):
    monkeypatch.setattr(engine_simulation, "audit", lambda engine: None)
    plant(monkeypatch)
    with pytest.raises(SimulationError, match="has changed"):
        simulate(FIRST_SEEDS.get(plant, 7), STEPS, HybridEpisode)
