"""The seeded simulation passes on the real engine, and fails on each fault planted in it."""

import re
from unittest import mock

import pytest

from tests.support import engine_simulation
from tests.support.engine_simulation import SimulationError, simulate
from warmkv.engine.engine import Engine
from warmkv.engine.kv.block_pool import BlockPool
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.kv.view import BlockView
from warmkv.engine.scheduler import scheduler as scheduler_module
from warmkv.engine.scheduler.adapter_slots import Slot
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.speculation.model import ModelSource
from warmkv.engine.store.run_file import RunFile

STEPS = 60_000


def test_random_traffic_never_leaks_stalls_or_changes_an_answer():
    seen = simulate(first_seed=0, steps=STEPS)
    paths = [
        "forgotten prefixes",
        "cache hits",
        "accepted drafts",
        "rejected drafts",
        "drafts of a model",
        "evictions",
        "blocks loaded",
        "blocks evicted before they were stored",
        "preemptions",
        "steps planned ahead",
        "steps with a request that overtook",
        "adapters evicted",
        "adapters that failed to load",
        "exports",
        "imports",
        "refreshes",
        "resumed requests",
        "scored prompts",
        "seeds with colliding hashes",
        *(f"finishes: {reason}" for reason in ("stop", "length", "abort", "error")),
    ]
    assert [path for path in paths if seen[path] < 10] == []


def a_misstakes_no_reference(patch):
    take = BlockPool.take

    def take_without_reference(pool):
        block = take(pool)
        block.holders = 0
        return block

    patch.setattr(BlockPool, "take", take_without_reference)


def a_full_pool_does_not_evict(patch):
    patch.setattr(BlockPool, "available", property(lambda pool: len(pool.free)))


def a_refused_admission_keeps_its_pins(patch):
    allocate = KVCacheManager.allocate

    def allocate_or_keep_pins(kv, chain, **options):
        lease = allocate(kv, chain, **options)
        if lease is None:
            for block in kv._pool.match(chain, options["reusable"]):
                kv._pool.hold(block)
        return lease

    patch.setattr(KVCacheManager, "allocate", allocate_or_keep_pins)


def blocks_are_committed_before_they_are_written(patch):
    start_running = Scheduler._start_running

    def start_and_commit(scheduler, sequence, overtaken):
        if lease := start_running(scheduler, sequence, overtaken):
            scheduler.kv.commit(lease, len(sequence.tokens))
        return lease

    patch.setattr(Scheduler, "_start_running", start_and_commit)


def a_hash_alone_makes_a_hit(patch):
    def match_unproven(pool, chain, max_blocks):
        found = [pool.index.get(block_hash) for block_hash in chain.hashes[:max_blocks]]
        return found[: [*found, None].index(None)]

    patch.setattr(BlockPool, "match", match_unproven)


def an_import_does_not_wait_for_the_running_step(patch):
    begin_import = Engine.begin_import

    def begin_at_once(engine, chain, start):
        in_flight, engine.in_flight = engine.in_flight, None
        lease = begin_import(engine, chain, start)
        engine.in_flight = in_flight
        return lease

    patch.setattr(Engine, "begin_import", begin_at_once)


def a_refusal_stops_every_tenant(patch):
    patch.setattr(scheduler_module, "MAX_REFUSALS", 0)


def a_preemption_may_admit_nobody(patch):
    victims_for = Scheduler._victims_for
    admit = Scheduler._admit

    def admit_and_preempt(scheduler):
        awaited = admit(scheduler)
        if (first := next(iter(scheduler.waiting), None)) and not victims_for(scheduler, first):
            for victim in scheduler._giving_way_to(first)[:1]:
                scheduler._preempt(victim)
        return awaited

    patch.setattr(Scheduler, "_admit", admit_and_preempt)


def a_draft_counts_though_the_one_before_it_was_wrong(patch):
    verify = Scheduler._verify

    def verify_alone(scheduler, chunk):
        return verify(scheduler, chunk) or chunk.start > chunk.sequence.computed

    patch.setattr(Scheduler, "_verify", verify_alone)


def a_rejected_draft_keeps_its_block(patch):
    def verify_without_trimming(scheduler, chunk):
        with mock.patch.object(scheduler.kv, "trim"):
            return verify(scheduler, chunk)

    verify = Scheduler._verify
    patch.setattr(Scheduler, "_verify", verify_without_trimming)


def a_draft_model_trusts_any_slot_that_it_has_written(patch):
    lacking = ModelSource._lacking

    def lacking_by_position(source, draft):
        source._factors[:] = 0
        return lacking(source, draft)

    patch.setattr(ModelSource, "_lacking", lacking_by_position)


def a_copy_for_the_store_is_not_checked_afterwards(patch):
    patch.setattr(BlockView, "is_intact", lambda blocks: True)


def a_stored_run_is_not_proved(patch):
    patch.setattr(RunFile, "prove", lambda *_: None)


def a_step_does_not_wait_for_its_adapter(patch):
    patch.setattr(Slot, "is_ready", True)


FAULTS = [
    a_step_does_not_wait_for_its_adapter,
    a_copy_for_the_store_is_not_checked_afterwards,
    a_stored_run_is_not_proved,
    a_draft_counts_though_the_one_before_it_was_wrong,
    a_rejected_draft_keeps_its_block,
    a_draft_model_trusts_any_slot_that_it_has_written,
    a_refusal_stops_every_tenant,
    a_preemption_may_admit_nobody,
    a_misstakes_no_reference,
    a_full_pool_does_not_evict,
    a_refused_admission_keeps_its_pins,
    blocks_are_committed_before_they_are_written,
    a_hash_alone_makes_a_hit,
    an_import_does_not_wait_for_the_running_step,
]


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_caught_and_its_seed_replays_it(plant):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        with pytest.raises(SimulationError) as found:
            simulate(first_seed=0, steps=STEPS)
        seed = int(re.search(r"--first-seed (\d+)", str(found.value))[1])
        with pytest.raises(SimulationError) as replayed:
            simulate(first_seed=seed, steps=1)
    assert str(replayed.value) == str(found.value)
    assert simulate(first_seed=seed, steps=1)["seeds"] == 1


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_shows_in_answers_or_stalls_even_without_the_audit(plant, monkeypatch):
    monkeypatch.setattr(engine_simulation, "audit", lambda engine: None)
    monkeypatch.setattr(engine_simulation, "assert_clean", lambda engine: None)
    plant(monkeypatch)
    with pytest.raises(SimulationError):
        simulate(first_seed=0, steps=STEPS)


def test_a_policy_that_would_evict_a_parent_first_is_caught(monkeypatch):
    monkeypatch.setattr(TokenChain, "reuse_class", lambda chain, index: min(index, 5))
    with pytest.raises(SimulationError, match="before its children"):
        simulate(first_seed=0, steps=STEPS)
