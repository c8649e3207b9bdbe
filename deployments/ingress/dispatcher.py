"""The fleet as the API sees it: streams that wait fairly, and go on when their replica dies."""

import asyncio
import contextlib
import contextvars
import dataclasses
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from warmkv.deployments.api.contract import Delivery, ModelReplacedError, UnavailableError
from warmkv.deployments.ingress.admission import AdmissionQueue
from warmkv.deployments.ingress.attempt import Attempt
from warmkv.deployments.ingress.placer import Placer
from warmkv.deployments.ingress.watchdog import Watchdog
from warmkv.deployments.messages import Tokens
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.errors import EngineFailedError, OverloadedError, RequestError, WithdrawnError
from warmkv.engine.scheduler.request import Request

logger = logging.getLogger(__name__)

MAX_LOST_REPLICAS = 3  # so a request that kills its replica kills no more than this many
RESUME_TIMEOUT_S = 600.0  # at least: a replacement may first have to download the model

# Runs an attempt on some replica, and ends with it: with the reason, if there is no whole answer.
Generate = Callable[[Attempt], Awaitable[Exception | None]]


class Dispatcher:
    def __init__(
        self,
        settings: ServerSettings,
        placer: Placer,
        generate: Generate,
        ping: Callable[[str], Awaitable[None]],
        address: str,
    ) -> None:
        self._timeout_s = settings.queue_timeout_s
        self._placer = placer
        self._generate = generate
        self._watchdog = Watchdog(ping)
        self._address = address
        self._attempts: dict[str, Attempt] = {}  # by id, oldest first
        self._tasks: set[asyncio.Task[None]] = set()  # a call outlasts its last token by a moment
        self.queue = AdmissionQueue(settings.max_queued_requests)
        self.resumed_streams = 0
        self._is_retired = False

    @property
    def is_busy(self) -> bool:
        return bool(self._attempts)

    def owns(self, attempt: Attempt) -> bool:
        return self._attempts.get(attempt.request.id) is attempt

    def reconfigure(self, settings: ServerSettings) -> None:
        self._timeout_s, self.queue.slots = settings.queue_timeout_s, settings.max_queued_requests

    def retire(self) -> None:
        """No replica of this model will come. Those that drain finish what they have accepted."""
        self._is_retired = True
        for attempt in self._attempts.values():
            if not (attempt.acceptance or attempt.is_answered):
                attempt.inbox.put_nowait(ModelReplacedError())

    def receive_tokens(self, message: Tokens) -> None:
        sender = None  # the message has its name, and only an attempt its address
        for updates in message.streams:
            if attempt := self._attempts.get(updates[0].request_id):
                attempt.inbox.put_nowait(Delivery(message.replica, updates))
                sender = attempt.acceptance or sender
        if sender:
            self._watchdog.hear(sender.replica)

    def watch(self) -> None:
        """Call it at each of the watchdog's ticks. Moves the requests of frozen replicas."""
        busy = {replica for it in self._attempts.values() if (replica := it.replica)}
        self._watchdog.tick(busy, self._placer.profiles.keys())
        self._placer.frozen = frozen = frozenset(self._watchdog.frozen)
        for attempt in self._attempts.values() if frozen else ():
            is_stuck = attempt.replica in frozen and attempt.inbox.empty()
            # With nowhere to go, a thaw is the best hope.
            if is_stuck and self._placer.usable(attempt.request):
                attempt.inbox.put_nowait(ConnectionError("It does not answer."))

    def backlogs(self) -> dict[str, list[str]]:
        """By replica, the attempts that it has accepted and not begun to answer, oldest first."""
        backlogs: dict[str, list[str]] = {}
        for attempt_id, attempt in self._attempts.items():
            if attempt.acceptance and not attempt.is_answered:
                backlogs.setdefault(attempt.acceptance.replica, []).append(attempt_id)
        return backlogs

    async def stream(self, request: Request) -> AsyncGenerator[Delivery, None]:
        output, started_at = list(request.output), time.monotonic()
        is_answered = False
        try:
            async with contextlib.aclosing(self._attempt_until_done(request, output)) as deliveries:
                async for delivery in deliveries:
                    is_answered = True
                    yield delivery
        finally:
            if is_answered:
                self._placer.record(request, output, time.monotonic() - started_at)

    async def _attempt_until_done(
        self, request: Request, output: list[int]
    ) -> AsyncGenerator[Delivery, None]:
        """Adds each token to `output`."""
        cached_tokens: int | None = None  # the first answer's, as in an undisturbed run
        losses, previous = 0, None
        for number in itertools.count():
            rest = dataclasses.replace(request, id=f"{request.id}/{number}", output=tuple(output))
            attempt = Attempt(rest, self._address, avoid=previous)
            try:
                async with contextlib.aclosing(self._run(attempt)) as deliveries:
                    async for delivery in deliveries:
                        if cached_tokens is None:
                            cached_tokens = delivery.updates[0].cached_tokens
                            self._placer.confirm(attempt, cached_tokens)
                        for update in delivery.updates:
                            update.request_id, update.cached_tokens = request.id, cached_tokens
                        output += (it.token for it in delivery.updates if it.token is not None)
                        yield delivery
                return
            except (RequestError, OverloadedError, UnavailableError):
                raise
            except WithdrawnError:
                pass
            except Exception as error:
                losses += 1
                self._note_loss(attempt, error, losses)
            previous = attempt.acceptance.replica if attempt.acceptance else None

    async def _run(self, attempt: Attempt) -> AsyncGenerator[Delivery, None]:
        request, finished = attempt.request, False
        if self._is_retired:
            raise ModelReplacedError
        if not request.output:  # an answer that has begun is never turned away
            self.queue.enter(attempt)
        self._attempts[request.id] = attempt
        # Calls made in one HTTP request's context would share an id, which wedges Serve's router.
        task = asyncio.create_task(self._call(attempt), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        wait_s = max(self._timeout_s, RESUME_TIMEOUT_S) if request.output else self._timeout_s
        deadline = asyncio.get_running_loop().call_later(wait_s, _expire, attempt, wait_s)
        try:
            while not finished:
                delivery = await attempt.inbox.get()
                if isinstance(delivery, Exception):
                    raise delivery
                attempt.is_answered = True
                self.queue.leave(attempt)
                finished = delivery.updates[-1].finish_reason is not None
                yield delivery
        finally:
            deadline.cancel()
            del self._attempts[request.id]
            self.queue.leave(attempt)
            self._placer.finish(attempt)
            if not finished:
                task.cancel()
                if attempt.acceptance:
                    attempt.acceptance.cancel()

    async def _call(self, attempt: Attempt) -> None:
        failure: Exception | None = ConnectionError("The call was cancelled.")
        try:
            failure = await self._generate(attempt)
        except Exception as error:
            failure = error
        finally:
            if failure:
                attempt.inbox.put_nowait(failure)

    def _note_loss(self, attempt: Attempt, error: Exception, losses: int) -> None:
        cause = str(error).partition("\n")[0]
        logger.warning("Request %r lost its replica. %s", attempt.request.id, cause)
        if attempt.acceptance:
            has_ended = isinstance(error, EngineFailedError)  # a lost connection may come back
            self._placer.suspect(attempt.acceptance.replica, for_good=has_ended)
        if losses == MAX_LOST_REPLICAS:
            raise UnavailableError(f"The request lost its replica {losses} times.") from error
        self.resumed_streams += 1


def _expire(attempt: Attempt, waited_s: float) -> None:
    if not attempt.acceptance:
        attempt.inbox.put_nowait(UnavailableError(f"No replica was ready in {waited_s:g} s."))
