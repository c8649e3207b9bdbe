"""What may be a cache hit, and what must not."""

import pytest

from tests.support.engine_simulation import weak_hashes
from tests.support.stand_in import distinct_tokens, expected_prompt_logprobs, true_kv
from warmkv.engine.kv.token_chain import TokenChain

BLOCK = 4


@pytest.mark.parametrize(
    ("length", "cached"), [(BLOCK - 1, 0), (BLOCK, 0), (BLOCK + 1, BLOCK), (2 * BLOCK, BLOCK)]
)
def test_a_repeated_prompt_computes_its_last_token_and_writes_no_shared_block(
    start, length, cached
):
    driver, prompt = start(16, BLOCK), distinct_tokens(length)
    first = driver.run(prompt, max_tokens=6)
    shared = [block.id for block in driver.pool.index.values()]
    before = driver.runner.read(shared)

    second = driver.add(prompt, max_tokens=6)
    (chunk,) = driver.step().plan
    assert (chunk.start, chunk.stop) == (cached, length)
    assert not set(chunk.lease.block_ids[chunk.lease.shared :]) & set(shared)
    driver.finish(first, second)
    assert driver.cached_tokens(second) == cached
    assert driver.runner.read(shared) == before


def test_twins_share_one_copy_which_outlives_either_of_them(start):
    driver, prompt = start(14, BLOCK), distinct_tokens(3)
    leaver, survivor = driver.add(prompt, max_tokens=10), driver.add(prompt, max_tokens=16)
    driver.step_until(lambda: driver.finish_reason(leaver))
    assert len(driver.kv.hashes) == 3
    assert driver.kv.stats().cached == 0  # the leaver's copies were merged, not left to age

    # Overwrite every block that the survivor does not hold.
    flood = driver.add(distinct_tokens((driver.kv.available - 1) * BLOCK), max_tokens=1)
    driver.step_until(lambda: driver.finish_reason(flood))
    third = driver.add(prompt + driver.tokens(leaver), max_tokens=2)
    driver.finish(leaver, survivor, flood, third)
    assert driver.cached_tokens(third) == 3 * BLOCK


def test_an_evicted_prefix_misses(start):
    driver, x, y = start(3, BLOCK), distinct_tokens(9), distinct_tokens(9)
    requests = [driver.run(prompt, max_tokens=2) for prompt in (x, x, y, x)]
    driver.finish(*requests)
    assert [driver.cached_tokens(request) for request in requests] == [0, 8, 0, 0]


def test_the_index_never_outgrows_the_pool(start):
    driver = start(3, BLOCK)
    for _ in range(3000):
        driver.run(distinct_tokens(9), max_tokens=1)
        assert len(driver.kv.hashes) <= 3
    assert driver.kv.stats().evicted > 5000
    driver.finish()


def test_eviction_takes_the_least_recently_used_prefix_tail_first(start):
    driver, reused, aged = start(7, BLOCK), distinct_tokens(13), distinct_tokens(13)
    for prompt in (reused, aged, reused, distinct_tokens(9)):
        driver.run(prompt, max_tokens=1)
    kept = [driver.kv.match(TokenChain(prompt, BLOCK)) for prompt in (reused, aged)]
    assert kept == [3, 1]


def test_equal_hashes_alone_make_no_hit(start):
    driver, a, b = start(16, BLOCK), distinct_tokens(BLOCK), distinct_tokens(BLOCK)
    with weak_hashes(bits=0):
        requests = [
            driver.run([*a, *a, 0], max_tokens=9),
            driver.run([*b, *a, 0], max_tokens=9),
            driver.run([*a, *a, 0], max_tokens=9, namespace="other"),
            driver.run([*a, *a, 0], max_tokens=9),
        ]
        driver.finish(*requests)
    # The second `a` has the first one's hash and tokens, and differs only in its parent.
    assert [driver.cached_tokens(request) for request in requests] == [0, 0, 0, BLOCK]


def test_equal_blocks_under_different_parents_are_not_shared(start):
    driver = start(16, BLOCK)
    a, b, tail = (distinct_tokens(BLOCK) for _ in range(3))
    requests = [driver.run(prompt) for prompt in ([*a, *tail, 0], [*b, 0], [*b, *tail, 0])]
    driver.finish(*requests)
    assert driver.cached_tokens(requests[-1]) == BLOCK


def test_blocks_planned_but_never_computed_are_not_matched(start):
    driver, prompt = start(16, BLOCK), distinct_tokens(3 * BLOCK + 1)
    aborted = driver.add(prompt)
    assert driver.scheduler.schedule()
    driver.abort(aborted)
    resent = driver.add(prompt)
    driver.finish(resent)
    assert driver.cached_tokens(resent) == 0


@pytest.mark.parametrize("ends_by", ["length", "stop"])
def test_a_block_filled_by_the_last_sampled_token_is_not_matched(start, ends_by):
    prompt, probe = distinct_tokens(BLOCK + 1), start(16, BLOCK)
    answer = probe.tokens(probe.run(prompt, max_tokens=3))
    ending = {"max_tokens": 3} if ends_by == "length" else {"stop_token_ids": answer[-1:]}
    driver = start(16, BLOCK)
    first = driver.run(prompt, **ending)
    follow_up = driver.add([*prompt, *answer, 0])
    driver.finish(first, follow_up)
    assert driver.finish_reason(first) == ends_by
    assert driver.cached_tokens(follow_up) == BLOCK


def test_a_requests_own_blocks_are_no_hits_after_chunking_and_preemption(start):
    driver = start(12, BLOCK, max_step_tokens=5)
    requests = [driver.add(distinct_tokens(9), max_tokens=20) for _ in range(6)]
    driver.finish(*requests)
    assert driver.scheduler.preemptions > 0
    assert {update.cached_tokens for each in driver.updates.values() for update in each} == {0}


def test_only_requests_with_one_salt_share_blocks(start):
    driver, prompt = start(32, BLOCK), distinct_tokens(9)
    requests = [
        driver.run(prompt, namespace=namespace) for namespace in ("a", "a", "b", "", "\udc80")
    ]
    driver.finish(*requests)
    assert [driver.cached_tokens(request) for request in requests] == [0, 8, 0, 0, 0]


@pytest.mark.parametrize("budget", [16, 256])
def test_a_burst_on_one_prefix_computes_it_once_and_holds_up_nobody_else(start, budget):
    driver, prefix = start(64, BLOCK, max_step_tokens=budget), distinct_tokens(40)
    burst = [driver.add([*prefix, last], max_tokens=1) for last in range(6)]
    unrelated = driver.add(distinct_tokens(5), max_tokens=1)
    assert unrelated in [chunk.sequence.request for chunk in driver.step().plan]
    driver.finish(*burst, unrelated)
    assert driver.runner.computed_tokens == len(prefix) + 6 + 5


def test_a_burst_goes_on_when_the_request_that_computes_its_prefix_is_aborted(start):
    driver, prompt = start(64, BLOCK, max_step_tokens=8), distinct_tokens(41)
    leader, *followers = [driver.add(prompt) for _ in range(3)]
    driver.step()
    driver.abort(leader)
    driver.finish(*followers)


def test_a_cached_prompt_does_not_wait_for_a_request_that_scores_it(start):
    driver, prompt = start(64, BLOCK, max_step_tokens=8), distinct_tokens(81)
    driver.run(prompt, max_tokens=1)
    scoring, plain = driver.add(prompt, prompt_logprobs=0), driver.add(prompt)
    driver.step()
    assert driver.is_running(plain)
    driver.finish(scoring, plain)


def test_with_caching_off_nothing_is_kept_or_waited_for(start):
    driver, prompt = start(32, BLOCK, caching=False), distinct_tokens(9)
    requests = [driver.run(prompt), driver.add(prompt), driver.add(prompt)]
    assert len(driver.step().plan) == 2
    driver.finish(*requests)
    assert [driver.cached_tokens(request) for request in requests] == [0, 0, 0]
    assert driver.kv.stats()[:3] == (32, 0, 0)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_prompt_logprobs_are_whole_on_a_cached_prompt_and_across_a_preemption(start, max_tokens):
    driver, prompt = start(12, 2, max_step_tokens=3), distinct_tokens(16)
    driver.run(prompt, max_tokens=1)
    decoder = driver.add(distinct_tokens(2), max_tokens=20)
    driver.step()
    scored = driver.add(prompt, prompt_logprobs=0, max_tokens=max_tokens)
    driver.step_until(lambda: driver.scheduler.preemptions)
    assert not driver.updates[scored.id]
    driver.finish(decoder, scored)
    first, *later = [update.prompt_logprobs for update in driver.updates[scored.id]]
    assert first == expected_prompt_logprobs(scored)
    assert not any(later)


def test_an_exported_prefix_survives_any_pressure_until_its_transfer_ends(start):
    driver, prompt = start(6, BLOCK), distinct_tokens(3 * BLOCK)
    driver.run(prompt, max_tokens=1)
    lease = driver.engine.kv.begin_export(TokenChain(prompt + distinct_tokens(8), BLOCK))
    passing = [driver.run(distinct_tokens(9), max_tokens=3) for _ in range(3)]
    outgrowing = driver.add(distinct_tokens(9), max_tokens=10)
    driver.step_until(lambda: driver.scheduler.preemptions)
    # It waits without spinning, so that the step loop can tell a transfer that never ends.
    assert [driver.step().plan for _ in range(3)] == [[], [], []]
    assert driver.runner.read(lease.block_ids) == true_kv(prompt, "")
    driver.engine.kv.end_transfer(lease)
    driver.finish(*passing, outgrowing)


@pytest.mark.parametrize("written", [True, False])
def test_imported_blocks_are_hits_only_once_they_are_all_written(start, written):
    driver, prompt = start(16, BLOCK), distinct_tokens(3 * BLOCK + 1)
    driver.run(prompt[: BLOCK + 1], max_tokens=1)
    chain = TokenChain(prompt, BLOCK)
    lease = driver.engine.begin_import(chain)
    assert (lease.shared, len(lease.block_ids), driver.kv.match(chain)) == (1, 3, 1)
    if written:
        driver.runner.write(lease.block_ids, true_kv(prompt[:-1], ""), start=BLOCK)
    driver.engine.kv.end_transfer(lease, written=written)
    request = driver.add(prompt)
    driver.finish(request)
    assert driver.cached_tokens(request) == (3 if written else 1) * BLOCK


def test_an_import_is_not_overwritten_by_the_last_step_of_an_aborted_request(start):
    driver, prompt = start(2, BLOCK), distinct_tokens(BLOCK + 1)
    aborted = driver.add(distinct_tokens(2 * BLOCK - 1))
    driver.step()
    driver.abort(aborted)
    lease = driver.engine.begin_import(TokenChain(prompt, BLOCK))
    driver.runner.write(lease.block_ids, true_kv(prompt[:-1], ""), start=0)
    driver.engine.kv.end_transfer(lease, written=True)
    request = driver.add(prompt)
    driver.finish(request)
    assert driver.cached_tokens(request) == BLOCK


def test_an_import_takes_no_block_that_running_requests_are_about_to_need(start):
    driver = start(4, BLOCK)
    request = driver.add(distinct_tokens(5), max_tokens=6)
    driver.step()
    assert driver.engine.begin_import(TokenChain(distinct_tokens(2 * BLOCK), BLOCK)) is None
    driver.finish(request)
