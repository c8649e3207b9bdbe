"""What the API needs from whatever stands behind it."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from warmkv.engine.scheduler.request import Request, Update


class UnavailableError(RuntimeError):
    """No replica can serve. The client gets a 503, and this message."""


class Delivery(NamedTuple):
    replica: str  # its name
    updates: list[Update]  # one or more


class Fleet(Protocol):
    """Whatever turns requests into tokens: an engine in this process, or many replicas."""

    def stream(self, request: Request) -> AsyncGenerator[Delivery, None]:
        """Closing the stream aborts the request.

        Raises `RequestError` (400), `OverloadedError` or `UnavailableError`. After the first
        updates have gone out, any of these becomes an error frame instead.
        """

    async def check_health(self) -> None:
        """Raise an error that becomes a 503 unless requests can be served. Wakes no replica."""

    async def reset_cache(self, tenant: str, *, with_store: bool) -> bool:
        """Forget the tenant's prefixes. False if some may be left, as while they are in use."""
