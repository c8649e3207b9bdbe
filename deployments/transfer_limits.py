"""How much KV may move, and for how long. Plans assume a rate; deadlines hold whatever it is."""

from warmkv.deployments.rules.transfers import TransferLimits

PARCEL_BYTES = 32 * 2**20  # in one message
MAX_PULLS = 4  # for requests, at one time in one replica
PULL_DEADLINE_S = 5.0
BULK_DEADLINE_S = 30.0

_BYTES_PER_S = 500e6
_LATENCY_S = 0.02


def pull_limits(bytes_per_token: int) -> TransferLimits:
    """For one request's prefix."""
    return _limits(bytes_per_token, max_bytes=2**29, max_s=1.0)


def bulk_limits(bytes_per_token: int) -> TransferLimits:
    """For all that a leaving replica hands over, or a new one takes."""
    return _limits(bytes_per_token, max_bytes=2**32, max_s=10.0)


def _limits(bytes_per_token: int, *, max_bytes: int, max_s: float) -> TransferLimits:
    return TransferLimits(
        bytes_per_token=bytes_per_token,
        bytes_per_s=_BYTES_PER_S,
        latency_s=_LATENCY_S,
        max_bytes=max_bytes,
        max_s=max_s,
    )
