"""What a protocol supplies in order to answer: a mapping from a job's deltas to its own JSON."""

import json
from abc import ABC, abstractmethod

from warmkv.deployments.api.choice import Choice, Delta, Usage
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.jobs import Job
from warmkv.deployments.api.requests import Json

# ASCII only: some clients would split a line at U+2028 or U+0085.
ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
encode_json = ENCODER.encode


def named_event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {encode_json({'type': kind} | fields)}\n\n"


class Writer(ABC):
    """A stream calls `events` for each delta and then `last_events`. Else `whole` is called."""

    def __init__(self, job: Job, *, streams: bool) -> None:
        self.job, self.streams = job, streams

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
        """From one delta for each choice. It may be called on a thread."""

    async def keep(self, usage: Usage) -> None:  # noqa: B027
        """Called after the last delta has been written, and before the client learns of the end."""
