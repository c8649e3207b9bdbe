"""Adapters take turns in a few slots, and a load holds up only those who need it."""

import pytest

from tests.support.stand_in import StandInDriver, distinct_tokens
from tests.support.stand_in_adapters import StandInAdapters, stand_in_adapter
from warmkv.deployments.metrics.adapters import AdapterMetrics
from warmkv.engine.errors import RequestError
from warmkv.engine.scheduler.adapter_slots import LOAD_TIMEOUT_S

A, B, C = map(stand_in_adapter, "abc")


@pytest.fixture
def driver():
    driver = StandInDriver(64, 4)
    driver.now = 0
    driver.slots = StandInAdapters(driver.engine, 2, lambda: driver.now)
    yield driver
    driver.finish()
    assert not driver.slots.misreads


def serve(driver, adapter, prompt=None):
    request = driver.add(prompt or distinct_tokens(9), adapter=adapter, max_tokens=2)
    driver.step()
    while driver.slots.pending:
        driver.slots.finish_load()
    driver.finish(request)
    return request


def test_others_decode_while_an_adapter_loads_and_then_all_share_a_step(driver):
    serve(driver, A)
    requests = [driver.add(distinct_tokens(5), adapter=it, max_tokens=9) for it in (B, A, None, B)]
    assert [len(driver.step().plan) for _ in range(3)] == [2, 2, 2]
    assert driver.slots.finish_load() == B
    assert len(driver.step().plan) == 4
    driver.finish(*requests)


def test_the_least_recently_used_adapter_gives_way_and_its_kv_stays(driver):
    prompt = distinct_tokens(9)
    cached = [driver.cached_tokens(serve(driver, it, prompt)) for it in (A, B, None, A, C)]
    assert (cached, driver.slots.digests()) == ([0, 0, 0, 8, 0], {A.digest, C.digest})
    assert driver.cached_tokens(serve(driver, B, prompt)) == 8
    readings = {it.name: it for it in AdapterMetrics(driver.slots).collect()}
    assert readings["warmkv_adapter_evictions"].samples[0].value == 2
    states = {it.labels["state"]: it.value for it in readings["warmkv_adapter_slots"].samples}
    assert states == {"free": 0, "loading": 0, "cached": 2, "in_use": 0}


def test_a_request_waits_in_the_queue_while_every_slot_is_held(driver):
    holders = [driver.add(distinct_tokens(5), adapter=it, max_tokens=4) for it in (A, B)]
    third = driver.add(distinct_tokens(5), adapter=C, max_tokens=2)
    driver.step()
    assert [driver.slots.finish_load(), driver.slots.finish_load()] == [A, B]
    driver.step_until(lambda: driver.slots.pending)
    assert all(map(driver.finish_reason, holders))
    driver.slots.finish_load()
    driver.finish(*holders, third)


def test_a_load_that_hangs_fails_its_requests_and_keeps_its_slot_until_it_ends(driver):
    request = driver.add(distinct_tokens(5), adapter=A)
    driver.step()
    driver.now += LOAD_TIMEOUT_S + 1
    assert "did not load in 120 s" in driver.step().updates[0].error
    assert driver.finish_reason(request) == "error"
    late = driver.slots.pending.pop()
    serve(driver, B)
    serve(driver, C)
    assert driver.slots.contents == {0: None, 1: C}
    driver.slots.pending.append(late)
    driver.slots.finish_load()
    serve(driver, A)


def test_an_engine_without_slots_says_so():
    with pytest.raises(RequestError, match="enable_lora"):
        StandInDriver(8, 4).add([1], adapter=A)
