"""Answers a scrape for the whole fleet, from whichever ingress it reaches.

Questions go by the side channel, so they wake no replica and count as no load. A process that does
not answer in time is left out: an old copy of its counters would look like a restart.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable

from prometheus_client import Metric, generate_latest

from warmkv.deployments.messages import ChannelError, GetMetrics
from warmkv.deployments.metrics.instruments import reading
from warmkv.deployments.ray_compat import ENGINE, INGRESS, DeploymentState, replica_name
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import SideChannel

# Once for the controller and once for the rest, which fits Prometheus's default of 10 s.
PATIENCE_S = 3.0
_LABELS = {ENGINE: "replica", INGRESS: "ingress"}

States = dict[str, DeploymentState]


class Scraper:
    def __init__(
        self,
        settings: ServerSettings,
        channel: SideChannel,
        read_states: Callable[[], Awaitable[States]],
    ) -> None:
        self._settings = settings
        self._channel = channel
        self._read_states = read_states
        self._states: States = {}  # the controller's latest answer
        self._scrape: asyncio.Task[bytes] | None = None

    async def scrape(self) -> bytes:
        """In Prometheus's text format. Scrapes that overlap share one round of questions."""
        if not self._scrape or self._scrape.done():
            self._scrape = asyncio.create_task(self._gather())
        return await asyncio.shield(self._scrape)

    async def _gather(self) -> bytes:
        has_controller = False
        with contextlib.suppress(ChannelError, TimeoutError):
            self._states = await asyncio.wait_for(self._read_states(), PATIENCE_S)
            has_controller = True
        ingresses = sorted({self._channel.address, *self._started(INGRESS)})
        answers = await asyncio.gather(
            *(self._ask(INGRESS, address) for address in ingresses),
            *(self._ask(ENGINE, address) for address in self._started(ENGINE)),
        )
        page = Page([self._describe_fleet(has_controller), *answers])
        return await asyncio.to_thread(generate_latest, page)

    def _started(self, deployment: str) -> list[str]:
        if not (known := self._states.get(deployment)):
            return []
        # One that was called off before it had a process stays STOPPING for minutes.
        started = (address for address, state in known.replicas.items() if state != "STARTING")
        return [address for address in started if address not in known.unplaced_s]

    async def _ask(self, deployment: str, address: str) -> list[Metric]:
        label = _LABELS[deployment]
        metrics: list[Metric] = []
        with contextlib.suppress(ChannelError):
            metrics = await self._channel.ask(address, GetMetrics(), timeout_s=PATIENCE_S)
        metrics.append(reading(f"{label}_up", f"Whether the {label} answered.", bool(metrics)))
        for metric in metrics:
            for sample in metric.samples:
                sample.labels[label] = replica_name(address)
        return metrics

    def _describe_fleet(self, has_controller: bool) -> list[Metric]:
        settings = self._settings
        assert settings.max_replicas
        metrics = [
            reading("model_info", "The served model.", {settings.model_name: 1}, "model"),
            reading("controller_up", "Whether Ray Serve's controller answered.", has_controller),
            reading("replicas_max", "The setting max_replicas.", settings.max_replicas),
        ]
        if engines := self._states.get(ENGINE):
            # Serve's other states, such as UPDATING, are those of a replica that serves.
            states = list(engines.replicas.values())
            starting, stopping = states.count("STARTING"), states.count("STOPPING")
            running = len(states) - starting - stopping
            counts = {"starting": starting, "running": running, "stopping": stopping}
            metrics += [
                reading("replicas", "Engine replicas.", counts, "state"),
                reading("replicas_wanted", "The autoscaler's target.", engines.wanted),
            ]
        return metrics


class Page:
    """Many processes' metrics, joined by name."""

    def __init__(self, processes: Iterable[list[Metric]]) -> None:
        self._metrics: dict[str, Metric] = {}
        for metrics in processes:
            for metric in metrics:
                blank = Metric(metric.name, metric.documentation, metric.type)
                self._metrics.setdefault(metric.name, blank).samples += (
                    sample for sample in metric.samples if not sample.name.endswith("_created")
                )

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()
