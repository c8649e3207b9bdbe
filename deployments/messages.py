"""What an ingress and an Engine replica tell each other, besides tokens and reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from warmkv.deployments.routing.transfers import Pull
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.scheduler.request import Request


class Profile(NamedTuple):
    """What never changes in a replica's life."""

    checkpoint: Checkpoint
    max_model_len: int
    kv_bytes_per_token: int


class GivenBackError(Exception):
    """A replica has returned a request that was still waiting, so that a new one can take it."""


class Acceptance(NamedTuple):
    replica: str  # its address
    cancel: Callable[[], None]


@dataclass(slots=True)
class Call:
    """One attempt at a request. The router fills in `pull` and `acceptance`."""

    request: Request
    ingress: str  # the address to which tokens go
    avoid: str | None = None  # the replica of the attempt before, if there is any other
    pull: Pull | None = None  # KV that the replica should fetch first
    acceptance: Acceptance | None = None  # set after the call has been sent, so it never travels
