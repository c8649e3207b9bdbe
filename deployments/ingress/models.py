"""The models of one ingress, which follow each new plan while they serve."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from typing import Any

from warmkv.deployments.imports import without_torch
from warmkv.deployments.ingress.model_fleet import ModelFleet
from warmkv.deployments.ingress.model_versions import ModelVersions
from warmkv.deployments.ingress.watchdog import TICK_S
from warmkv.deployments.messages import ChannelError
from warmkv.deployments.plan import ModelPlan, Plan
from warmkv.deployments.planner import as_startup_error, none_can_start
from warmkv.deployments.ray_compat import ingress_user_config
from warmkv.deployments.side_channel import SideChannel
from warmkv.engine.errors import StartupError

logger = logging.getLogger(__name__)


class Models:
    """Owns the API's catalog. Everything here runs on the ingress's event loop."""

    def __init__(self, app: str, plan: Plan, channel: SideChannel) -> None:
        with without_torch():  # this is slow, and the builder need not import it
            from warmkv.deployments.api.catalog import Catalog

        self.plan, self._app, self._channel = plan, app, channel
        self.catalog = Catalog([])
        self.deployments: dict[str, ModelVersions] = {}
        self._removed: list[ModelVersions] = []  # with answers still under way
        self._looked_up: set[str] = set()  # model versions
        self._following = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def fleets(self) -> Iterator[ModelFleet]:
        for deployment in (*self.deployments.values(), *self._removed):
            yield from deployment.fleets

    async def start(self) -> None:
        await self._follow(self.plan)
        if not self.catalog.targets:
            raise none_can_start(self.plan.failures)
        self._start(self._keep_watching())

    def follow(self, plan: Plan) -> None:
        """In the background, since Serve sends no request to an ingress that it reconfigures."""
        self._start(self._follow(plan))

    async def _follow(self, plan: Plan) -> None:
        async with self._following:
            faults = await asyncio.gather(*map(self._follow_model, plan.models))
            named = zip((model.name for model in plan.models), faults, strict=True)
            failures = {**plan.failures, **{name: fault for name, fault in named if fault}}
            planned = {it.deployment: self.deployments.pop(it.deployment) for it in plan.models}
            removed, self.deployments = list(self.deployments.values()), planned
            self.plan = replace(plan, failures=failures)
            self._publish()
            busy = (it for it in self._removed if any(f.dispatcher.is_busy for f in it.fleets))
            self._removed = [*busy, *removed]
            await asyncio.gather(*(deployment.close() for deployment in removed))

    async def _follow_model(self, model: ModelPlan) -> str | None:
        """Returns why it could not."""
        if (name := model.deployment) not in self.deployments:
            self.deployments[name] = ModelVersions(self._app, name, self._channel, self._publish)
        try:
            await self.deployments[name].follow(model)
        except Exception as error:
            cause = str(as_startup_error(error))
            logger.error("Model %r cannot start as configured. %s", model.name, cause)
            return cause
        return None

    def _publish(self) -> None:
        from warmkv.deployments.api.catalog import Failure

        offered = (it for deployment in self.deployments.values() for it in deployment.offered)
        targets, failures = [version.target for version in offered], dict[str, Failure]()
        served = {name for target in targets for name in target.model.names}
        for place, model in enumerate(self.plan.settings.each_model()):
            if (name := model.model_name) in self.plan.failures and name not in served:
                failure = Failure(name, f"Model {name!r} cannot start. {self.plan.failures[name]}")
                is_default = not targets or (place == 0 and bool(self.plan.settings.models))
                failures |= dict.fromkeys([*model.configured_names, *[""] * is_default], failure)
        self.catalog.targets, self.catalog.failures = targets, failures
        unknown = {version for it in self.deployments.values() for version in it.unknown}
        if unknown - self._looked_up:
            self._start(self._adopt_outgoing())
            self._start(self._look_up_plan())
        self._looked_up = unknown

    async def _adopt_outgoing(self) -> None:
        async with self._following:
            for model in self.plan.outgoing:
                if model.model_version in (versions := self.deployments[model.deployment]).unknown:
                    with contextlib.suppress(StartupError):  # its files are gone
                        await versions.adopt(model)

    async def _look_up_plan(self) -> None:
        """Serve tells nothing to an ingress that is being replaced, whose requests still wait."""
        with contextlib.suppress(ChannelError):
            plan = Plan.from_user_config(await ingress_user_config(self._app))
            if plan and plan.models != self.plan.models:
                await self._follow(plan)

    async def _keep_watching(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for fleet in self.fleets():
                fleet.watch()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
