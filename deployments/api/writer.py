"""What a protocol supplies in order to answer: a mapping from a job's deltas to its own JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import ClassVar

from warmkv.deployments.api.choice import Choice, Delta, Usage
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.jobs import Job
from warmkv.deployments.api.requests import Json

# ASCII only: some clients would split a line at U+2028 or U+0085.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
encode_json = _ENCODER.encode

Write = Callable[[Callable[[], str]], Awaitable[str]]  # calls it, on a thread if it may take long


def _encode_in_python(data: object) -> str:
    """Slower, but the encoder in C would keep the GIL, and stop all streams for seconds."""
    return "".join(_ENCODER.iterencode(data))


class Writer(ABC):
    """A stream calls `events` for each delta and then `last_events`. Else `whole` is called.

    Calls come one at a time, but all except `keep` may be on a thread.
    """

    repeats_logprobs: ClassVar[bool] = False  # whether an event may have those of earlier deltas

    def __init__(self, job: Job, *, streams: bool) -> None:
        self.job, self.streams = job, streams
        has_logprobs = job.params.logprobs is not None or job.params.prompt_logprobs is not None
        self.encode: Callable[[object], str] = _encode_in_python if has_logprobs else encode_json

    def set_fingerprint(self, system_fingerprint: str) -> None:  # noqa: B027
        """Called before anything is written, if the fleet names its weights."""

    @abstractmethod
    def events(self, choice: Choice, delta: Delta) -> str:
        """Server-sent events. A choice's first delta and its last always give some."""

    @abstractmethod
    def last_events(self, usage: Usage) -> str: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> str:
        """For a stream that has begun. They make the protocol's SDK raise."""

    @abstractmethod
    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        """From one delta for each choice."""

    async def keep(self, usage: Usage, write: Write) -> None:  # noqa: B027
        """Called after the last delta has been written, and before the client learns of the end."""

    def _named_event(self, kind: str, **fields: object) -> str:
        return f"event: {kind}\ndata: {self.encode({'type': kind} | fields)}\n\n"
