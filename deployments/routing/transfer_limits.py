"""How much KV may move, and for how long."""

import math
from dataclasses import replace

from warmkv.deployments.routing.transfers import TransferLimits
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.kv.hybrid.layout import HybridLayout

# In one message. Blocks are pinned between steps, so a busy replica moves one batch a step.
# A snapshot is one batch, whatever its size.
TRANSFER_BATCH_BYTES = {"cpu": 32 * 2**20, "cuda": 256 * 2**20}
MAX_PULLS = 4  # for requests, at one time in one replica

PULL_DEADLINE_S = 5.0
WARM_START_DEADLINE_S = 10.0  # the new replica takes no traffic until then
HAND_OFF_DEADLINE_S = 30.0

_PULL_PLAN_S = 1.0
PULL_LATENCY_S = 0.02


def pull_limits(
    settings: ServerSettings, bytes_per_token: int, layout: HybridLayout | None = None
) -> TransferLimits:
    """A request waits for its pull, so the choice to pull rests on an assumed rate."""
    return TransferLimits(
        bytes_per_token=bytes_per_token,
        bytes_per_s=settings.transfer_gb_per_s * 1e9,
        latency_s=PULL_LATENCY_S,
        max_bytes=int(settings.transfer_max_gb * 1e9),
        max_s=_PULL_PLAN_S,
        layout=layout,
    )


def bulk_limits(
    settings: ServerSettings, bytes_per_token: int, layout: HybridLayout | None = None
) -> TransferLimits:
    """A hand-off or warm start assumes no rate. It moves the best first, until its deadline."""
    limits = pull_limits(settings, bytes_per_token, layout)
    return replace(limits, bytes_per_s=math.inf, latency_s=0, max_s=math.inf)
