"""The fleet as the API sees it: streams that wait fairly, and go on when their replica dies."""

import asyncio
import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable

from warmkv.deployments.api.contract import OverloadedError, UnavailableError
from warmkv.deployments.messages import Call
from warmkv.deployments.placer import Placer
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import SideChannel, replica_name
from warmkv.deployments.waiting_room import WaitingRoom
from warmkv.engine.core.request import Request, Update
from warmkv.engine.errors import RequestError

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3  # so a request that kills its replica kills no more than this many

# Runs a call on some replica. It ends when the call does, with the reason if there is no answer.
Generate = Callable[[Call], Awaitable[Exception | None]]
Inbox = asyncio.Queue[tuple[str, list[Update]] | Exception]  # holds at most one answer


class ReplicaLostError(RuntimeError):
    """An attempt ended through no known fault of the request."""


class Dispatcher:
    def __init__(self, settings: ServerSettings, placer: Placer, generate: Generate) -> None:
        self._timeout_s = settings.queue_timeout_s
        self._placer = placer
        self._generate = generate
        self._inboxes: dict[str, Inbox] = {}  # by attempt, so a lost replica's late tokens miss
        self._sources: dict[str, str] = {}  # the replica's address, by request id
        self._calls: set[asyncio.Task[None]] = set()
        self.waiting_room = WaitingRoom(settings.max_queued_requests)
        self.channel = SideChannel(self)
        self.resumed_streams = 0

    def replica_of(self, request_id: str) -> str:
        return replica_name(self._sources[request_id])

    def receive_tokens(self, replica: str, streams: list[list[Update]]) -> None:
        """Called by replicas, over the side channel."""
        for updates in streams:
            if inbox := self._inboxes.get(updates[0].request_id):
                inbox.put_nowait((replica, updates))

    async def stream(self, request: Request) -> AsyncGenerator[list[Update], None]:
        output = list(request.output)
        cached_tokens: int | None = None  # the first attempt's, as in an undisturbed run
        for attempt in range(MAX_ATTEMPTS):
            rest = dataclasses.replace(request, id=f"{request.id}/{attempt}", output=tuple(output))
            self.resumed_streams += attempt > 0
            try:
                async with contextlib.aclosing(self._attempt(rest)) as deliveries:
                    async for self._sources[request.id], updates in deliveries:
                        if cached_tokens is None:
                            cached_tokens = updates[0].cached_tokens
                        for update in updates:
                            update.request_id, update.cached_tokens = request.id, cached_tokens
                        output += (it.token for it in updates if it.token is not None)
                        yield updates
                return
            except ReplicaLostError as error:
                logger.warning("Request %r lost its replica: %s", request.id, error)
            finally:
                self._sources.pop(request.id, None)
        raise UnavailableError(f"The request lost its replica {MAX_ATTEMPTS} times.")

    async def _attempt(self, request: Request) -> AsyncGenerator[tuple[str, list[Update]], None]:
        inbox: Inbox = asyncio.Queue()
        if not request.output:  # an answer that has begun is never turned away
            self.waiting_room.enter(request.tenant, request.id, inbox.put_nowait)
        self._inboxes[request.id] = inbox
        call, finished = Call(request, self.channel.address), False
        # Calls made in one HTTP request's context would share an id, which wedges Serve's router.
        task = asyncio.create_task(self._call(call, inbox), context=contextvars.Context())
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        deadline = asyncio.get_running_loop().call_later(self._timeout_s, self._expire, call, inbox)
        try:
            while not finished:
                delivery = await inbox.get()
                if isinstance(delivery, Exception):
                    raise self._explain(delivery, call)
                self.waiting_room.leave(request.tenant, request.id)
                finished = delivery[1][-1].finish_reason is not None
                yield delivery
        finally:
            deadline.cancel()
            del self._inboxes[request.id]
            self.waiting_room.leave(request.tenant, request.id)
            self._placer.finish(call)
            if not finished:
                task.cancel()
                if call.acceptance:
                    call.acceptance.cancel()

    async def _call(self, call: Call, inbox: Inbox) -> None:
        failure: Exception | None = ReplicaLostError("The call was cancelled.")
        try:
            failure = await self._generate(call)
        except Exception as error:
            failure = error
        finally:
            if failure:
                inbox.put_nowait(failure)

    def _expire(self, call: Call, inbox: Inbox) -> None:
        if not call.acceptance:
            inbox.put_nowait(UnavailableError(f"No replica was ready in {self._timeout_s:g} s."))

    def _explain(self, error: Exception, call: Call) -> Exception:
        if isinstance(error, RequestError | OverloadedError | UnavailableError):
            return error
        if call.acceptance:
            self._placer.suspect(call.acceptance.replica)
        first_line = str(error).partition("\n")[0]
        return ReplicaLostError(f"{type(error).__name__}: {first_line}")
