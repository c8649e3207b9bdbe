"""Each check that the audit adds for hybrid models can fail."""

from array import array

import pytest

from tests.support.stand_in import StandInDriver, distinct_tokens
from warmkv.engine.audit import audit
from warmkv.engine.errors import AuditError
from warmkv.engine.kv.block import Lease
from warmkv.engine.kv.hybrid.layout import HybridLayout


def add_to(owner, name, amount):
    setattr(owner, name, getattr(owner, name) + amount)


def state_of(pool):
    return next(iter(pool.states.values()))


def lend_to_nobody(pool, lease):
    pool.lend(Lease(lease.chain), pool.take_ids(1))


def lose_a_block_of_a_state(pool, lease):
    pool.give_back([state_of(pool).block_ids.pop()])
    pool.idle_blocks -= 1


def swap_window_blocks(pool, lease):
    lease.window_ids[:2] = array("i", reversed(lease.window_ids[:2]))


FAULTS = {
    "slot is lost": lambda pool, lease: add_to(lease, "slot", 1),
    "miscounts its evictable": lambda pool, lease: add_to(pool, "idle_blocks", 1),
    "miscounts its loans": lambda pool, lease: add_to(pool, "lent_blocks", 1),
    "loan has outlived": lend_to_nobody,
    "has outlived it": lambda pool, lease: setattr(state_of(pool), "contents", None),
    "holders, but has": lambda pool, lease: add_to(lease.windows[0], "holders", 1),
    "blocks, not 2": lose_a_block_of_a_state,
    "eviction order is wrong": lambda pool, lease: state_of(pool).ends.clear(),
    "snapshot that has gone": lambda pool, lease: pool.snapshots.clear(),
    "lacks a part": lambda pool, lease: next(iter(pool.snapshots.values())).pop(0),
    "behind its window": lambda pool, lease: add_to(lease, "window_start", -1),
    "does not match its blocks": lambda pool, lease: add_to(lease, "window_stop", 1),
    "does not hold what": swap_window_blocks,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    driver = StandInDriver(100, 4, layout=HybridLayout(window_tables=2, window=2, state=2))
    request = driver.add(distinct_tokens(18), max_tokens=30)
    driver.step_until(lambda: len(driver.tokens(request)) == 12)
    (lease,) = driver.scheduler.running.values()
    FAULTS[message](driver.pool, lease)
    with pytest.raises(AuditError, match=message):
        audit(driver.engine)
