"""Runs a job's choices on a fleet, and has the response written whole or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from functools import partial
from itertools import starmap
from typing import TypeVar

from warmkv.deployments.api.choice import Choice, Delta, Usage
from warmkv.deployments.api.contract import Fleet
from warmkv.deployments.api.errors import ApiError, as_api_error
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.writer import Writer
from warmkv.engine.errors import RequestError, WeightsChangedError
from warmkv.engine.frontend.schema_check import schema_violation
from warmkv.engine.frontend.system_fingerprint import system_fingerprint
from warmkv.engine.frontend.tenant_threads import TenantThreads

T = TypeVar("T")
Batch = list[tuple[Choice, Delta]]

MAX_INLINE_LOGPROBS = 256  # so few take a few milliseconds, and are not worth a thread
# Apart, since a check may take seconds, which the tenant's streams should not wait for.
_WRITING, _CHECKING = TenantThreads(), TenantThreads()


class Generation:
    """Ask for one form of the response, once. Cancelling or closing it ends every choice's work."""

    def __init__(self, writer: Writer, fleet: Fleet, outcome: Outcome) -> None:
        self._writer, self._job = writer, writer.job
        self._fleet = fleet
        self._outcome = outcome
        self._weights = ""  # the version that gave the first token
        self._scored = 0  # tokens whose logprobs may be in what is written next

    async def whole(self) -> Json:
        deltas, writer = [Delta() for _ in self._job.choices], self._writer
        try:
            async with aclosing(self._batches()) as batches:
                async for batch, _ in batches:
                    for choice, delta in batch:
                        deltas[choice.index].add(delta)
        finally:
            usage = self._record()
        response = await self._write(partial(writer.whole, deltas, usage))
        await writer.keep(usage, self._write)
        return response

    async def whole_text(self) -> str:
        return await self._write(partial(self._writer.encode, await self.whole()))

    async def events(self) -> AsyncGenerator[tuple[bytes, bool], None]:
        """Yields all the events that are ready, and whether they are the last.

        It raises only before the first. A later failure is an event.
        """
        writer, has_begun = self._writer, False
        try:
            async with aclosing(self._batches()) as batches:
                async for batch, is_last in batches:
                    text = await self._write(partial("".join, starmap(writer.events, batch)))
                    if not writer.repeats_logprobs:
                        self._scored = 0
                    if is_last:
                        await writer.keep(usage := self._record(), self._write)
                        text += await self._write(partial(writer.last_events, usage))
                    if text:
                        has_begun = True
                        yield text.encode(), is_last
        except Exception as failure:
            if not has_begun:
                raise
            error = as_api_error(failure)
            self._outcome.failure = error.status
            yield (await self._write(partial(writer.error_events, error))).encode(), True
        finally:
            self._record()

    async def _write(self, work: Callable[[], T]) -> T:
        """Only logprobs can make a response so long that writing it would pause other streams."""
        params = self._job.params
        is_short = self._scored * (1 + (params.logprobs or 0)) <= MAX_INLINE_LOGPROBS
        if is_short and params.prompt_logprobs is None:
            return work()
        return await _WRITING.run(self._outcome.tenant, work)

    async def _batches(self) -> AsyncGenerator[tuple[Batch, bool], None]:
        """With each, whether it is the last."""
        unfinished = len(choices := self._job.choices)
        # A lone choice needs no task and no queue, which take a tenth of a chunk's time.
        batches = (
            self._follow(choices[0]) if unfinished == 1 else _merged(map(self._follow, choices))
        )
        async with aclosing(batches):
            while unfinished:
                for _, delta in (batch := await anext(batches)):
                    unfinished -= delta.finish_reason is not None
                    self._scored += len(delta.scored)
                yield batch, not unfinished

    async def _follow(self, choice: Choice) -> AsyncGenerator[Batch, None]:
        outcome, request = self._outcome, choice.request
        stream = self._fleet.stream(request)
        if outcome.trace:
            stream = outcome.trace.follow(stream, request, choice.index)
        async with aclosing(stream):
            async for replica, updates in stream:
                if (origin := updates[0].origin) and origin.weights != self._weights:
                    self._name_weights(origin.weights)
                outcome.first_token_at = outcome.first_token_at or time.monotonic()
                if replica not in outcome.replicas:
                    outcome.replicas.append(replica)
                delta = choice.advance(updates)
                if delta.finish_reason:
                    break
                yield [(choice, delta)]
        if choice.answer.finish_reason == "error" and updates[-1].is_requests_fault:
            raise RequestError(choice.answer.error or "")
        if choice.answer.finish_reason not in ("stop", "length"):
            raise ApiError(500, choice.answer.error or "The answer broke off.")
        if (left := choice.left_to_check()) and (
            violation := await _CHECKING.run(outcome.tenant, schema_violation, *left)
        ):
            choice.finish_reason = "error"
            raise ApiError(422, violation, param="response_format", code="schema_violation")
        # Only now: once the last delta is out, this may be cancelled while it closes the stream.
        yield [(choice, delta)]

    def _name_weights(self, version: str) -> None:
        """Replicas differ if their folder was overwritten between their starts."""
        if self._weights:
            raise WeightsChangedError
        self._weights, self._outcome.system_fingerprint = version, system_fingerprint(version)
        self._writer.set_fingerprint(self._outcome.system_fingerprint)

    def _record(self) -> Usage:
        """A prompt counts once however many choices it has, and not as cached by its siblings."""
        outcome, choices, n = self._outcome, self._job.choices, self._job.params.n
        groups = [choices[start : start + n] for start in range(0, len(choices), n)]
        outcome.prompt_tokens = sum(len(group[0].request.prompt) for group in groups)
        outcome.cached_tokens = sum(min(c.answer.cached_tokens for c in group) for group in groups)
        outcome.completion_tokens = sum(len(choice.answer.tokens) for choice in choices)
        outcome.finish_reasons = [choice.finish_reason or "abort" for choice in choices]
        return Usage(
            outcome.prompt_tokens,
            outcome.cached_tokens,
            outcome.completion_tokens,
            sum(choice.reasoning_tokens for choice in choices),
        )


async def _merged(sources: Iterable[AsyncGenerator[Batch, None]]) -> AsyncGenerator[Batch, None]:
    """All that they have ready at a time, until it is closed or one of them raises."""

    async def forward(source: AsyncGenerator[Batch, None]) -> None:
        try:
            async with aclosing(source):
                async for batch in source:
                    await ready.put(batch)
        except Exception as error:
            await ready.put(error)

    tasks = [asyncio.create_task(forward(source)) for source in sources]
    # Bounded, so that a slow reader gets merged deltas and not a backlog of small ones.
    ready = asyncio.Queue[Batch | Exception](len(tasks))
    try:
        while True:
            merged: Batch = []
            for item in [await ready.get(), *(ready.get_nowait() for _ in range(ready.qsize()))]:
                if isinstance(item, Exception):
                    raise item
                merged += item
            yield merged
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
