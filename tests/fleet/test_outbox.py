"""How a replica's tokens are merged into messages."""

import asyncio
from unittest import mock

from warmkv.deployments.replica.outbox import HOLD_SHARE, Outbox
from warmkv.engine.scheduler.request import Update

NEVER_S = 3600


class Wire:
    """Each message stays in flight until the test ends it."""

    def __init__(self):
        self._sent = asyncio.Queue()

    async def send(self, ingress, streams):
        arrival = asyncio.Future()
        tokens = {updates[0].request_id: [it.token for it in updates] for updates in streams}
        self._sent.put_nowait((ingress, tokens, arrival))
        await arrival

    async def in_flight(self):
        return await asyncio.wait_for(self._sent.get(), 30)

    async def next(self):
        ingress, tokens, arrival = await self.in_flight()
        arrival.set_result(None)
        return ingress, tokens

    async def is_silent(self):
        for _ in range(10):
            await asyncio.sleep(0)
        return self._sent.empty()


def step(outbox, finished="", **tokens):
    outbox.deliver(
        [
            Update(name, 0, token, finish_reason="stop" if name in finished else None)
            for name, token in tokens.items()
        ]
    )


async def started(interval_s, *names):
    wire = Wire()
    outbox = Outbox(wire.send, interval_s)
    outcomes = [outbox.open(name, "ingress") for name in names]
    step(outbox, **dict.fromkeys(names, 0))
    assert await wire.next() == ("ingress", {name: [0] for name in names})
    return wire, outbox, outcomes


async def test_first_and_last_tokens_go_at_once_and_take_no_other_stream_along():
    wire, outbox, (a, b) = await started(NEVER_S, "a", "b")
    step(outbox, a=1, b=1)
    assert await wire.is_silent()
    step(outbox, finished="a", a=2, b=2)
    _, tokens, arrival = await wire.in_flight()
    assert tokens == {"a": [1, 2]}
    assert not a.done()
    arrival.set_result(None)
    assert await a is None
    assert not b.done()


async def test_held_tokens_go_in_one_message_without_waiting_for_another_step():
    assert HOLD_SHARE < 1
    wire, outbox, _ = await started(0.1, "a", "b")
    for first in (1, 3):
        step(outbox, a=first, b=first)
        step(outbox, a=first + 1)
        assert await wire.next() == ("ingress", {"a": [first, first + 1], "b": [first]})


async def test_an_interval_of_zero_holds_nothing():
    wire, outbox, _ = await started(0, "a")
    for token in (1, 2):
        step(outbox, a=token)
        assert await wire.next() == ("ingress", {"a": [token]})


async def test_tokens_are_not_held_after_a_step_too_slow_to_merge_with_the_next():
    with mock.patch("warmkv.deployments.replica.outbox.time") as clock:
        clock.monotonic.return_value = 0
        wire, outbox, _ = await started(NEVER_S, "a")
        clock.monotonic.return_value = NEVER_S + 1
        step(outbox, a=1)
        assert await wire.next() == ("ingress", {"a": [1]})
        step(outbox, a=2)
        assert await wire.is_silent()


async def test_a_slow_ingress_has_one_message_in_flight_and_delays_no_other():
    wire, outbox, _ = await started(NEVER_S, "a", "b")
    outbox.open("c", "other")
    step(outbox, finished="a", a=1)
    *_, arrival = await wire.in_flight()
    step(outbox, finished="b", b=1, c=0)
    assert await wire.next() == ("other", {"c": [0]})
    assert await wire.is_silent()
    arrival.set_result(None)
    assert await wire.next() == ("ingress", {"b": [1]})


async def test_a_lost_message_ends_that_ingress_s_calls_and_leaves_no_gap():
    wire, outbox, (a, b) = await started(0, "a", "b")
    other = outbox.open("c", "other")
    step(outbox, a=1)
    *_, arrival = await wire.in_flight()
    step(outbox, finished="a", a=2)
    assert await wire.is_silent()
    arrival.set_exception(error := ConnectionError())
    assert [await a, await b] == [error, error]
    step(outbox, b=1)
    await asyncio.sleep(0.01)
    assert await wire.is_silent()
    assert not other.done()


async def test_a_failed_engine_ends_every_call():
    _, outbox, (a,) = await started(NEVER_S, "a")
    outbox.fail(error := RuntimeError())
    assert await a is error
