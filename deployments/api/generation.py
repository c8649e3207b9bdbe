"""Runs a job's choices on a fleet, and writes the response whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from warmkv.deployments.api.choice import Choice, Json
from warmkv.deployments.api.contract import Fleet
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.jobs import Job
from warmkv.deployments.api.outcome import Outcome
from warmkv.engine.frontend.answer import Piece

DONE = b"data: [DONE]\n\n"

# ASCII only: some clients would split a line at U+2028 or U+0085.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
encode_json = _ENCODER.encode


def event(data: Json) -> bytes:
    return f"data: {encode_json(data)}\n\n".encode()


class Generation:
    """Ask for one form of the response, once. Cancelling or closing it ends every choice's work."""

    def __init__(self, job: Job, fleet: Fleet, outcome: Outcome) -> None:
        self._job = job
        self._fleet = fleet
        self._outcome = outcome
        self._created = int(time.time())
        self._may_be_large = job.choices[0].request.params.logprobs is not None
        # Bounded, so that a slow reader gets merged pieces and not a backlog of small ones.
        self._ready = asyncio.Queue[tuple[Choice, Piece] | Exception](len(job.choices))

    async def whole(self) -> Json:
        choices = self._job.choices
        pieces: list[list[Piece]] = [[] for _ in choices]

        def build() -> list[Json]:
            return [choice.whole(Piece.join(pieces[choice.index])) for choice in choices]

        try:
            async with aclosing(self._batches()) as batches:
                async for batch, _ in batches:
                    for choice, piece in batch:
                        pieces[choice.index].append(piece)
            entries = await asyncio.to_thread(build) if self._may_be_large else build()
        finally:
            self._record()
        return self._head(choices[0].whole_object) | {"choices": entries, "usage": self._usage()}

    async def whole_text(self) -> str:
        response = await self.whole()
        if not self._may_be_large:
            return encode_json(response)
        # Slower, but the encoder in C would keep the GIL, and stop all streams for seconds.
        return await asyncio.to_thread("".join, _ENCODER.iterencode(response))

    async def events(self) -> AsyncGenerator[tuple[bytes, bool], None]:
        """Yields all the events that are ready, and whether they are the last."""
        head = self._head(self._job.choices[0].chunk_object)
        reports_usage = self._job.body.stream_options.include_usage
        # Only the choice differs from chunk to chunk.
        opening = f'data: {encode_json(head)[:-1]},"choices":['
        closing = '],"usage":null}\n\n' if reports_usage else "]}\n\n"
        try:
            async with aclosing(self._batches()) as batches:
                async for batch, is_last in batches:
                    entries = [entry for choice, piece in batch if (entry := choice.chunk(piece))]
                    data = "".join(opening + encode_json(e) + closing for e in entries).encode()
                    if is_last and reports_usage:
                        data += event(head | {"choices": [], "usage": self._usage()})
                    if data:
                        yield data + DONE if is_last else data, is_last
        finally:
            self._record()

    async def _batches(self) -> AsyncGenerator[tuple[list[tuple[Choice, Piece]], bool], None]:
        tasks = [asyncio.create_task(self._follow(choice)) for choice in self._job.choices]
        unfinished, ready = len(tasks), self._ready
        try:
            while unfinished:
                items = [await ready.get()]
                items += [ready.get_nowait() for _ in range(ready.qsize())]
                batch = [item for item in items if not isinstance(item, Exception)]
                unfinished -= sum(piece.finish_reason is not None for _, piece in batch)
                failure = next((item for item in items if isinstance(item, Exception)), None)
                if failure:
                    raise failure
                yield batch, not unfinished
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _follow(self, choice: Choice) -> None:
        outcome, request = self._outcome, choice.request
        try:
            async with aclosing(self._fleet.stream(request)) as stream:
                async for replica, updates in stream:
                    outcome.first_token_at = outcome.first_token_at or time.monotonic()
                    if replica not in outcome.replicas:
                        outcome.replicas.append(replica)
                    piece = choice.answer.advance(updates)
                    if piece.finish_reason:
                        break
                    await self._ready.put((choice, piece))
            if choice.answer.finish_reason not in ("stop", "length"):
                raise ApiError(500, choice.answer.error or "The answer broke off.")
            # Only now: once the last piece is out, this task may be cancelled while it closes.
            await self._ready.put((choice, piece))
        except Exception as error:
            await self._ready.put(error)

    def _head(self, kind: str) -> Json:
        name = self._job.choices[0].id_prefix + self._outcome.id
        return {"id": name, "object": kind, "created": self._created, "model": self._job.model}

    def _usage(self) -> Json:
        self._record()
        outcome = self._outcome
        return {
            "prompt_tokens": outcome.prompt_tokens,
            "completion_tokens": outcome.completion_tokens,
            "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
        }

    def _record(self) -> None:
        """A prompt counts once however many choices it has, and not as cached by its siblings."""
        outcome, choices, n = self._outcome, self._job.choices, self._job.body.n
        groups = [choices[start : start + n] for start in range(0, len(choices), n)]
        outcome.prompt_tokens = sum(len(group[0].request.prompt) for group in groups)
        outcome.cached_tokens = sum(min(c.answer.cached_tokens for c in group) for group in groups)
        outcome.completion_tokens = sum(len(choice.answer.tokens) for choice in choices)
        outcome.finish_reasons = [
            choice.finish_reason or choice.answer.finish_reason or "abort" for choice in choices
        ]
