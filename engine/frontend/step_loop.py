"""The thread that owns an engine in a server. Every other thread goes through `call`."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from warmkv.engine.audit import audit, audit_progress
from warmkv.engine.engine import Engine
from warmkv.engine.errors import AuditError, EngineFailedError
from warmkv.engine.scheduler.request import Update
from warmkv.engine.scheduler.sequence import Chunk

logger = logging.getLogger(__name__)

T = TypeVar("T")

AUDIT_WINDOW_BLOCKS = 2048
AUDIT_PERIOD_S = 2.0  # between windows under load
IDLE_AUDIT_DELAY_S = 0.1  # a client's next turn often follows at once, and should not wait
STUCK_AFTER_S = 120.0


class EngineLoop:
    """Steps while there is work, and audits the pool when idle and now and then under load.

    `deliver` receives each step's updates, and `observe` the chunks that it finished and its
    seconds. Before both, `on_start` receives each request whose first step this was, and when that
    began. These run on the loop's thread. `on_failure` receives the reason for the loop's end,
    once, on any thread. None of them may block.
    """

    def __init__(
        self,
        engine: Engine,
        deliver: Callable[[list[Update]], None],
        on_failure: Callable[[EngineFailedError], None],
        observe: Callable[[list[Chunk], float], None] = lambda plan, seconds: None,
        on_start: Callable[[str, float], None] = lambda request_id, started_at: None,
    ) -> None:
        self._engine = engine
        self._deliver = deliver
        self._on_failure = on_failure
        self._observe = observe
        self._on_start = on_start
        # A request or a transfer has only a few calls here at a time, which bounds its length.
        self._calls = queue.SimpleQueue[tuple[Callable[[Engine], Any], Future[Any]]]()
        self._ending = threading.Lock()  # no call joins the queue once the loop has ended
        self._failure: EngineFailedError | None = None
        self._busy_since: float | None = None  # the last progress; None while there is no work
        self._audit_cursor = 0
        self._unaudited_blocks = 0  # how far the cursor must move to cover the last step's effects
        self._next_audit_at = 0.0
        self.has_failed_audit = False
        self._thread = threading.Thread(target=self._run, name="warmkv-steps", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[Engine], T]) -> Future[T]:
        """Run `function` on the loop's thread, between two steps. It must be quick."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # so that a cancelled caller's clean-up still runs
        with self._ending:
            if self._failure:
                future.set_exception(self._failure)
            else:
                self._calls.put((function, future))
        return future

    async def run(self, function: Callable[[Engine], T]) -> T:
        """`call`, for a coroutine."""
        return await asyncio.wrap_future(self.call(function))

    def check_health(self) -> None:
        """Raise if the loop has ended. A stuck one ends here, so that nobody waits on it."""
        busy_since = self._busy_since
        if busy_since is not None and time.monotonic() - busy_since > STUCK_AFTER_S:
            self._end(EngineFailedError(f"The engine was stuck for {STUCK_AFTER_S:g} s."))
        if self._failure:
            raise self._failure

    def close(self) -> bool:
        """Returns whether the engine was sound up to then, so that its cache can be trusted."""
        closed = EngineFailedError("The engine was closed.")
        self.call(lambda _: self._end(closed))
        if self._failure in (None, closed):
            self._thread.join(STUCK_AFTER_S)
        return self._failure is closed

    def _run(self) -> None:
        try:
            while not self._failure:
                if self._engine.has_work:
                    self._step()
                else:
                    self._idle()
                while self._serve_call(timeout_s=0):
                    pass
        except Exception as error:
            logger.exception("The step loop has ended.")
            self.has_failed_audit = isinstance(error, AuditError)
            self._end(EngineFailedError(f"The engine failed: {type(error).__name__}: {error}"))

    def _step(self) -> None:
        started, earlier = time.monotonic(), self._engine.in_flight
        self._busy_since = self._busy_since or started
        step = self._engine.step()
        for chunk in step.plan:
            if chunk.starts_sequence:
                self._on_start(chunk.sequence.request.id, started)
        if step.updates:
            self._deliver(step.updates)
        finished = (earlier.plan if earlier else []) + ([] if self._engine.in_flight else step.plan)
        if finished:
            self._observe(finished, time.monotonic() - started)
        audit_progress(self._engine, step)
        self._unaudited_blocks = self._engine.kv.num_blocks
        if (
            step.plan or step.updates or self._engine.scheduler.is_loading
        ):  # a hung load ends itself
            self._busy_since = time.monotonic()
        elif self._engine.has_work:
            self._serve_call(timeout_s=AUDIT_PERIOD_S)  # only the end of a transfer can help
        if time.monotonic() >= self._next_audit_at:
            self._audit_next_window()

    def _idle(self) -> None:
        self._busy_since = None
        if self._serve_call(timeout_s=IDLE_AUDIT_DELAY_S if self._unaudited_blocks > 0 else None):
            return
        while self._unaudited_blocks > 0 and self._calls.empty():
            self._audit_next_window()

    def _audit_next_window(self) -> None:
        total = self._engine.kv.num_blocks
        window = range(self._audit_cursor, min(self._audit_cursor + AUDIT_WINDOW_BLOCKS, total))
        audit(self._engine, window if len(window) < total else None)
        self._audit_cursor = window.stop % total
        self._unaudited_blocks -= len(window)
        self._next_audit_at = time.monotonic() + AUDIT_PERIOD_S

    def _serve_call(self, timeout_s: float | None) -> bool:
        try:
            function, future = self._calls.get(timeout=timeout_s)
        except queue.Empty:
            return False
        self._busy_since = self._busy_since or time.monotonic()
        try:
            future.set_result(function(self._engine))
        except Exception as error:
            future.set_exception(error)
        return True

    def _end(self, failure: EngineFailedError) -> None:
        with self._ending:
            if self._failure:
                return
            self._failure = failure
        with contextlib.suppress(queue.Empty):
            while True:
                self._calls.get_nowait()[1].set_exception(failure)
        self._on_failure(failure)
