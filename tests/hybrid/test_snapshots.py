"""Where snapshots are taken and what they save, on the stand-in model with real models' shapes."""

import pytest

from tests.support.drafts import Oracle, accepted, speculate
from tests.support.engines import make_request
from tests.support.stand_in import StandInDriver, distinct_tokens, expected_answer
from tests.support.stand_in_store import StandInStore
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.token_chain import TokenChain

B = 16
RECURRENT = HybridLayout.of(B, window_tables=0, window_tokens=0, state_blocks=20)
WINDOWED = HybridLayout.of(B, window_tables=5, window_tokens=64, state_blocks=0)

either = pytest.mark.parametrize("layout", [RECURRENT, WINDOWED], ids=["recurrent", "windowed"])
overlapped_or_not = pytest.mark.parametrize("overlaps", [False, True])


def start(layout, blocks=400, **options):
    return StandInDriver(blocks, B, layout=layout, **{"max_step_tokens": 256} | options)


def hit(driver, tokens):
    return driver.kv.hit(TokenChain(tokens, B)) * B


def drop_spare_windows(driver):
    """As a full pool would."""
    while driver.pool.spare:
        driver.pool.detach(next(iter(driver.pool.spare)))


@either
@overlapped_or_not
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_each_turn_of_a_chat_goes_on_from_the_one_before(layout, overlaps, drops_reasoning):
    driver, history, shared = start(layout, overlaps=overlaps), distinct_tokens(100), 0
    for turn in range(10):
        history += distinct_tokens(37 + turn)
        opener = [1, 2, 3] if drops_reasoning else []  # as in "<think>\n"
        request = driver.add(history + opener, max_tokens=40, stable_tokens=len(history))
        driver.finish(request)
        drop_spare_windows(driver)
        assert 0 <= shared - driver.cached_tokens(request) < (3 if drops_reasoning else 1) * B
        shared = len(history) + (0 if drops_reasoning else 39)
        history += driver.tokens(request)[20 if drops_reasoning else 0 :]


def take_turn(driver, history):
    """The history with one more question and answer."""
    prompt = history + distinct_tokens(40)
    return prompt + driver.tokens(driver.run(prompt, max_tokens=40))


def test_a_busy_chats_old_snapshots_do_not_push_out_a_quiet_chats():
    driver = start(RECURRENT, blocks=240)  # all of the busy one's snapshots would take 480
    quiet, busy = take_turn(driver, distinct_tokens(100)), distinct_tokens(100)
    for _ in range(12):
        busy = take_turn(driver, busy)
    assert [hit(driver, quiet), hit(driver, busy)] == [176, 1056]


@either
def test_a_chat_that_moves_on_leaves_the_snapshots_that_others_may_want(layout):
    driver, system = start(layout, blocks=900), distinct_tokens(2500)
    driver.run(system + distinct_tokens(40), max_tokens=1)
    drop_spare_windows(driver)
    turns = [system]
    for _ in range(4):
        turns.append(take_turn(driver, turns[-1]))
    drop_spare_windows(driver)
    # At the interval, after the system prompt, and before the last question, which may be edited.
    assert [hit(driver, it) for it in (system[:2100], system, turns[-2])] == [2048, 2496, 2736]


def test_the_point_before_a_rewrite_stays_warm_through_many_tool_calls():
    """The template drops the reasoning of every call once the user speaks again."""
    driver, question = start(RECURRENT, blocks=150), distinct_tokens(200)
    prompt = question
    for _ in range(12):
        driver.finish(request := driver.add(prompt, max_tokens=34, stable_tokens=len(question)))
        prompt = prompt + driver.tokens(request) + distinct_tokens(30)
    assert driver.kv.stats().evicted > 150
    assert hit(driver, question) == 192


@either
@overlapped_or_not
@pytest.mark.parametrize("at_once", [False, True])
def test_a_system_prompt_is_computed_at_most_twice(layout, overlaps, at_once):
    driver, system, requests = start(layout, overlaps=overlaps), distinct_tokens(1000), []
    for _ in range(20):
        requests.append(driver.add(system + distinct_tokens(70), max_tokens=2))
        if not at_once:
            driver.drain()
            drop_spare_windows(driver)
    driver.finish(*requests)
    assert [driver.cached_tokens(it) for it in requests[2:]] == [992] * 18
    assert driver.runner.computed_tokens <= 2 * 992 + 20 * (8 + 70 + 2)


@either
@overlapped_or_not
@pytest.mark.parametrize("at_once", [False, True])
def test_also_if_its_first_two_questions_begin_alike_across_a_boundary(layout, overlaps, at_once):
    driver, system, requests = start(layout, overlaps=overlaps), distinct_tokens(1006), []
    for opening in [distinct_tokens(3)] * 2 + [[]] * 4:
        requests.append(driver.add(system + opening + distinct_tokens(70), max_tokens=2))
        if not at_once:
            driver.drain()
            drop_spare_windows(driver)
    driver.finish(*requests)
    assert [driver.cached_tokens(it) for it in requests[2:]] == [992] * 4


@either
def test_a_document_that_leaves_the_pool_between_questions_is_computed_twice(layout):
    driver, document, hits = start(layout), distinct_tokens(1000), []
    store = StandInStore(driver.engine, 1000)
    for _ in range(4):
        request = driver.add(document + distinct_tokens(60), max_tokens=2)
        while driver.engine.has_work:
            driver.step()
            store.settle()
        hits.append(driver.cached_tokens(request))
        assert driver.kv.forget(lambda namespace: True)
    assert hits == [0, 0, 992, 992]


def test_a_load_of_an_earlier_snapshot_keeps_those_that_are_due_where_prompts_part():
    driver, document = start(RECURRENT), distinct_tokens(40 * B)
    driver.finish(driver.add(document + distinct_tokens(5 * B), max_tokens=1))
    chain = TokenChain(document + distinct_tokens(20 * B + 1), B)
    lease = driver.kv.admit(chain, reusable=60, keep_available=0)
    driver.kv.begin_load(lease, 10)
    driver.kv.end_load(lease, 10, written=True)
    assert lease.points == [39, 40, 60]


@either
@overlapped_or_not
def test_the_choices_of_one_prompt_compute_it_once(layout, overlaps):
    driver, prompt = start(layout, overlaps=overlaps), distinct_tokens(500)
    requests = [driver.add(prompt, seed=seed, max_tokens=3) for seed in range(6)]
    driver.finish(*requests)
    assert [driver.cached_tokens(it) for it in requests] == [0] + [496] * 5


def test_kv_without_a_snapshot_is_no_hit_and_is_counted():
    driver, prompt = start(RECURRENT), distinct_tokens(300)
    driver.run(prompt, max_tokens=1)
    driver.finish(branch := driver.add(prompt[:200] + distinct_tokens(50), max_tokens=1))
    assert driver.cached_tokens(branch) == 0
    assert driver.kv.snapshot_stats().missed_tokens == 192


def test_a_long_prompt_leaves_snapshots_at_intervals():
    driver, prompt = start(RECURRENT, max_step_tokens=1000), distinct_tokens(5000)
    driver.finish(driver.add(prompt, max_tokens=1))
    assert [hit(driver, prompt[:it]) for it in (2000, 3000, 4500, 5000)] == [0, 2048, 4096, 4992]


def test_a_window_that_has_passed_serves_any_hit_until_its_room_is_needed():
    driver, prompt = start(WINDOWED), distinct_tokens(600)
    driver.run(prompt, max_tokens=1)
    assert [hit(driver, prompt[:it]) for it in (100, 300, 600)] == [96, 288, 592]


def test_passed_windows_do_not_push_out_other_chats():
    """Under one order for all, these chats would evict each other's windows, and none would hit."""
    chats = [distinct_tokens(800) for _ in range(5)]
    driver = start(WINDOWED, blocks=600)  # all their windows would take 1,250
    for _ in range(2):
        requests = [driver.run(chat, max_tokens=1) for chat in chats]
    assert [driver.cached_tokens(it) for it in requests] == [784] * 5


def test_a_request_runs_in_a_pool_that_has_no_room_for_its_snapshots():
    driver = start(RECURRENT, blocks=24)
    driver.finish(driver.add(distinct_tokens(200), max_tokens=150))
    assert driver.kv.snapshot_stats()[:2] == (0, 1)
    assert driver.scheduler.preemptions == 0


def test_the_saved_state_of_an_answer_gives_way_before_anybody_is_preempted():
    driver = start(RECURRENT, blocks=30)
    request = driver.add(distinct_tokens(10), max_tokens=400)
    driver.step_until(lambda: driver.pool.loans)
    driver.finish(request)
    assert driver.scheduler.preemptions == 0


@either
def test_a_preempted_request_goes_on_from_its_last_block(layout):
    driver = start(layout)
    request = driver.add(distinct_tokens(50), max_tokens=120)
    driver.step_until(lambda: len(driver.tokens(request)) == 100)
    driver.scheduler._preempt(driver.scheduler.sequences[request.id])
    driver.finish(request)
    assert driver.runner.computed_tokens == 50 + 119 + 149 % B


@overlapped_or_not
@pytest.mark.parametrize("wrong_every", [3, 1000])
def test_an_answer_with_drafts_leaves_the_state_of_its_accepted_tokens(overlaps, wrong_every):
    driver, plans = start(RECURRENT, overlaps=overlaps), []
    request = make_request(prompt := distinct_tokens(40), max_tokens=150)
    answer = [token for token, _ in expected_answer(request, driver.scheduler.limits)[0]]
    source = Oracle({request.id: answer}, lambda token, at: token + (at % wrong_every == 2))
    speculate(driver.engine, source)
    driver.scheduler.add(request)
    while driver.engine.has_work:
        plans.append(driver.step().plan)
    assert len(accepted(plans)) > 80
    driver.finish(request, following := driver.add(prompt + answer, max_tokens=5))
    assert driver.cached_tokens(following) >= 190 - 3 * B


def test_a_refused_admission_keeps_no_slot():
    driver = start(RECURRENT, blocks=30, max_sequences=2)
    first = driver.add(distinct_tokens(300), max_tokens=40)
    driver.step()
    second = driver.add(distinct_tokens(300), max_tokens=1)
    for _ in range(30):
        driver.step()
        assert not driver.is_running(second)
    driver.finish(first, second)


def test_a_request_with_nan_takes_its_snapshots_from_blocks_that_others_share():
    driver, system = start(RECURRENT), distinct_tokens(100)
    driver.run(system + distinct_tokens(60), max_tokens=1)
    driver.add(system + distinct_tokens(60), max_tokens=9)
    driver.step_until(lambda: hit(driver, system))
    driver.runner.next_failure = "row"
    driver.finish()
    assert (driver.kv.match(TokenChain(system, B)), hit(driver, system)) == (6, 0)


def test_a_request_with_a_longer_hit_does_not_wait_for_a_shorter_snapshot():
    driver, system = start(RECURRENT, max_step_tokens=64), distinct_tokens(600)
    driver.run(chat := system + distinct_tokens(100), max_tokens=1)
    other = driver.add(system + distinct_tokens(100), max_tokens=1)
    driver.step()
    returning = driver.add(chat, max_tokens=1)
    driver.step()
    assert driver.finish_reason(returning)
    driver.finish(other, returning)


@either
@pytest.mark.parametrize("from_store", [False, True])
def test_moved_prefixes_are_evicted_from_the_coldest_on_with_their_snapshots(layout, from_store):
    """They arrive hottest first. A store's warm start names a snapshot by a chain of its own."""
    driver, prompts = start(layout), [distinct_tokens(161) for _ in range(3)]
    chains = []
    for prompt in prompts:
        driver.run(prompt, max_tokens=1)
        chains.append(chain := TokenChain(prompt, B))
        chains += [driver.kv.snapshot_chain(chain, 10)] * from_store
    drop_spare_windows(driver)
    driver.kv.refresh(chains)
    driver.pool.take_ids(len(driver.pool.free) + 10 + layout.snapshot_blocks(10))
    assert [hit(driver, it) for it in prompts] == [160, 160, 0]
