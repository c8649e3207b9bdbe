"""What the API needs from whatever stands behind it."""

from collections.abc import AsyncGenerator
from typing import Protocol

from warmkv.engine.scheduler.request import Request, Update


class OverloadedError(RuntimeError):
    """There is no room to wait in. The client gets a 429, and this message."""


class UnavailableError(RuntimeError):
    """No replica can serve. The client gets a 503, and this message."""


class Fleet(Protocol):
    """Whatever turns requests into tokens: an engine in this process, or many replicas."""

    def stream(self, request: Request) -> AsyncGenerator[list[Update], None]:
        """Yield the request's updates, one or more at a time. Closing the stream aborts it.

        Raises `RequestError` (400), `OverloadedError` or `UnavailableError`. After the first
        updates have gone out, any of these becomes an error frame instead.
        """

    def replica_of(self, request_id: str) -> str:
        """Name the source of the updates that this request's open stream has just yielded."""

    async def check_health(self) -> None:
        """Raise `UnavailableError` unless requests can be served. Never wakes a replica."""
