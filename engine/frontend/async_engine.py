"""An engine's requests as asyncio streams, for a replica and for `warmkv batch` alike."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass, field

from warmkv.engine.engine import Engine
from warmkv.engine.errors import OverloadedError, WeightsChangedError, WithdrawnError
from warmkv.engine.frontend.grammar import GrammarCompiler
from warmkv.engine.frontend.step_loop import EngineLoop
from warmkv.engine.frontend.tenant_threads import TenantThreads
from warmkv.engine.frontend.token_rules import constraint_of
from warmkv.engine.kv.namespace import tenant_of
from warmkv.engine.scheduler.request import Origin, Request, Update
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.scheduler.sequence import Chunk

HOLD_SHARE = 0.95  # of the interval; the timer and the way to the client take the rest
FORGETTING_SHARE = 0.25  # of the time, at most: it visits the whole pool, between two steps
DRAIN_POLL_S = 0.01


@dataclass(slots=True)
class _Stream:
    reader: str
    held: list[Update] = field(default_factory=list)  # at most the request's answer
    error: Exception | None = None
    started_at: float | None = None  # its first step, by `time.monotonic`
    is_due: asyncio.Event = field(default_factory=asyncio.Event)


class AsyncEngine:
    """Create it on the event loop that uses it. `on_add` and `on_step` run on the step loop.

    A request's first update and its last are passed on at once. The others wait for a timer of
    `interval_s` that all streams share, because every chunk costs a server about a millisecond.
    """

    def __init__(
        self,
        engine: Engine,
        grammars: GrammarCompiler,
        *,
        first_weights: str = "",
        interval_s: float = 0.0,
        queue_timeout_s: float | None = None,
        on_add: Callable[[str], None] = lambda request_id: None,
        on_step: Callable[[list[Chunk], float], None] = lambda plan, seconds: None,
    ) -> None:
        """`first_weights` is the version of those that were loaded at start."""
        self._first_weights = first_weights
        self._grammars, self._threads = grammars, TenantThreads()
        self._limits = engine.scheduler.limits
        self._resetting = asyncio.Lock()
        self.set_times(interval_s, queue_timeout_s)
        self._on_add = on_add
        self._events = asyncio.get_running_loop()
        self._streams: dict[str, _Stream] = {}
        # Shared with the step loop, which wakes the event loop only when it must.
        self._steps: deque[list[Update]] = deque()
        self._timer_is_set = False
        self._stepped_at = time.monotonic()
        self.loop = EngineLoop(engine, self._deliver, self._on_failure, on_step, self._on_start)

    def set_times(self, interval_s: float, queue_timeout_s: float | None) -> None:
        self._hold_s, self._queue_timeout_s = HOLD_SHARE * interval_s, queue_timeout_s

    async def stream(self, request: Request, reader: str = "") -> AsyncGenerator[list[Update]]:
        """Yield the request's updates, one or more at a time. Closing the stream aborts it."""
        stream = self._streams[request.id] = _Stream(reader)
        arrived_at = request.arrived_at or time.monotonic()
        try:
            await self._add(request)
            await self._wait_in_queue(request, stream)
            if stream.held:
                now, weights = time.monotonic(), request.weights or self._first_weights
                started_at = max(stream.started_at or now, arrived_at)
                stream.held[0].origin = Origin(weights, started_at - arrived_at, now - started_at)
            while await stream.is_due.wait() and not stream.error:
                stream.is_due.clear()
                updates, stream.held = stream.held, []
                yield updates
                if updates[-1].finish_reason:
                    return
            assert stream.error
            raise stream.error
        finally:
            del self._streams[request.id]
            self.loop.call(lambda engine: engine.scheduler.abort(request.id))

    async def withdraw(self, request_ids: list[str]) -> None:
        """End the streams of those of these requests that have not started."""

        def select(engine: Engine) -> list[str]:
            sequences = filter(None, map(engine.scheduler.sequences.get, request_ids))
            return [it.request.id for it in sequences if not it.has_started]

        self._fail(await self.loop.run(select), WithdrawnError())

    async def forget(self, tenant: str) -> bool:
        """Drop the tenant's cached blocks. False if some are in use, and therefore stay."""
        async with self._resetting:
            started = time.monotonic()
            is_whole = await self.loop.run(
                lambda engine: engine.scheduler.kv.forget(lambda it: tenant_of(it) == tenant)
            )
            await asyncio.sleep((time.monotonic() - started) * (1 / FORGETTING_SHARE - 1))
        return is_whole

    async def change_weights(self, commit: Callable[[], list[str]], drain_s: float) -> int:
        """Run `commit` once the started requests have ended, or have had `drain_s` to.

        The rest are refused at once. Add no new one meanwhile. Returns how many were cut short.
        """

        def select(engine: Engine) -> list[str]:
            requests = [it.request for it in engine.scheduler.sequences.values()]
            return [it.id for it in requests if may_refuse(engine.scheduler, it)]

        deadline = time.monotonic() + drain_s
        self._fail(refused := await self.loop.run(select), WeightsChangedError())
        while time.monotonic() < deadline and await self.loop.run(lambda it: it.has_work):
            await asyncio.sleep(DRAIN_POLL_S)
        self._fail(aborted := await self.loop.run(lambda _: commit()), WeightsChangedError())
        return len(set(aborted) - set(refused))

    def abandon(self, reader: str | None, error: Exception) -> None:
        """End the streams of a reader that has gone, or of all, so none is computed in vain."""
        self._fail([key for key, it in self._streams.items() if reader in (None, it.reader)], error)

    async def _add(self, request: Request) -> None:
        constraint = None
        if request.grammar is not None or request.rules is not None:
            constraint = await self._threads.run(
                request.tenant, constraint_of, request, self._grammars, self._limits
            )

        def add(engine: Engine) -> None:
            self._on_add(request.id)
            engine.scheduler.add(request, constraint)

        await self.loop.run(add)

    async def _wait_in_queue(self, request: Request, stream: _Stream) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._queue_timeout_s):
                    await stream.is_due.wait()
                return
            if await self.loop.run(lambda engine: may_refuse(engine.scheduler, request)):
                raise OverloadedError(f"The request waited {self._queue_timeout_s:g} s in vain.")

    def _on_start(self, request_id: str, started_at: float) -> None:
        """On the step loop's thread."""
        if stream := self._streams.get(request_id):
            stream.started_at = started_at

    def _deliver(self, updates: list[Update]) -> None:
        """On the step loop's thread."""
        self._steps.append(updates)
        now = time.monotonic()  # uvloop's own clock stands still while its thread sleeps
        step_s, self._stepped_at = now - self._stepped_at, now
        if urgent := [it.request_id for it in updates if it.is_first or it.finish_reason]:
            self._events.call_soon_threadsafe(self._release, urgent)
        if len(urgent) < len(updates) and not self._timer_is_set:
            self._timer_is_set = True
            # After a step that outlasts the hold, waiting would probably merge nothing.
            due_at = now + self._hold_s if step_s < self._hold_s else now
            self._events.call_soon_threadsafe(self._set_timer, due_at)

    def _on_failure(self, error: Exception) -> None:
        """On any thread."""
        self._events.call_soon_threadsafe(self._fail, self._streams, error)

    def _set_timer(self, due_at: float) -> None:
        self._events.call_later(due_at - time.monotonic(), self._release_all)

    def _release_all(self) -> None:
        self._timer_is_set = False  # first, so that a step which is missed here sets it again
        self._release(self._streams)

    def _release(self, request_ids: Iterable[str]) -> None:
        while self._steps:
            for update in self._steps.popleft():
                if stream := self._streams.get(update.request_id):
                    stream.held.append(update)
        for request_id in request_ids:
            if (stream := self._streams.get(request_id)) and stream.held:
                stream.is_due.set()

    def _fail(self, request_ids: Iterable[str], error: Exception) -> None:
        for stream in filter(None, map(self._streams.get, request_ids)):
            stream.error = error
            stream.is_due.set()


def may_refuse(scheduler: Scheduler, request: Request) -> bool:
    """Whether `request` has not started, and no part of its response would be thrown away."""
    sequence = scheduler.sequences.get(request.id)
    if sequence is None or sequence.has_started or request.output:
        return False
    return all(other.request.response != request.response for other in scheduler.running)
