"""How many replicas the load needs. Ray Serve averages the signals, and applies delays and bounds.

A replica's pressure is 1 when the first of its queue, its slots and its KV pool reaches its target.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

TARGET_SLOT_SHARE = 0.75
TARGET_KV_SHARE = 0.75
# A backlog grows for as long as new replicas take to start, and one long prompt is no reason to add
# many. So a replica asks for at most one more, and the fleet at most doubles before they run.
MAX_PRESSURE = 2.0
SHRINK_BELOW_PRESSURE = 0.6  # the gap up to 1 is what prevents flapping
MAX_SHRINK_SHARE = 0.25


class Signals(NamedTuple):
    """One replica's load. Each field can be averaged over time."""

    queued_s: float = 0.0  # prefill that is still to compute
    slot_share: float = 0.0  # running and waiting requests, of the batch's slots
    kv_share: float = 0.0  # the KV that they need, of the pool. Cached blocks are no load
    prefill_share: float = 0.0  # of the time


def desired_replicas(
    signals: Sequence[Signals], *, target: int, requests: float, target_ttft_s: float
) -> int:
    """`signals` has an entry for each running replica; `target` also counts starting ones.

    `requests` are all that the ingresses have queued or under way.
    """
    if not signals:
        return max(target, int(requests > 0))
    # Even an idle fleet shrinks step by step, or the leavers' hand-offs would flood what stays.
    if target <= 1 and not requests and not any(map(any, signals)):
        return 0
    pressure = sum(replica_pressure(replica, target_ttft_s) for replica in signals)
    if pressure > target:
        return math.ceil(pressure)
    prefilling = sum(replica.prefill_share for replica in signals)
    fewest = max(1, target - max(1, int(target * MAX_SHRINK_SHARE)))
    for replicas in range(fewest, target):
        # Queues lengthen and answers slow down as the time that prefill leaves free shrinks.
        free_now, free_then = 1 - prefilling / len(signals), 1 - prefilling / replicas
        if free_then > 0 and pressure / replicas * free_now / free_then < SHRINK_BELOW_PRESSURE:
            return replicas
    return max(target, 1)


def replica_pressure(signals: Signals, target_ttft_s: float) -> float:
    highest = max(
        signals.queued_s / target_ttft_s,
        signals.slot_share / TARGET_SLOT_SHARE,
        signals.kv_share / TARGET_KV_SHARE,
    )
    return min(highest, MAX_PRESSURE)
