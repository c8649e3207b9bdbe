"""However a request ends, it ends once, frees its blocks and harms no other."""

from dataclasses import replace
from itertools import count

import pytest

from tests.support.engines import make_request
from tests.support.stand_in import StandInDriver, distinct_tokens
from warmkv.engine.engine import DeviceLostError
from warmkv.engine.errors import RequestError


@pytest.mark.parametrize("max_tokens", [1, 12])
def test_an_abort_at_any_step_gives_one_last_update_and_frees_everything(start, max_tokens):
    states = set()
    for steps in count():
        driver = start(8, 4, max_step_tokens=5)
        older = driver.add(distinct_tokens(6), max_tokens=20)
        request = driver.add(distinct_tokens(10), max_tokens=max_tokens)
        for _ in range(steps):
            driver.step()
        ended = driver.finish_reason(request)
        states.add((driver.is_running(request), bool(driver.tokens(request))))
        driver.abort(request)
        driver.abort(request)
        driver.finish(older)
        assert driver.finish_reason(request) == (ended or "abort")
        if ended:
            break
    waiting, mid_prompt, decoding = (False, False), (True, False), (True, True)
    assert states >= {waiting, mid_prompt}
    if max_tokens > 1:
        assert decoding in states
        assert driver.scheduler.preemptions > 0


def test_an_id_can_be_used_again_while_its_aborted_step_still_runs(start):
    driver = start(8, 4)
    aborted = driver.add(distinct_tokens(6))
    driver.step()
    driver.abort(aborted)
    driver.updates.clear()
    namesake = replace(make_request(distinct_tokens(6)), id=aborted.id)
    driver.scheduler.add(namesake)
    driver.finish(namesake)


@pytest.mark.parametrize("failure", ["launch", "wait"])
def test_a_failed_step_fails_only_its_own_requests(start, failure):
    driver = start(32, 4)
    victims = [driver.add(distinct_tokens(9)) for _ in range(2)]
    driver.step()
    driver.runner.next_failure = failure
    driver.step()
    later = driver.add(victims[0].prompt)
    driver.finish(later)
    assert driver.cached_tokens(later) == 8, "what earlier steps wrote is sound"
    for victim in victims:
        assert driver.finish_reason(victim) == "error"
        assert driver.updates[victim.id][-1].error == "The model step failed: StepError."


def test_a_failed_row_fails_one_request_whose_own_blocks_are_forgotten(start):
    driver, system = start(32, 4), distinct_tokens(8)
    victim, neighbour = (driver.add(system + distinct_tokens(9)) for _ in range(2))
    driver.step_until(lambda: driver.tokens(neighbour))
    driver.runner.next_failure = "row"
    driver.finish(neighbour)
    assert driver.finish_reason(victim) == "error"
    retry = driver.add(victim.prompt)
    driver.finish(retry)
    assert driver.cached_tokens(retry) == len(system)


@pytest.mark.parametrize("when", ["launch", "wait"])
def test_a_lost_device_ends_the_engine_instead_of_failing_every_request(start, when):
    def lose_device(*plan):
        raise DeviceLostError

    driver = start(8, 4)
    driver.runner.launch = lose_device if when == "launch" else lambda plan: lose_device
    with pytest.raises(DeviceLostError):
        driver.run([1, 2, 3])


@pytest.mark.parametrize("done", [1, 4, 11, 12])
def test_a_resumed_request_goes_on_as_if_it_had_never_moved(start, done):
    first, second, prompt = start(16, 4), start(16, 2), distinct_tokens(7)
    whole = first.run(prompt, max_tokens=12, seed=5)
    resumed = second.run(prompt, max_tokens=12, seed=5, output=first.tokens(whole)[:done])
    assert second.answer(resumed) == first.answer(whole)[done:]
    assert second.finish_reason(resumed) == "length"


def test_no_answer_at_all_still_caches_a_prompt_that_fills_the_context(start):
    driver, prompt = start(4, 4), distinct_tokens(16)
    request = driver.add(prompt, max_tokens=0)
    driver.finish(request)
    assert [update.token for update in driver.updates[request.id]] == [None]
    assert driver.kv.stats().cached == 4


@pytest.mark.parametrize(("ignore_eos", "length"), [(False, 1), (True, 5)])
def test_an_end_token_stops_a_request_unless_it_is_ignored(start, ignore_eos, length):
    driver = start(8, 4, vocab_size=1, end_tokens=frozenset([0]))
    request = driver.add([0], max_tokens=5, ignore_eos=ignore_eos)
    driver.finish(request)
    assert len(driver.tokens(request)) == length


@pytest.mark.parametrize(("penalty", "runs_ahead"), [(0, True), (1, False)])
def test_a_step_is_left_running_unless_sampling_needs_its_token(penalty, runs_ahead):
    driver = StandInDriver(8, 4, overlaps=True)
    request = driver.add([1, 2], presence_penalty=penalty)
    driver.step()
    assert (driver.engine.in_flight is not None) == runs_ahead
    driver.finish(request)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [100]}, "prompt"),
        ({"prompt": [1], "output": [100]}, "output"),
        ({"prompt": [1], "stop_token_ids": [100]}, "stop_token_ids"),
        ({"prompt": [1], "logit_bias": {100: 1}}, "logit_bias"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused_and_leaves_nothing(fields, param):
    driver = StandInDriver(8, 4, vocab_size=100)
    with pytest.raises(RequestError) as refusal:
        driver.add(**fields)
    assert refusal.value.param == param
    driver.finish()


def test_a_second_request_with_a_live_id_is_refused(start):
    driver = start(8, 4)
    request = driver.add([1, 2])
    with pytest.raises(RequestError, match="already"):
        driver.scheduler.add(request)
    driver.finish(request)
