"""What the store writes, removes and loads, with a stand-in model and I/O that the test paces."""

import math

import pytest

from tests.support.stand_in import StandInDriver, distinct_tokens
from tests.support.stand_in_store import Folder, StandInStore
from warmkv.engine.kv.reuse import NO_DENSITIES, Outlook
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.reuse_tracker import ReuseTracker
from warmkv.engine.store.budget import DAY_S, WriteBudget

B = 4


class Stored(StandInDriver):
    def __init__(self, quota=1000, *, pool=16, overlaps=True, **options):
        super().__init__(pool, B, overlaps=overlaps)
        self.store = StandInStore(self.engine, quota, **options)
        self.store.keeper.scan()
        self.is_paused = False

    def step(self):
        if not self.is_paused:
            self.store.settle()
        return super().step()

    def serve(self, prompt, max_tokens=1, **fields):
        """Returns the blocks that it hit."""
        request = self.add(prompt, max_tokens=max_tokens, **fields)
        self.finish(request)
        self.store.settle()
        return self.cached_tokens(request) // B

    def restarted(self, **options):
        return Stored(folder=self.store.folder, **options)

    def holds(self, prompt):
        hashes = TokenChain(prompt, B).hashes
        return sum(it.stop - it.start for it in self.catalog.pieces(hashes, 0, len(hashes)))

    @property
    def catalog(self):
        return self.store.keeper.catalog


def prompt_of(blocks):
    return distinct_tokens(blocks * B + 1)


@pytest.mark.parametrize("length", [B - 1, B, B + 1, 3 * B, 3 * B + 1, 7 * B + 2])
def test_after_a_restart_every_reusable_block_hits_and_only_the_rest_is_computed(length):
    first, prompt = Stored(), distinct_tokens(length)
    first.serve(prompt, max_tokens=2 * B)
    second = first.restarted()
    assert second.serve(prompt) == (length - 1) // B
    assert second.runner.computed_tokens == (length - 1) % B + 1


def test_a_prompt_that_parts_from_a_stored_one_inside_a_run_hits_up_to_there():
    first, prompt = Stored(), prompt_of(6)
    first.serve(prompt)
    branch = prompt[: 4 * B] + prompt_of(3)
    assert first.restarted().serve(branch) == 4
    assert first.restarted().serve(branch) == 7


def test_a_load_starts_where_the_pool_ends_and_its_part_is_counted_apart():
    driver, prompt = Stored(), prompt_of(8)
    driver.serve(prompt)
    driver.serve(distinct_tokens(14 * B - 1))
    request = driver.add(prompt, max_tokens=5)
    driver.step_until(lambda: driver.tokens(request))
    sequence = driver.scheduler.sequences[request.id]
    assert (sequence.cached_tokens, sequence.stored_tokens) == (8 * B, 6 * B)
    driver.finish(request)


def test_a_missing_middle_run_gives_a_hit_up_to_the_gap_and_is_written_again():
    first, prompt = Stored(), prompt_of(9)
    first.serve(prompt)
    del first.store.folder.files["1"]
    assert first.restarted().serve(prompt) == 3
    assert first.restarted().serve(prompt) == 9


def test_a_burst_on_a_stored_prefix_loads_it_once():
    first, prompt = Stored(), prompt_of(9)
    first.serve(prompt)
    second = first.restarted()
    second.finish(*(second.add(prompt, max_tokens=2, seed=seed) for seed in range(5)))
    assert second.store.loader.loaded_blocks == 9


def test_a_waiting_requests_blocks_are_read_before_it_is_admitted():
    first, prompt = Stored(), prompt_of(6)
    first.serve(prompt)
    second = first.restarted()
    blocker, request = second.add(prompt_of(12), max_tokens=6), second.add(prompt, max_tokens=1)
    second.step_until(lambda: len(second.tokens(blocker)) == 3)
    assert not second.is_running(request)
    second.is_paused = True
    second.finish(blocker, request)
    assert second.cached_tokens(request) == 6 * B


def test_others_go_on_beside_a_read_that_hangs_and_its_request_then_computes():
    first, prompt = Stored(), prompt_of(6)
    first.serve(prompt)
    second = first.restarted()
    second.is_paused = True
    held, other = second.add(prompt, max_tokens=2), second.add(prompt_of(2), max_tokens=9)
    second.step_until(lambda: second.finish_reason(other))
    assert not second.tokens(held)
    second.store.block_s = math.inf
    second.finish(held, other)
    assert second.cached_tokens(held) == 0


def test_nothing_is_read_from_a_store_that_is_slower_than_computing():
    first, prompt = Stored(), prompt_of(6)
    first.serve(prompt)
    slow, quick = first.restarted(), first.restarted()
    slow.store.block_s, quick.store.block_s = 1.1 * B / 30_000, 0.9 * B / 30_000
    assert (slow.serve(prompt), quick.serve(prompt)) == (0, 6)


@pytest.mark.parametrize("reads", range(3))
def test_an_abort_during_a_load_leaves_nothing_behind(reads):
    first, prompt = Stored(), prompt_of(9)
    first.serve(prompt)
    second = first.restarted()
    second.is_paused = True
    request = second.add(prompt, max_tokens=2)
    second.step()
    for _ in range(reads):
        second.store.finish_read()
    second.step()
    second.abort(request)
    assert (len(second.kv.hashes), second.store.loader.loads) == (3 * reads, {})
    second.is_paused = False
    assert second.serve(prompt) == 9


def test_blocks_that_are_reused_while_they_are_copied_are_not_stored():
    driver, prompt = Stored(), prompt_of(2)
    driver.is_paused = True
    driver.run(prompt, max_tokens=1)

    def overwrite_the_pool():
        driver.store.while_copying = lambda: None
        driver.run(distinct_tokens(16 * B - 1), max_tokens=1)

    driver.store.while_copying = overwrite_the_pool
    driver.store.settle()
    assert driver.holds(prompt) == 0
    assert driver.store.keeper.skipped_blocks["evicted"] == 2


def test_a_long_request_is_stored_while_it_runs():
    driver, prompt = Stored(), prompt_of(6)
    request = driver.add(prompt, max_tokens=30)
    driver.step_until(lambda: len(driver.tokens(request)) == 3)
    assert driver.holds(prompt) == 6


def test_the_blocks_of_a_request_with_nan_leave_the_store():
    driver, prompt = Stored(overlaps=False), prompt_of(6)
    driver.serve(prompt)
    driver.runner.next_failure = "row"
    assert driver.finish_reason(driver.run(prompt, max_tokens=1)) == "error"
    driver.store.settle()
    assert not driver.store.folder.files


def test_a_full_store_gives_up_the_end_of_its_least_recently_used_prefix():
    driver, (old, used, new) = Stored(quota=15, pool=32), (prompt_of(6) for _ in range(3))
    for prompt in (used, old, used, new):
        driver.serve(prompt)
    assert [driver.holds(it) for it in (old, used, new)] == [3, 6, 6]


def test_a_prefix_longer_than_the_quota_keeps_its_start():
    driver, prompt = Stored(quota=7), prompt_of(12)
    driver.serve(prompt)
    assert driver.holds(prompt) == 6


def test_two_stores_keep_one_quota_and_spare_what_the_other_uses():
    folder, hot = Folder(), prompt_of(3)
    one, other = Stored(96, folder=folder), Stored(96, folder=folder)
    for _ in range(100):
        one.serve(hot)
        for driver in (one, other):
            driver.serve(prompt_of(5))
            assert sum(run.size_bytes for run, _ in folder.files.values()) <= 96 + 96 // 16 + 3
    assert one.store.keeper.written_blocks == 3 + 100 * 5
    assert one.restarted().serve(hot) == 3


def test_a_tight_budget_is_kept_for_prefixes_seen_before_and_a_flush_ignores_it():
    driver = Stored(pool=64, blocks_per_day=48)  # a burst of 12
    driver.scheduler.reuse = ReuseTracker(driver.kv, driver.store.folder.clock)
    early, once, twice, late = (prompt_of(6) for _ in range(4))
    for prompt in (early, once, twice, twice, late, late):
        driver.serve(prompt)
    assert [driver.holds(it) for it in (early, once, twice, late)] == [6, 0, 6, 0]
    driver.store.flush()
    assert [driver.holds(it) for it in (once, late)] == [6, 6]


def test_a_preemption_is_no_sighting():
    driver, prompts = Stored(pool=8), [prompt_of(2) for _ in range(3)]
    driver.scheduler.reuse = reuse = ReuseTracker(driver.kv, driver.store.folder.clock)
    driver.finish(*(driver.add(prompt, max_tokens=20) for prompt in prompts))
    assert driver.scheduler.preemptions
    assert {reuse._history.outlook(TokenChain(it, B).hashes).classes[0] for it in prompts} == {1}


def test_an_ingresss_outlook_counts_as_having_been_seen():
    driver, prompt = Stored(blocks_per_day=16), prompt_of(3)
    driver.serve(prompt, outlook=Outlook(bytes([1, 1, 1, 0]), NO_DENSITIES))
    assert driver.holds(prompt) == 3


def test_what_another_store_writes_counts_against_the_budget():
    one = Stored(blocks_per_day=48)
    other, prompt = one.restarted(blocks_per_day=48), prompt_of(3)
    one.serve(prompt_of(6))
    other.store.keeper.scan()
    other.serve(prompt)
    assert other.holds(prompt) == 0


def test_a_flush_into_a_small_store_keeps_the_most_recent_prefix():
    driver, prompts = Stored(quota=6, pool=64, blocks_per_day=0), [prompt_of(6) for _ in range(3)]
    for prompt in prompts:
        driver.serve(prompt)
    driver.store.flush()
    assert list(map(driver.holds, prompts)) == [0, 0, 6]


def test_the_budget_allows_a_burst_and_then_its_daily_rate():
    now, written = 0, 0
    budget = WriteBudget(4000, lambda: now)
    for now in range(0, 10 * DAY_S + 1, 600):  # noqa: B007
        while budget.allows(10, is_seen_before=True):
            budget.spend(10)
            written += 10
    assert written == pytest.approx(1000 + 10 * 4000, abs=10)
