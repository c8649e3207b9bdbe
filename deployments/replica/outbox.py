"""Carries a replica's tokens to the ingresses, in as few messages as latency allows.

Ray spends about a millisecond on every message and on every chunk that an ingress then streams.
So one message serves all of an ingress's streams, and carries several tokens of each.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from warmkv.engine.scheduler.request import Update

HOLD_SHARE = 0.95  # of the interval; the timer and the message take the rest

Send = Callable[[str, list[list[Update]]], Awaitable[None]]


@dataclass(slots=True)
class _Stream:
    ingress: str
    outcome: asyncio.Future[Exception | None]
    held: list[Update] = field(default_factory=list)


class Outbox:
    """A request's first update and its last go out at once; the others wait for a timer.

    `deliver` and `fail` are for the step loop's thread. All else belongs to the event loop.
    """

    def __init__(self, send: Send, interval_s: float) -> None:
        self._send = send
        self._hold_s = HOLD_SHARE * interval_s
        self._events = asyncio.get_running_loop()
        self._streams: dict[str, _Stream] = {}
        self._due: dict[str, list[list[Update]]] = {}  # by ingress; each inner list is one stream's
        self._senders: dict[str, asyncio.Task[None]] = {}  # one an ingress keeps tokens in order
        # Shared with the step loop, which wakes the event loop only when it must.
        self._steps: deque[list[Update]] = deque()
        self._unstarted: set[str] = set()
        self._timer_is_set = False
        self._stepped_at = time.monotonic()

    def open(self, request_id: str, ingress: str) -> asyncio.Future[Exception | None]:
        """Resolves to None once the ingress has the last update, or to why it never will."""
        stream = self._streams[request_id] = _Stream(ingress, self._events.create_future())
        self._unstarted.add(request_id)
        return stream.outcome

    def close(self, request_id: str, outcome: Exception | None = None) -> None:
        self._unstarted.discard(request_id)
        if (stream := self._streams.pop(request_id, None)) and not stream.outcome.done():
            stream.outcome.set_result(outcome)

    def deliver(self, updates: list[Update]) -> None:
        self._steps.append(updates)
        now = time.monotonic()  # uvloop's own clock stands still while its thread sleeps
        step_s, self._stepped_at = now - self._stepped_at, now
        urgent = [
            update.request_id
            for update in updates
            if update.finish_reason or update.request_id in self._unstarted
        ]
        if urgent:
            self._unstarted.difference_update(urgent)
            self._events.call_soon_threadsafe(self._release, urgent)
        if len(urgent) < len(updates) and not self._timer_is_set:
            self._timer_is_set = True
            # After a step that outlasts the hold, waiting would probably merge nothing.
            due_at = now + self._hold_s if step_s < self._hold_s else now
            self._events.call_soon_threadsafe(self._set_timer, due_at)

    def fail(self, error: Exception) -> None:
        self._events.call_soon_threadsafe(self._close_all, error)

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
                self._due.setdefault(stream.ingress, []).append(stream.held)
                stream.held = []
        for ingress in self._due.keys() - self._senders.keys():
            self._senders[ingress] = self._events.create_task(self._send_due(ingress))

    async def _send_due(self, ingress: str) -> None:
        try:
            while message := self._due.pop(ingress, None):
                await self._send(ingress, message)
                for updates in message:
                    if updates[-1].finish_reason:
                        self.close(updates[-1].request_id)
        except Exception as error:
            # The message may be lost, and whatever followed it would leave a gap in an answer.
            self._due.pop(ingress, None)
            self._close_all(error, ingress)
        finally:
            del self._senders[ingress]

    def _close_all(self, error: Exception, ingress: str | None = None) -> None:
        for request_id, stream in list(self._streams.items()):
            if ingress in (None, stream.ingress):
                self.close(request_id, error)
