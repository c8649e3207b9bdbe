"""The async engine's streams: when tokens are passed on, and how a wait in the queue ends."""

import asyncio
import threading
from dataclasses import replace
from unittest import mock

import pytest

from tests.support.engines import assert_clean, make_request
from tests.support.stand_in import expected_answer, stand_in_engine
from warmkv.engine.errors import EngineFailedError, OverloadedError, WithdrawnError
from warmkv.engine.frontend.async_engine import HOLD_SHARE, AsyncEngine, may_refuse
from warmkv.engine.scheduler.request import Update

NEVER_S = 3600


@pytest.fixture
async def start():
    started = []

    def start(engine=None, compile_grammar=None, **options):
        engine = engine or stand_in_engine(50_000, 4, max_sequences=1)
        started.append(AsyncEngine(engine, compile_grammar, **options))
        return started[-1]

    yield start
    for engine in started:
        engine.loop.close()


class Scripted:
    """Two open streams, whose steps the test makes up. Each has had its first token."""

    @classmethod
    async def on(cls, engine):
        self = cls()
        self._engine, self._chunks = engine, asyncio.Queue()
        engine._add = mock.AsyncMock()
        self.readers = [asyncio.create_task(self._read(name)) for name in "ab"]
        assert not await self.passed_on()
        engine._deliver([Update(name, 0, 0, is_first=True) for name in "ab"])
        assert await self.passed_on() == {"a": [0], "b": [0]}
        return self

    async def _read(self, name):
        async for updates in self._engine.stream(replace(make_request([1]), id=name)):
            self._chunks.put_nowait((name, [it.token for it in updates]))

    def step(self, finished="", **tokens):
        reasons = dict.fromkeys(finished, "stop")
        self._engine._deliver(
            [Update(name, 0, it, finish_reason=reasons.get(name)) for name, it in tokens.items()]
        )

    async def passed_on(self, *, wait=False):
        first = [await asyncio.wait_for(self._chunks.get(), 30)] if wait else []
        for _ in range(10):
            await asyncio.sleep(0)
        return dict(first + [self._chunks.get_nowait() for _ in range(self._chunks.qsize())])


async def test_first_and_last_tokens_go_at_once_and_take_no_other_stream_along(start):
    streams = await Scripted.on(start(interval_s=NEVER_S))
    streams.step(a=1, b=1)
    assert not await streams.passed_on()
    streams.step(finished="a", a=2, b=2)
    assert await streams.passed_on() == {"a": [1, 2]}
    assert [reader.done() for reader in streams.readers] == [True, False]


async def test_held_tokens_go_together_without_waiting_for_another_step(start):
    assert HOLD_SHARE < 1
    streams = await Scripted.on(start(interval_s=0.1))
    for first in (1, 3):
        streams.step(a=first, b=first)
        streams.step(a=first + 1)
        assert await streams.passed_on(wait=True) == {"a": [first, first + 1], "b": [first]}


async def test_an_interval_of_zero_holds_nothing(start):
    streams = await Scripted.on(start(interval_s=0))
    for token in (1, 2):
        streams.step(a=token)
        assert await streams.passed_on() == {"a": [token]}


async def test_tokens_are_not_held_after_a_step_too_slow_to_merge_with_the_next(start):
    with mock.patch("warmkv.engine.frontend.async_engine.time") as clock:
        clock.monotonic.return_value = 0
        streams = await Scripted.on(start(interval_s=NEVER_S))
        clock.monotonic.return_value = NEVER_S + 1
        streams.step(a=1)
        assert await streams.passed_on(wait=True) == {"a": [1]}
        streams.step(a=2)
        assert not await streams.passed_on()


async def test_a_failed_engine_ends_every_stream(start):
    engine = start(interval_s=NEVER_S)
    streams = await Scripted.on(engine)
    engine.loop.close()
    for reader in streams.readers:
        with pytest.raises(EngineFailedError):
            await reader


async def test_a_stream_gives_the_answer_and_closing_one_aborts_it(start):
    engine, request = start(), make_request([1, 2, 3], max_tokens=20)
    tokens = [update.token async for updates in engine.stream(request) for update in updates]
    limits = await engine.loop.run(lambda it: it.scheduler.limits)
    assert tokens == [token for token, _ in expected_answer(request, limits)[0]]

    endless = engine.stream(make_request([4], max_tokens=None))
    await anext(endless)
    await endless.aclose()
    await engine.loop.run(assert_clean)


async def test_a_wait_in_the_queue_has_a_deadline(start):
    engine = start(queue_timeout_s=0.5)
    running = engine.stream(make_request([4], max_tokens=None))
    await anext(running)
    with pytest.raises(OverloadedError, match=r"0\.5 s"):
        await anext(engine.stream(replace(make_request([5]), response="another")))
    await anext(running)
    await running.aclose()
    await engine.loop.run(assert_clean)


async def test_only_a_request_that_has_not_started_is_withdrawn(start):
    added = []
    engine = start(on_add=added.append)
    requests = [make_request([token], max_tokens=None) for token in (4, 5)]
    running, waiting = map(engine.stream, requests)
    await anext(running)
    first_token = asyncio.ensure_future(anext(waiting))
    while len(added) < 2:
        await asyncio.sleep(0.01)
    await engine.withdraw([*added, "unknown"])
    with pytest.raises(WithdrawnError):
        await first_token
    await anext(running)
    await running.aclose()


async def test_a_reader_that_has_gone_loses_its_waiting_requests_too(start):
    engine = start()
    readers = ["gone", "gone", "other"]
    running, waiting, other = (
        engine.stream(make_request([4], max_tokens=None), reader) for reader in readers
    )
    await anext(running)
    lost, served = (asyncio.ensure_future(anext(it)) for it in (waiting, other))
    await asyncio.sleep(0)
    engine.abandon("gone", ConnectionError())
    for ended in (lost, anext(running)):
        with pytest.raises(ConnectionError):
            await ended
    assert await served
    await other.aclose()


def test_only_a_request_with_no_part_of_its_answer_under_way_is_refused():
    scheduler = stand_in_engine(8, 4, max_sequences=1).scheduler
    running, sibling, stranger, resumed = requests = [
        replace(make_request([1, 2], output=output), response=response)
        for response, output in [("a", ()), ("a", ()), ("b", ()), ("c", [3])]
    ]
    for request in requests:
        scheduler.add(request)
    scheduler.schedule()
    assert [request for request in requests if may_refuse(scheduler, request)] == [stranger]
    scheduler.abort(running.id)
    assert may_refuse(scheduler, sibling)
    assert not may_refuse(scheduler, resumed)


async def test_one_tenants_slow_grammars_do_not_hold_up_anothers(start):
    finish = threading.Event()

    def compile_grammar(grammar, tenant):
        assert grammar == "quick" or finish.wait(240)

    async def answer(grammar, tenant):
        request = replace(make_request([1], tenant=tenant, max_tokens=1), grammar=grammar)
        return [it.finish_reason async for updates in engine.stream(request) for it in updates]

    engine = start(compile_grammar=compile_grammar)
    # More than any default executor's threads.
    slow = [asyncio.create_task(answer("slow", "alice")) for _ in range(64)]
    try:
        assert await asyncio.wait_for(answer("quick", "bob"), 120) == ["length"]
    finally:
        finish.set()
    assert await asyncio.gather(*slow) == [["length"]] * 64
