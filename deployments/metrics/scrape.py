"""Answers a scrape for the whole fleet, from whichever ingress it reaches.

Questions go by the side channel, so they wake no replica and count as no load. A process that does
not answer in time is left out: an old copy of its counters would look like a restart.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable

from prometheus_client import Metric, generate_latest

from warmkv.deployments.messages import ChannelError, GetMetrics
from warmkv.deployments.metrics.instruments import labelled, reading
from warmkv.deployments.plan import Plan
from warmkv.deployments.ray_compat import INGRESS, DeploymentState, replica_name
from warmkv.deployments.side_channel import SideChannel

# Once for the controller and once for the rest, which fits Prometheus's default of 10 s.
PATIENCE_S = 3.0
MAX_CAUSE_CHARS = 500

States = dict[str, DeploymentState]


class Scraper:
    def __init__(
        self,
        read_plan: Callable[[], Plan],
        channel: SideChannel,
        read_states: Callable[[], Awaitable[States]],
    ) -> None:
        self._read_plan = read_plan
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
        plan = self._read_plan()
        ingresses = sorted({self._channel.address, *self._started(INGRESS)})
        answers = await asyncio.gather(
            *(self._ask("ingress", address) for address in ingresses),
            *(
                self._ask("replica", address, model=model.name)
                for model in plan.models
                for address in self._started(model.deployment)
            ),
        )
        controller = reading(
            "controller_up", "Whether Ray Serve's controller answered.", has_controller
        )
        models = (self._describe(it.model_name, plan) for it in plan.settings.each_model())
        page = Page([[controller], *models, *answers])
        return await asyncio.to_thread(generate_latest, page)

    def _started(self, deployment: str) -> list[str]:
        if not (known := self._states.get(deployment)):
            return []
        # One that was called off before it had a process stays STOPPING for minutes.
        started = (address for address, state in known.replicas.items() if state != "STARTING")
        return [address for address in started if address not in known.unplaced_s]

    async def _ask(self, kind: str, address: str, **labels: str) -> list[Metric]:
        metrics: list[Metric] = []
        with contextlib.suppress(ChannelError):
            metrics = await self._channel.ask(address, GetMetrics(), timeout_s=PATIENCE_S)
        metrics.append(reading(f"{kind}_up", f"Whether the {kind} answered.", bool(metrics)))
        return labelled(metrics, **labels, **{kind: replica_name(address)})

    def _describe(self, name: str, plan: Plan) -> list[Metric]:
        model = next((it for it in plan.models if it.name == name), None)
        engines = self._states.get(model.deployment) if model else None
        cause = plan.failures.get(name) or (engines and engines.failure) or ""
        failed = {cause[:MAX_CAUSE_CHARS]: bool(cause)}
        most = (model and model.settings.max_replicas) or 0
        metrics = [
            reading("model_info", "A model of the config.", 1),
            reading("model_failed", "Whether it cannot start as configured.", failed, "cause"),
            reading("replicas_max", "The setting max_replicas.", most),
        ]
        if engines:
            # Serve's other states, such as UPDATING, are those of a replica that serves.
            states = list(engines.replicas.values())
            starting, stopping = states.count("STARTING"), states.count("STOPPING")
            running = len(states) - starting - stopping
            counts = {"starting": starting, "running": running, "stopping": stopping}
            metrics += [
                reading("replicas", "Engine replicas.", counts, "state"),
                reading("replicas_wanted", "The autoscaler's target.", engines.wanted),
            ]
        return labelled(metrics, model=name)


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
