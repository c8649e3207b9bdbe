"""A client that leaves, or stops reading, leaves no work and no backlog behind."""

import threading

import pytest

from tests.support.api import DEADLINE_S, ScriptedFleet, wait_until
from tests.support.engines import assert_clean, make_request
from tests.support.stand_in import stand_in_engine
from warmkv.deployments.api import response
from warmkv.deployments.api.contract import Delivery
from warmkv.deployments.api.local_fleet import LocalFleet
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.scheduler.request import Update

VOCAB_SIZE = 300


class Pause:
    """Holds an engine inside the first step that meets a condition, and counts later steps."""

    def __init__(self, engine, condition):
        self.reached, self.resume = threading.Event(), threading.Event()
        self.later_steps = 0
        launch = engine.runner.launch

        def pausing_launch(plan):
            if self.reached.is_set():
                self.later_steps += any(chunk.sequence.request.tenant == "" for chunk in plan)
            elif condition(engine.scheduler, plan):
                self.reached.set()
                assert self.resume.wait(DEADLINE_S)
            return launch(plan)

        engine.runner.launch = pausing_launch


PHASES = {
    "queued": lambda scheduler, plan: len(scheduler.sequences) > 1,
    "prefill": lambda scheduler, plan: plan[0].start > 0 and not plan[0].samples,
    "decode": lambda scheduler, plan: plan[0].start > 210,
}


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", PHASES)
def test_a_disconnect_stops_the_work_within_two_steps(serve_tiny, log_lines, phase, stream, n):
    slots = 1 if phase == "queued" else 4
    engine = stand_in_engine(2**12, 16, vocab_size=VOCAB_SIZE, max_sequences=slots)
    pause = Pause(engine, PHASES[phase])
    limits = engine.scheduler.limits
    with serve_tiny(lambda: LocalFleet(AsyncEngine(engine, None)), limits=limits) as api:
        loop, blocker = api.fleet.engine.loop, make_request([1], max_tokens=None, tenant="other")
        if phase == "queued":
            loop.call(lambda engine: engine.scheduler.add(blocker)).result()
        body = {"prompt": [9] * 200, "max_tokens": 5000, "stream": stream, "n": n}
        with api.connect("/v1/completions", body):
            assert pause.reached.wait(DEADLINE_S)
        [line] = wait_until(log_lines)
        loop.call(lambda engine: engine.scheduler.abort(blocker.id))
        pause.resume.set()
        wait_until(lambda: not loop.call(lambda engine: engine.has_work).result())
        loop.call(assert_clean).result()
    assert pause.later_steps <= 2
    assert "status=499" in line
    assert "finish=abort" in line


class EndlessFleet(ScriptedFleet):
    async def stream(self, request):
        self.open_streams += 1
        try:
            while True:
                yield Delivery("endless", [Update(request.id, 0, 8)] * 1000)
        finally:
            self.open_streams -= 1


def test_a_client_that_stops_reading_is_given_up(serve_tiny, log_lines, monkeypatch):
    monkeypatch.setattr(response, "SEND_TIMEOUT_S", 0.2)
    with (
        serve_tiny(EndlessFleet) as api,
        api.connect("/v1/completions", {"prompt": [9], "stream": True}),
    ):
        # The fleet never pauses, so the request can only end if the socket holds it back.
        [line] = wait_until(log_lines)
        assert api.fleet.open_streams == 0
    assert "status=499" in line
