"""Neither a long prompt nor one tenant's flood keeps other requests waiting."""

from collections import Counter

import pytest

from tests.support.stand_in import distinct_tokens


def slots(driver):
    return Counter(sequence.request.tenant for sequence in driver.scheduler.running)


def test_a_very_long_prompt_delays_neither_a_short_one_nor_running_streams(start):
    driver = start(400, 16, max_step_tokens=64)
    stream = driver.add(distinct_tokens(5), max_tokens=200)
    driver.step_until(lambda: driver.tokens(stream))
    long, short = driver.add(distinct_tokens(4000)), driver.add(distinct_tokens(20))
    for steps in range(1, 30):
        assert stream.id in [update.request_id for update in driver.step().updates]
        assert steps < 2 or driver.tokens(short)
    assert not driver.tokens(long)
    driver.finish(stream, long, short)


def test_a_short_prompt_does_not_wait_for_a_long_one_that_has_its_system_prompt(start):
    driver, system = start(600, 16, max_step_tokens=64), distinct_tokens(32)
    oldest, long = driver.add(distinct_tokens(3000)), driver.add([*system, *distinct_tokens(4000)])
    short = driver.add([*system, *distinct_tokens(8)])
    for _ in range(4):  # the system prompt and the rest, each a step late when planning ahead
        driver.step()
    assert driver.tokens(short)
    driver.finish(oldest, long, short)


def test_a_long_prompt_keeps_half_of_each_step_under_a_flood_of_short_ones(start):
    driver = start(400, 16, max_step_tokens=64)
    long = driver.add(distinct_tokens(640), max_tokens=1)
    for _ in range(640 // 32 + 1):
        for _ in range(4):
            driver.add(distinct_tokens(30), max_tokens=1)
        driver.step()
    assert driver.finish_reason(long) == "length"
    driver.finish(long)


def test_one_tenants_requests_start_in_their_order_of_arrival(start):
    driver = start(64, 4, max_sequences=1)
    requests = [driver.add(distinct_tokens(length), max_tokens=2) for length in (30, 3, 20, 1)]
    driver.finish(*requests)
    assert list(driver.updates) == [request.id for request in requests]


def test_tenants_take_turns_at_a_single_slot(start):
    driver = start(64, 4, max_sequences=1)
    requests = [driver.add(distinct_tokens(3), tenant=tenant) for tenant in "aaaabbc"]
    driver.abort(requests.pop(3))  # which costs its tenant no turn
    driver.updates.clear()
    driver.drain()
    tenants = {request.id: request.tenant for request in requests}
    assert "".join(tenants[request_id] for request_id in driver.updates) == "abcaba"


@pytest.mark.parametrize(
    "limit",
    [{"blocks": 200, "max_sequences": 4}, {"blocks": 20, "max_sequences": 64}],
    ids=["every slot", "every block"],
)
def test_a_tenant_is_served_at_once_although_a_flood_holds(start, limit):
    driver = start(block_size=16, max_step_tokens=256, **limit)
    flood = [driver.add(distinct_tokens(49), max_tokens=60, tenant="flood") for _ in range(12)]
    for _ in range(3):
        driver.step()
    assert slots(driver) == {"flood": 4}
    guest = driver.add(distinct_tokens(20), max_tokens=3, tenant="guest")
    assert guest in [chunk.sequence.request for chunk in driver.step().plan]
    driver.finish(guest, *flood)


def test_two_floods_settle_at_even_shares_and_stop_preempting(start):
    driver = start(200, 16, max_sequences=7)
    requests = [driver.add(distinct_tokens(3), max_tokens=60, tenant="a") for _ in range(10)]
    driver.step()
    requests += [driver.add(distinct_tokens(3), max_tokens=60, tenant="b") for _ in range(10)]
    for _ in range(30):
        driver.step()
    assert slots(driver) == {"a": 4, "b": 3}
    assert driver.scheduler.preemptions == 3
    driver.finish(*requests)


def test_a_burst_that_waits_for_its_prefix_hides_no_other_tenant(start):
    driver, prefix = start(700, 16, max_sequences=4, max_step_tokens=64), distinct_tokens(2000)
    stream = driver.add(distinct_tokens(5), max_tokens=100, tenant="b")
    driver.step()
    burst = [driver.add([*prefix, n], max_tokens=2, tenant="a") for n in range(9)]
    driver.step()
    stream_too = driver.add(distinct_tokens(5), max_tokens=100, tenant="b")
    driver.step()
    short = driver.add(distinct_tokens(20), max_tokens=2, tenant="b")
    assert driver.is_running(stream_too)
    assert short in [chunk.sequence.request for chunk in driver.step().plan]
    driver.finish(stream, stream_too, short, *burst)


def test_a_prompt_that_cannot_fit_yet_preempts_nobody_idles_nothing_and_then_runs(start):
    driver = start(128, 16, max_sequences=16, max_step_tokens=256)
    flood = [driver.add(distinct_tokens(500), max_tokens=60, tenant="a")]
    flood += [driver.add(distinct_tokens(9), max_tokens=7 + n % 5, tenant="a") for n in range(200)]
    for _ in range(4):
        driver.step()
    large = driver.add(distinct_tokens(1625), max_tokens=2, tenant="b")
    while not driver.finish_reason(flood[0]):
        assert driver.scheduler.preemptions == 0
        assert len(driver.scheduler.running) > 8
        driver.step()
    assert large in [chunk.sequence.request for chunk in driver.step().plan]
    driver.finish(large, *flood)


def test_requests_that_overtake_a_large_one_give_its_room_back_however_few_they_are(start):
    driver = start(64, 16, max_step_tokens=256)
    first = driver.add(distinct_tokens(300), max_tokens=10, tenant="a")
    driver.step()
    large = driver.add(distinct_tokens(900), max_tokens=2, tenant="b")
    later = driver.add(distinct_tokens(300), max_tokens=200, tenant="a")
    driver.step_until(lambda: driver.finish_reason(first))
    assert driver.tokens(later)
    assert large in [chunk.sequence.request for chunk in driver.step().plan]
    assert driver.scheduler.preemptions == 1
    driver.finish(first, large, later)


def test_requests_that_share_their_blocks_with_one_that_stays_are_not_preempted_for_them(start):
    driver, prefix = start(64, 16, max_step_tokens=256), distinct_tokens(640)
    sharers = [driver.add([*prefix, n], max_tokens=12, tenant="a") for n in range(6)]
    driver.step_until(lambda: all(map(driver.tokens, sharers)))
    large = driver.add(distinct_tokens(500), max_tokens=2, tenant="b")
    driver.finish(large, *sharers)
    assert driver.scheduler.preemptions == 0


def test_priority_orders_a_tenants_own_requests_and_no_others(start):
    driver = start(40, 16, max_sequences=1)
    asked = [("a", 0), ("a", 5), ("b", 9), ("a", -1), ("a", 0)]
    requests = [
        driver.add(distinct_tokens(4), max_tokens=1, tenant=tenant, priority=priority)
        for tenant, priority in asked
    ]
    order = []
    while len(order) < len(requests):
        order += [update.request_id for update in driver.step().updates]
    assert order == [requests[index].id for index in (3, 2, 0, 4, 1)]
