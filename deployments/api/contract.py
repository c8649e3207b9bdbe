"""What the API needs from whatever stands behind it."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from warmkv.engine.errors import OverloadedError
from warmkv.engine.scheduler.request import Request, Update


class UnavailableError(RuntimeError):
    """No replica can serve. The client gets a 503, and this message."""


class ModelReplacedError(UnavailableError):
    """The model for which the request was tokenized has gone. Its successor may answer it."""

    def __init__(
        self, message: str = "The model was replaced or removed before the answer was complete."
    ) -> None:
        super().__init__(message)


class SwapConflictError(RuntimeError):
    """Two swaps of one model's weights have met. The client gets a 409."""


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

    def refusal(self, tenant: str, *, ahead: int) -> OverloadedError | None:
        """What a request would get now, after `ahead` more of the tenant's. On any thread."""

    async def check_health(self) -> None:
        """Raise an error that becomes a 503 unless requests can be served. Wakes no replica."""

    async def reset_cache(self, tenant: str, *, with_store: bool) -> bool:
        """Forget the tenant's prefixes. False if some may be left, as while they are in use."""


class Swapped(NamedTuple):
    version: str
    replicas: int  # that have the weights by now
    ended_choices: int  # that outlasted the drain


class Swaps(Protocol):
    """Replaces a fleet's weights in place."""

    version: str  # for `Request.pinned`. Any thread may read it

    async def swap(self, source: str, revision: str | None, drain_s: float) -> Swapped:
        """After a `SwapError`, nothing has changed."""
