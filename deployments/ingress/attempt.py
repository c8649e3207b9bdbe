"""An ingress's one record of a request, for as long as one replica works on it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from warmkv.deployments.api.contract import Delivery
from warmkv.deployments.messages import Call
from warmkv.deployments.metrics.streams import Forecast
from warmkv.deployments.routing.transfers import Pull
from warmkv.engine.kv.reuse import Outlook
from warmkv.engine.scheduler.request import Request


class Acceptance(NamedTuple):
    replica: str  # its address
    cancel: Callable[[], None]


@dataclass(slots=True, eq=False)
class Attempt:
    request: Request  # under an id of this attempt's own, so that a lost replica's tokens miss
    ingress: str
    avoid: str | None = None  # the replica of the attempt before
    # Holds at most one answer.
    inbox: asyncio.Queue[Delivery | Exception] = field(default_factory=asyncio.Queue)
    is_answered: bool = False
    # The router fills these in.
    pull: Pull | None = None
    outlook: Outlook | None = None
    forecast: Forecast | None = None
    acceptance: Acceptance | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Serve shows its router a call's argument itself. The replica's copy is a `Call`."""
        return Call, (replace(self.request, outlook=self.outlook), self.ingress, self.pull)
