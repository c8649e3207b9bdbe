"""What ingresses and Engine replicas tell each other. Imports no Ray."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from prometheus_client import Metric

from warmkv.deployments.routing.fleet_history import Sighting
from warmkv.deployments.routing.transfers import Pull
from warmkv.engine.errors import SwapError
from warmkv.engine.kv.fingerprint import Fingerprint
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.scheduler.request import Request, Update

Answer = TypeVar("Answer")


class ChannelError(RuntimeError):
    """The other process is gone, not listening, too slow, or failed to answer."""


class Profile(NamedTuple):
    """What never changes in a replica's life."""

    fingerprint: Fingerprint
    max_model_len: int
    kv_bytes_per_token: int
    layout: HybridLayout | None = None
    max_lora_rank: int = 0  # 0 without room for adapters


class Call(NamedTuple):
    """A request on its way to a replica, through Serve. Other messages use the side channel."""

    request: Request
    ingress: str  # the address to which tokens go
    pull: Pull | None  # KV that the replica should fetch first


class Tokens(NamedTuple):
    replica: str  # its name
    streams: list[list[Update]]


class SeenPrefixes(NamedTuple):
    model_version: str
    deployment: str
    news: list[Sighting]


class FailedAudit:
    """An ingress counts it, since the replica will be gone before the next scrape."""


class EndRequests:
    """The server is stopping, and its requests have had their time."""


class Question(Generic[Answer]):
    """A message whose handler is a coroutine, and whose sender may wait for the result."""


@dataclass
class Withdraw(Question[None]):
    request_ids: list[str]


class HandOffIfLeaving(Question[None]):
    """An ingress no longer sees the replica, which can also be a passing state."""


class GetMetrics(Question[list[Metric]]):
    pass


@dataclass
class ForgetTenant(Question[bool]):
    tenant: str
    with_store: bool


@dataclass
class StageWeights(Question[str | SwapError]):
    """Read and check them. The answer is their version."""

    checkpoint: Checkpoint


@dataclass
class DropWeights(Question[None]):
    version: str  # staged in vain


class Followed(NamedTuple):
    version: str  # as in `Request`
    ended_choices: int  # by the swap to it


class FollowSwap(Question[Followed]):
    """The record of the model's swaps has changed."""
