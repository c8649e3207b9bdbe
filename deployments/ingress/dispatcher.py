"""The fleet as the API sees it: streams that wait fairly, and go on when their replica dies."""

import asyncio
import contextlib
import contextvars
import dataclasses
import itertools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple

from warmkv.deployments.api.contract import OverloadedError, UnavailableError
from warmkv.deployments.ingress.admission import WaitingRoom
from warmkv.deployments.ingress.placer import Placer
from warmkv.deployments.messages import Call, GivenBackError
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.step_loop import EngineFailedError
from warmkv.engine.scheduler.request import Request, Update

logger = logging.getLogger(__name__)

MAX_LOST_REPLICAS = 3  # so a request that kills its replica kills no more than this many
RESUME_TIMEOUT_S = 600.0  # at least: a replacement may first have to download the model

# Runs a call on some replica. It ends when the call does, with the reason if there is no answer.
Generate = Callable[[Call], Awaitable[Exception | None]]


class Delivery(NamedTuple):
    replica: str
    updates: list[Update]


Inbox = asyncio.Queue[Delivery | Exception]  # holds at most one answer


class Dispatcher:
    """Each attempt at a request has an id of its own, so a lost replica's late tokens miss."""

    def __init__(
        self, settings: ServerSettings, placer: Placer, generate: Generate, address: str
    ) -> None:
        self._timeout_s = settings.queue_timeout_s
        self._placer = placer
        self._generate = generate
        self._address = address
        self._inboxes: dict[str, Inbox] = {}  # by attempt
        self._unanswered: dict[str, Call] = {}  # by attempt, oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self.waiting_room = WaitingRoom(settings.max_queued_requests)
        self.sources: dict[str, str] = {}  # by request: the address behind its latest updates
        self.resumed_streams = 0

    def receive_tokens(self, replica: str, streams: list[list[Update]]) -> None:
        for updates in streams:
            if inbox := self._inboxes.get(updates[0].request_id):
                inbox.put_nowait(Delivery(replica, updates))

    def backlogs(self) -> dict[str, list[str]]:
        """By replica, the attempts that it has accepted and not begun to answer, oldest first."""
        backlogs: dict[str, list[str]] = {}
        for attempt, call in self._unanswered.items():
            if call.acceptance:
                backlogs.setdefault(call.acceptance.replica, []).append(attempt)
        return backlogs

    async def stream(self, request: Request) -> AsyncGenerator[list[Update], None]:
        output = list(request.output)
        cached_tokens: int | None = None  # the first answer's, as in an undisturbed run
        losses, previous = 0, None
        for number in itertools.count():
            rest = dataclasses.replace(request, id=f"{request.id}/{number}", output=tuple(output))
            call = Call(rest, self._address, avoid=previous)
            try:
                async with contextlib.aclosing(self._attempt(call)) as deliveries:
                    async for replica, updates in deliveries:
                        self.sources[request.id] = replica
                        if cached_tokens is None:
                            cached_tokens = updates[0].cached_tokens
                        for update in updates:
                            update.request_id, update.cached_tokens = request.id, cached_tokens
                        output += (it.token for it in updates if it.token is not None)
                        yield updates
                return
            except (RequestError, OverloadedError, UnavailableError):
                raise
            except GivenBackError:
                pass
            except Exception as error:
                losses += 1
                self._note_loss(call, error, losses)
            finally:
                self.sources.pop(request.id, None)
            previous = call.acceptance.replica if call.acceptance else None

    async def _attempt(self, call: Call) -> AsyncGenerator[Delivery, None]:
        request, finished = call.request, False
        inbox: Inbox = asyncio.Queue()
        if not request.output:  # an answer that has begun is never turned away
            self.waiting_room.enter(request.tenant, request.id, inbox.put_nowait)
        self._inboxes[request.id], self._unanswered[request.id] = inbox, call
        # Calls made in one HTTP request's context would share an id, which wedges Serve's router.
        task = asyncio.create_task(self._call(call, inbox), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        wait_s = max(self._timeout_s, RESUME_TIMEOUT_S) if request.output else self._timeout_s
        deadline = asyncio.get_running_loop().call_later(wait_s, self._expire, call, inbox, wait_s)
        try:
            while not finished:
                delivery = await inbox.get()
                if isinstance(delivery, Exception):
                    raise delivery
                self._stop_waiting(request)
                finished = delivery.updates[-1].finish_reason is not None
                yield delivery
        finally:
            deadline.cancel()
            del self._inboxes[request.id]
            self._stop_waiting(request)
            self._placer.finish(call)
            if not finished:
                task.cancel()
                if call.acceptance:
                    call.acceptance.cancel()

    async def _call(self, call: Call, inbox: Inbox) -> None:
        failure: Exception | None = ConnectionError("The call was cancelled.")
        try:
            failure = await self._generate(call)
        except Exception as error:
            failure = error
        finally:
            if failure:
                inbox.put_nowait(failure)

    def _stop_waiting(self, request: Request) -> None:
        if self._unanswered.pop(request.id, None):
            self.waiting_room.leave(request.tenant, request.id)

    def _expire(self, call: Call, inbox: Inbox, waited_s: float) -> None:
        if not call.acceptance:
            inbox.put_nowait(UnavailableError(f"No replica was ready in {waited_s:g} s."))

    def _note_loss(self, call: Call, error: Exception, losses: int) -> None:
        cause = str(error).partition("\n")[0]
        logger.warning("Request %r lost its replica. %s", call.request.id, cause)
        if call.acceptance:
            has_ended = isinstance(error, EngineFailedError)  # a lost connection may come back
            self._placer.suspect(call.acceptance.replica, for_good=has_ended)
        if losses == MAX_LOST_REPLICAS:
            raise UnavailableError(f"The request lost its replica {losses} times.") from error
        self.resumed_streams += 1
