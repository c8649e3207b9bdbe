"""Everything that one Engine replica counts."""

import asyncio
import contextlib

from prometheus_client import Metric

from warmkv.deployments.controller import INGRESS, deployment_states
from warmkv.deployments.metrics.engine import EngineMetrics
from warmkv.deployments.metrics.instruments import reading
from warmkv.deployments.replica.transfers import Transfers
from warmkv.deployments.side_channel import ChannelError, SideChannel

REPORT_TIMEOUT_S = 10.0  # within a health check's


class ReplicaMetrics:
    """Ingresses reach this object as the `metrics` of the side channel's target."""

    def __init__(
        self, channel: SideChannel, engine: EngineMetrics, transfers: Transfers, device_name: str
    ) -> None:
        self._channel = channel
        self._engine = engine
        self._transfers = transfers
        self._device_name = device_name
        self._has_reported = False
        self.pressure = 0.0  # by the signals that the autoscaler last received

    async def answer(self) -> list[Metric]:
        moved = {"received": self._transfers.blocks_received, "sent": self._transfers.blocks_sent}
        return [
            *self._engine.collect(),
            reading("kv_moved_blocks_total", "Blocks copied between replicas.", moved, "direction"),
            reading("replica_pressure", "The scaling signal. 1 is full.", self.pressure),
            reading("replica_info", "The replica's device.", {self._device_name: 1}, "device"),
        ]

    async def report_failed_audit(self, app: str) -> None:
        """Have one ingress count it, once. This replica will be gone before the next scrape."""
        if self._has_reported:
            return
        self._has_reported = True
        with contextlib.suppress(ChannelError, TimeoutError):
            async with asyncio.timeout(REPORT_TIMEOUT_S):
                ingresses = (await deployment_states(app)).get(INGRESS)
                if ingresses and ingresses.running:
                    await self._channel.tell(ingresses.running[0], "metrics.count_failed_audit")
