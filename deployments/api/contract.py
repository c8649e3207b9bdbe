"""What the API needs from whatever stands behind it."""

from typing import Protocol

from warmkv.engine.async_engine import Backend

# Prompts times `n`. Each choice is a stream of its own, and a request opens all of its at once.
MAX_STREAMS_PER_REQUEST = 256


class OverloadedError(RuntimeError):
    """There is no room to wait in. The client gets a 429, and this message."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class UnavailableError(RuntimeError):
    """No replica can serve. The client gets a 503, and this message."""


class Fleet(Backend, Protocol):
    """A backend whose streams raise `RequestError` (400), `OverloadedError` or `UnavailableError`.

    After the first updates have gone out, any of these becomes an error frame instead.
    """

    def replica_of(self, request_id: str) -> str:
        """Name the source of the updates that this request's open stream has just yielded."""

    async def check_health(self) -> None:
        """Raise `UnavailableError` unless requests can be served. Never wakes a replica."""
