"""Notices that a replica's process has frozen, long before Serve's health checks give up on it.

Silence alone proves nothing, since a step may take a minute. So a silent replica is pinged, and its
event loop answers beside the step. Only one that leaves a ping unanswered counts as frozen.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Set

from warmkv.deployments.messages import ChannelError

# Time is counted in ticks, so that a stall of this ingress is not blamed on the replicas.
TICK_S = 0.25
SILENT_TICKS = 2  # before a ping
PATIENCE_TICKS = 10  # for its answer


class Watchdog:
    """Replicas go by their addresses. Each has at most one ping in flight."""

    def __init__(self, ping: Callable[[str], Awaitable[None]]) -> None:
        self._ping = ping
        self._silence = Counter[str]()  # ticks since each watched replica was last heard
        self._pings: dict[str, asyncio.Task[None]] = {}
        self.frozen: set[str] = set()

    def hear(self, replica: str) -> None:
        self._silence.pop(replica, None)
        self.frozen.discard(replica)

    def tick(self, busy: Set[str], running: Set[str]) -> None:
        """`busy` replicas have requests. A frozen one is watched until it thaws or is removed."""
        watched = busy | (self.frozen & running)
        self._silence = Counter({replica: self._silence[replica] + 1 for replica in watched})
        self.frozen = {
            replica
            for replica, ticks in self._silence.items()
            if ticks >= SILENT_TICKS + PATIENCE_TICKS
        }
        for replica, ticks in self._silence.items():
            if ticks >= SILENT_TICKS and replica not in self._pings:
                self._pings[replica] = asyncio.create_task(self._ask(replica))

    async def _ask(self, replica: str) -> None:
        try:
            with contextlib.suppress(ChannelError):
                await self._ping(replica)
                self.hear(replica)
        finally:
            del self._pings[replica]
