"""A pool that runs out makes requests wait. It never leaks, stalls or fails them."""

import pytest

from tests.support.engines import make_request
from tests.support.pool_turnover import FULL_SIZE, turn_pool_over
from tests.support.stand_in import distinct_tokens, expected_answer, stand_in_engine
from warmkv.engine.engine import Step
from warmkv.engine.errors import RequestError
from warmkv.engine.kv.token_chain import TokenChain


def state_of_cache(pool):
    return [(block.id, block.contents) for block in pool.cached], pool.evictions


@pytest.mark.parametrize("block_size", [256, 8])
def test_prompts_shorter_than_a_block_give_their_blocks_back(start, block_size):
    driver = start(65, block_size, max_sequences=256, max_step_tokens=512)
    prompts = [distinct_tokens(length) for length in (3, 5, 7)]
    driver.finish(*[driver.add(prompt, max_tokens=20) for prompt in prompts * 30])


def test_an_idle_step_is_an_ordinary_result(start):
    driver = start(4, 4)
    assert driver.step() == Step([], [])
    driver.finish(driver.add([1, 2]))
    assert driver.step() == Step([], [])


def test_a_full_pool_evicts_old_prefixes_and_keeps_a_hot_one():
    block_size = FULL_SIZE["block_size"]
    engine = stand_in_engine(
        FULL_SIZE["kv_cache_tokens"] // block_size,
        block_size,
        max_sequences=FULL_SIZE["max_num_seqs"],
        max_step_tokens=2048,
    )
    for request, updates in turn_pool_over(engine, audit_every=100):
        answer, _ = expected_answer(request, engine.scheduler.limits)
        assert [(update.token, update.logprobs) for update in updates] == answer


def test_a_request_that_matches_but_does_not_fit_pins_nothing_while_it_waits(start):
    driver = start(12, 64, max_step_tokens=1024)
    prefix = distinct_tokens(3 * 64)
    driver.run([*prefix, 0], max_tokens=1)
    holder = driver.add(distinct_tokens(6 * 64 + 1), max_tokens=60)
    driver.step()
    head = driver.add(prefix + distinct_tokens(3 * 64))
    before = state_of_cache(driver.pool), driver.kv.stats()[:3]
    for _ in range(50):
        driver.step()
        assert not driver.is_running(head)
        assert (state_of_cache(driver.pool), driver.kv.stats()[:3]) == before
    driver.finish(holder, head)
    assert driver.cached_tokens(head) == len(prefix)


def test_matched_blocks_do_not_also_count_as_room_for_the_rest(start):
    driver = start(8, 4)
    prefix = distinct_tokens(8)
    driver.run(prefix + distinct_tokens(12), max_tokens=1)
    transfer = driver.engine.begin_import(TokenChain(distinct_tokens(12), 4))
    assert driver.kv.stats()[:3] == (0, 5, 3)
    before = state_of_cache(driver.pool)

    request = driver.add(prefix + distinct_tokens(16), max_tokens=1)
    assert driver.step() == Step([], [])
    assert state_of_cache(driver.pool) == before
    driver.engine.kv.end_transfer(transfer)
    driver.finish(request)
    assert driver.cached_tokens(request) == len(prefix)


def test_an_admission_does_not_evict_the_match_of_one_admitted_beside_it(start):
    driver = start(6, 4)
    prefix = distinct_tokens(12)
    driver.run(prefix, max_tokens=1)
    matching = driver.add([*prefix, 0], max_tokens=2)
    greedy = driver.add(distinct_tokens(16), max_tokens=2)
    driver.step()
    assert driver.is_running(matching)
    assert not driver.is_running(greedy)
    assert driver.kv.stats().evicted == 0
    driver.finish(matching, greedy)
    assert driver.cached_tokens(matching) == len(prefix)


def test_a_prompt_that_cannot_fit_beside_a_decoder_is_not_admitted_and_preempted_in_turns(start):
    driver = start(10, 4, max_step_tokens=8)
    decoder = driver.add(distinct_tokens(21), max_tokens=15)
    driver.step_until(lambda: driver.tokens(decoder))
    assert driver.kv.stats().in_use == 6
    chunked = driver.add(distinct_tokens(24), max_tokens=4)
    for _ in range(14):
        assert [update.request_id for update in driver.step().updates] == [decoder.id]
    driver.finish(decoder, chunked)
    assert driver.scheduler.preemptions == 0


def test_the_oldest_request_advances_in_every_step_while_others_are_preempted(start):
    driver = start(10, 4)
    oldest, *others = [driver.add(distinct_tokens(4), max_tokens=36) for _ in range(4)]
    stood_still = 0
    while not driver.finish_reason(oldest):
        advanced = oldest.id in [update.request_id for update in driver.step().updates]
        stood_still = 0 if advanced else stood_still + 1
        assert stood_still <= driver.runner.overlaps  # a step that is planned ahead reports later
    driver.finish(oldest, *others)
    assert driver.scheduler.preemptions >= 3


def test_a_preempted_request_keeps_no_place_budget_or_block_in_the_plan(start):
    driver = start(12, 2, max_step_tokens=3)
    decoder = driver.add(distinct_tokens(2), max_tokens=20)
    driver.step()
    victim = driver.add(distinct_tokens(16), max_tokens=2)
    plans = []
    while not driver.scheduler.preemptions:
        plans.append([chunk.sequence.request for chunk in driver.step().plan])
    assert any(victim in plan for plan in plans)
    assert plans[-1] == [decoder]
    (lease,) = driver.scheduler.running.values()
    assert driver.kv.stats().in_use == len(lease.block_ids)
    driver.finish(decoder, victim)


def test_the_result_of_a_request_preempted_while_its_step_runs_is_dropped(start):
    driver = start(8, 4, max_sequences=2)
    first, victim = [driver.add(distinct_tokens(5), max_tokens=8, tenant="a") for _ in range(2)]
    plan = driver.scheduler.schedule()
    results = driver.runner.launch(plan)()
    newcomer = driver.add(distinct_tokens(5), tenant="b")
    next_plan = driver.scheduler.schedule()
    assert [chunk.sequence.request for chunk in next_plan] == [first, newcomer]
    next_results = driver.runner.launch(next_plan)()
    assert [update.request_id for update in driver.scheduler.commit(plan, results)] == [first.id]
    driver.scheduler.commit(next_plan, next_results)
    driver.finish(victim)


def test_a_prompt_larger_than_the_pool_is_refused_at_entry(start):
    driver = start(4, 4)
    other = driver.add([1, 2, 3], max_tokens=5)
    with pytest.raises(RequestError, match="maximum context length is 16") as refusal:
        driver.scheduler.add(make_request(distinct_tokens(16)))
    assert refusal.value.param == "prompt"
    driver.finish(other)


def test_an_answer_that_outgrows_the_pool_ends_by_length(start):
    driver = start(4, 4)
    endless, other = driver.add([1, 2, 3], max_tokens=1000), driver.add([4], max_tokens=9)
    driver.finish(endless, other)
    assert (len(driver.tokens(endless)), driver.finish_reason(endless)) == (13, "length")


def test_a_stream_of_short_prompts_does_not_starve_one_that_needs_the_whole_pool(start):
    driver = start(10, 4)
    driver.add(distinct_tokens(3), max_tokens=5)
    driver.step()
    large = driver.add(distinct_tokens(39), max_tokens=1)
    for _ in range(10):
        driver.add(distinct_tokens(3), max_tokens=5)
        driver.step()
    assert driver.finish_reason(large) == "length"
    driver.finish(large)
