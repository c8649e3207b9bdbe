"""An ingress's one record of a request, for as long as one replica works on it."""

import asyncio
import pickle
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
    chosen: str | None = None  # the best ranked replica
    pull: Pull | None = None
    outlook: Outlook | None = None
    forecast: Forecast | None = None
    acceptance: Acceptance | None = None

    @property
    def replica(self) -> str | None:
        """The one that it waits for."""
        return self.acceptance.replica if self.acceptance else self.chosen

    def __reduce__(self) -> tuple[Any, ...]:
        """Serve shows its router a call's argument itself. The replica's copy is a `Call`."""
        call = Call(replace(self.request, outlook=self.outlook), self.ingress, self.pull)
        return pickle.loads, (pickle.dumps(call),)  # Ray's own pickler is much slower
