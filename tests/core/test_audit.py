"""Each check of the audit can fail."""

import pytest

from tests.support.stand_in import StandInDriver, distinct_tokens
from warmkv.engine.audit import audit, audit_progress
from warmkv.engine.engine import Step
from warmkv.engine.errors import AuditError
from warmkv.engine.kv.block import Lease
from warmkv.engine.kv.token_chain import TokenChain

BLOCKS = 16


class Scene:
    """Free and cached blocks, a request that runs on shared and private ones, and one waiting."""

    def __init__(self):
        driver = StandInDriver(BLOCKS, 4, max_sequences=1)
        driver.run(distinct_tokens(9), max_tokens=1)
        driver.add(distinct_tokens(9))
        driver.add(distinct_tokens(9))
        driver.step()
        self.engine, self.scheduler, self.pool = driver.engine, driver.scheduler, driver.pool
        ((self.sequence, self.lease),) = self.scheduler.running.items()
        (self.waiter,) = self.scheduler.waiting
        self.leaf, self.root = self.pool.cached
        self.shared, _, self.private = (self.pool.blocks[id] for id in self.lease.block_ids)


def forget_a_waiting_request(scene):
    scene.scheduler.waiting.remove(scene.waiter)


def exceed_the_slots(scene):
    scene.scheduler.max_sequences = 0


def run_on_another_lease(scene):
    scene.sequence.lease = Lease(scene.lease.chain)


def rewind_into_a_shared_block(scene):
    scene.sequence.computed = 7


def plan_past_the_lease(scene):
    scene.sequence.planned = 13


def lose_a_free_block(scene):
    scene.pool.free.pop()


def free_a_block_twice(scene):
    scene.pool.free[0] = scene.pool.free[1]


def leak_a_lease(scene):
    scene.engine.kv.allocate(scene.waiter.chain, blocks=1, reusable=0)


def leave_a_stale_index_entry(scene):
    scene.pool.index[0] = scene.private


def keep_a_pin(scene):
    scene.shared.holders += 1


def drop_a_reference(scene):
    scene.private.holders = 0


def free_a_held_block(scene):
    scene.pool.free.pop()
    scene.pool.free.append(scene.private)


def make_a_held_block_evictable(scene):
    del scene.pool.cached[scene.leaf]
    scene.pool.cached[scene.shared] = None


def hand_out_a_writable_block_twice(scene):
    scene.lease.block_ids.append(scene.private.id)
    scene.private.holders += 1


def index_a_block_under_another_hash(scene):
    scene.pool.index[0] = scene.pool.index.pop(scene.leaf.contents.hash)


def evict_a_parent(scene):
    del scene.pool.cached[scene.root]
    scene.pool.forget(scene.root)
    scene.root.holders = 1
    scene.pool.drop(scene.root)


def change_a_shared_blocks_tokens(scene):
    scene.shared.contents = scene.shared.contents._replace(tokens=b"")


def miscount_children(scene):
    scene.leaf.children += 1


def age_a_parent_before_its_child(scene):
    scene.pool.cached.move_to_end(scene.leaf)


SEEN_IN_WINDOWS = [
    (forget_a_waiting_request, "of 2 requests 0 wait and 1 run"),
    (exceed_the_slots, "of 2 requests 1 wait and 1 run"),
    (run_on_another_lease, "not its own"),
    (rewind_into_a_shared_block, "would write to a shared block"),
    (plan_past_the_lease, "would write outside its blocks"),
    (lose_a_free_block, "do not make a pool"),
    (free_a_block_twice, "do not make a pool"),
    (leak_a_lease, "do not make a pool"),
    (leave_a_stale_index_entry, "the index has 5 blocks, not 4"),
    (keep_a_pin, "counts 2 holders, but has 1"),
    (drop_a_reference, "counts 0 holders, but has 1"),
    (free_a_held_block, "free list is wrong"),
    (make_a_held_block_evictable, "eviction order is wrong"),
    (hand_out_a_writable_block_twice, "is writable, but has 2 holders"),
    (index_a_block_under_another_hash, "missing from the index"),
    (evict_a_parent, "outlived its parent"),
    (change_a_shared_blocks_tokens, "does not hold what its holder takes it to"),
]
SEEN_ONLY_IN_FULL = [
    (miscount_children, "miscounts its children"),
    (age_a_parent_before_its_child, "evicted before its children"),
]


def audit_in_windows(engine):
    for first in range(0, BLOCKS, 3):
        audit(engine, range(first, first + 3))


@pytest.mark.parametrize(("corrupt", "message"), SEEN_IN_WINDOWS + SEEN_ONLY_IN_FULL)
def test_a_full_audit_names_the_damage(corrupt, message):
    scene = Scene()
    corrupt(scene)
    with pytest.raises(AuditError, match=message):
        audit(scene.engine)


@pytest.mark.parametrize(("corrupt", "message"), SEEN_IN_WINDOWS)
def test_a_round_of_windows_names_the_damage(corrupt, message):
    scene = Scene()
    audit_in_windows(scene.engine)
    corrupt(scene)
    with pytest.raises(AuditError, match=message):
        audit_in_windows(scene.engine)


def test_windows_find_nothing_wrong_with_requests_that_share_and_preempt():
    driver, prefix = StandInDriver(BLOCKS, 4), distinct_tokens(10)
    for length in range(6):
        driver.add(prefix + distinct_tokens(length), max_tokens=20)
    while driver.engine.has_work:
        driver.step()
        audit_in_windows(driver.engine)
    assert driver.scheduler.preemptions > 0


def test_a_transfer_counts_as_a_holder_only_while_the_engine_knows_it():
    scene = Scene()
    lease = scene.engine.kv.begin_export(scene.lease.chain)
    audit(scene.engine)
    scene.engine.kv.transfers.remove(lease)
    with pytest.raises(AuditError, match="counts 2 holders, but has 1"):
        audit(scene.engine)


@pytest.mark.parametrize("transferred_blocks", [None, 2])
def test_an_empty_step_is_a_stall_while_a_request_could_run(transferred_blocks):
    driver = StandInDriver(4, 4)
    if transferred_blocks:
        driver.engine.begin_import(TokenChain(distinct_tokens(4 * transferred_blocks), 4))
    driver.add(distinct_tokens(5))
    for _ in ("waiting", "running"):
        with pytest.raises(AuditError, match="none is scheduled"):
            audit_progress(driver.engine, Step([], []))
        driver.step()


def test_an_empty_step_is_no_stall_while_a_transfer_holds_the_blocks_that_are_needed():
    driver = StandInDriver(4, 4)
    lease = driver.engine.begin_import(TokenChain(distinct_tokens(12), 4))
    request = driver.add(distinct_tokens(5))
    assert driver.step() == Step([], [])
    driver.engine.kv.end_transfer(lease)
    driver.finish(request)
