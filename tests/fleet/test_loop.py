"""The step loop: its health, and that nobody is left waiting on it."""

import queue
import threading

import pytest

from tests.support.cluster import wait_until
from tests.support.engines import assert_clean, make_request
from tests.support.stand_in import stand_in_engine
from warmkv.engine.errors import EngineFailedError
from warmkv.engine.frontend import step_loop as loop_module
from warmkv.engine.frontend.step_loop import EngineLoop


class Harness:
    def __init__(self, engine):
        self.engine = engine
        self.updates, self.failures, self.observed = queue.Queue(), queue.Queue(), []
        self.loop = EngineLoop(
            engine,
            self._deliver,
            self.failures.put,
            observe=lambda plan, _: self.observed.extend(plan),
        )

    def _deliver(self, updates):
        for update in updates:
            self.updates.put(update)

    def add(self, request):
        self.loop.call(lambda engine: engine.scheduler.add(request)).result(60)

    def answer(self, request):
        self.add(request)
        updates = [self.updates.get(timeout=60)]
        while not updates[-1].finish_reason:
            updates.append(self.updates.get(timeout=60))
        return updates


@pytest.fixture
def start():
    started = []

    def start(engine=None):
        started.append(Harness(engine or stand_in_engine(64, 4)))
        return started[-1]

    yield start
    for harness in started:
        harness.loop.close()


def is_healthy(loop):
    try:
        loop.check_health()
    except EngineFailedError:
        return False
    return True


@pytest.mark.parametrize("overlaps", [False, True])
def test_every_computed_token_is_observed_once(start, overlaps):
    harness = start(stand_in_engine(64, 4, max_step_tokens=8, overlaps=overlaps))
    harness.answer(make_request(range(20), max_tokens=5))
    harness.loop.call(assert_clean).result(60)
    positions = [at for chunk in harness.observed for at in range(chunk.start, chunk.stop)]
    assert positions == list(range(24))


def test_a_failed_step_fails_its_request_and_leaves_the_loop_healthy(start):
    harness = start()
    harness.engine.runner.next_failure = "wait"
    assert harness.answer(make_request([1, 2]))[-1].finish_reason == "error"
    assert harness.answer(make_request([1, 2]))[-1].finish_reason == "length"
    assert is_healthy(harness.loop)


def test_a_call_that_raises_harms_only_its_caller(start):
    harness = start()
    with pytest.raises(ZeroDivisionError):
        harness.loop.call(lambda _: 1 / 0).result(60)
    assert harness.answer(make_request([1]))[-1].finish_reason == "length"


@pytest.mark.parametrize("blocks", [64, 3 * loop_module.AUDIT_WINDOW_BLOCKS])
def test_the_idle_audit_finds_a_stray_reference_and_ends_the_loop(start, blocks):
    harness = start(stand_in_engine(blocks, 4))

    def spoil(engine):
        engine.scheduler.add(make_request([1], max_tokens=3))
        engine.kv._pool.blocks[-1].holders += 1

    harness.loop.call(spoil)
    failure = harness.failures.get(timeout=60)
    assert "Audit" in str(failure)
    assert not is_healthy(harness.loop)
    assert harness.loop.call(lambda _: None).exception(60) is failure


def test_an_engine_that_never_falls_idle_is_audited_too(start, monkeypatch):
    monkeypatch.setattr(loop_module, "AUDIT_PERIOD_S", 0)
    harness = start()

    def spoil(engine):
        engine.scheduler.add(make_request([1], max_tokens=200))
        engine.kv._pool.free.pop()

    harness.loop.call(spoil)
    assert "Audit" in str(harness.failures.get(timeout=60))
    assert harness.engine.has_work


def test_a_stuck_step_fails_the_health_check_and_all_who_wait(start, monkeypatch):
    monkeypatch.setattr(loop_module, "STUCK_AFTER_S", 0.2)
    harness, entered, release = start(), threading.Event(), threading.Event()
    launch = harness.engine.runner.launch

    def hang(plan):
        entered.set()
        release.wait()
        return launch(plan)

    harness.engine.runner.launch = hang
    harness.add(make_request([1]))
    assert entered.wait(60)
    waiting = harness.loop.call(lambda _: None)
    wait_until(lambda: not is_healthy(harness.loop), "it counts as stuck")
    assert "stuck" in str(waiting.exception(60))
    assert harness.failures.get(timeout=60) is waiting.exception()
    release.set()


def test_a_stuck_call_counts_as_a_stuck_loop(start, monkeypatch):
    monkeypatch.setattr(loop_module, "STUCK_AFTER_S", 0.2)
    harness, release = start(), threading.Event()
    harness.loop.call(lambda _: release.wait())
    wait_until(lambda: not is_healthy(harness.loop), "it counts as stuck", timeout_s=30)
    release.set()


def test_an_idle_loop_is_not_stuck(start, monkeypatch):
    harness = start()
    harness.answer(make_request([1]))
    wait_until(lambda: harness.loop._busy_since is None, "it is idle")
    monkeypatch.setattr(loop_module, "STUCK_AFTER_S", 0)
    assert is_healthy(harness.loop)
    monkeypatch.undo()
