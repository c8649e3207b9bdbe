"""How much KV may move, and for how long. Plans assume a rate; deadlines hold whatever it is."""

from warmkv.deployments.rules.transfers import TransferLimits
from warmkv.deployments.settings import ServerSettings

PARCEL_BYTES = 32 * 2**20  # in one message
LATENCY_S = 0.02  # assumed for each prefix

# For one request's prefix.
MAX_PULLS = 4  # at one time in one replica
PULL_PLAN_S = 1.0
PULL_DEADLINE_S = 5.0

# For all that a leaving replica hands over, or a new one takes.
BULK_PLAN_S = 10.0
BULK_DEADLINE_S = 30.0


def plan_limits(settings: ServerSettings, bytes_per_token: int, max_s: float) -> TransferLimits:
    return TransferLimits(
        bytes_per_token=bytes_per_token,
        bytes_per_s=settings.transfer_gb_per_s * 1e9,
        latency_s=LATENCY_S,
        max_bytes=int(settings.transfer_max_gb * 1e9),
        max_s=max_s,
    )
