"""One Engine deployment as an ingress sees it, whose replicas may be of several model versions."""

import asyncio
from collections.abc import Callable, Mapping, Set
from typing import TYPE_CHECKING, NamedTuple

from warmkv.deployments.ingress.attempt import Attempt
from warmkv.deployments.ingress.model_fleet import ModelFleet
from warmkv.deployments.messages import Profile
from warmkv.deployments.plan import ModelPlan
from warmkv.deployments.ray_compat import start_router
from warmkv.deployments.routing.report import Report
from warmkv.deployments.side_channel import SideChannel
from warmkv.deployments.versions import model_version
from warmkv.engine.frontend.score_cache import ScoreCache

if TYPE_CHECKING:
    from warmkv.deployments.api.catalog import Target


class RunningEngine(NamedTuple):
    model_version: str
    profile: Profile
    report: Report | None


class Version(NamedTuple):
    fleet: ModelFleet
    target: "Target"


class ModelVersions:
    """Keeps the planned version, and each earlier one for as long as it has running replicas."""

    def __init__(
        self, app: str, deployment: str, channel: SideChannel, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when `offered` or `unknown` may have changed."""
        self._channel, self._on_change = channel, on_change
        self._engine = start_router(app, deployment, "generate")
        self._planned: str | None = None
        self._versions: dict[str, Version] = {}
        self._replicas: Mapping[str, RunningEngine] = {}  # by address
        self._counted: list[str] = []  # their versions, at the last change
        self.draining: list[ModelFleet] = []  # retired, with answers still under way

    @property
    def offered(self) -> list[Version]:
        """The one with the most replicas comes first, so traffic moves over once, at half-way."""

        def precedence(version: str) -> tuple[int, bool]:
            return self._counted.count(version), version == self._planned

        return [self._versions[it] for it in sorted(self._versions, key=precedence, reverse=True)]

    @property
    def unknown(self) -> Set[str]:
        """The versions of running replicas that are of no plan that this ingress has had."""
        return set(self._counted) - self._versions.keys()

    @property
    def fleets(self) -> list[ModelFleet]:
        return [*(version.fleet for version in self._versions.values()), *self.draining]

    async def follow(self, plan: ModelPlan) -> None:
        """Raises `StartupError` if the tokenizer or the template is unusable."""
        known = self._versions.get(plan.model_version)
        try:
            if known and known.fleet.plan.api_version == plan.api_version:
                known.fleet.follow(plan, known.fleet.scores)
            else:
                fleet = known.fleet if known else ModelFleet(plan, self._engine, self._channel)
                # Another dtype or device gives other logprobs.
                is_same_engine = fleet.plan.engine_version == plan.engine_version
                scores = fleet.scores if is_same_engine else ScoreCache()
                target = await asyncio.to_thread(_load_target, plan, fleet, scores)
                if known and plan.model_version not in self._versions:  # retired meanwhile
                    return await self.follow(plan)
                fleet.follow(plan, scores)
                self._versions[plan.model_version] = Version(fleet, target)
        finally:
            self._planned = plan.model_version
            self.update(self._replicas)
            self._on_change()

    async def adopt(self, plan: ModelPlan) -> None:
        """Use the replicas of an `unknown` version, which an earlier plan describes."""
        # A folder that has been overwritten may no longer have those replicas' tokenizer.
        if await asyncio.to_thread(model_version, plan.settings, plan.spec) == plan.model_version:
            fleet = ModelFleet(plan, self._engine, self._channel)
            target = await asyncio.to_thread(_load_target, plan, fleet, fleet.scores)
            self._versions[plan.model_version] = Version(fleet, target)
            self.update(self._replicas)
            self._on_change()

    async def close(self) -> None:
        """The model has left the config."""
        self._planned = None
        self.update({})
        await self._engine.shutdown_async()

    def update(self, replicas: Mapping[str, RunningEngine]) -> None:
        self._replicas, counted = replicas, sorted(it.model_version for it in replicas.values())
        self.draining = [fleet for fleet in self.draining if fleet.dispatcher.is_busy]
        for version, (fleet, _) in list(self._versions.items()):
            own = {
                address: (it.profile, it.report)
                for address, it in replicas.items()
                if it.model_version == version
            }
            fleet.update(own, has_other_replicas=len(own) < len(replicas))
            if not own and version != self._planned:
                del self._versions[version]
                fleet.retire()
                self.draining.append(fleet)
        if counted != self._counted:
            self._counted = counted
            self._on_change()

    def rank(self, attempt: Attempt, candidates: Set[str]) -> list[str]:
        for fleet, _ in self._versions.values():
            if fleet.dispatcher.owns(attempt):
                return fleet.placer.rank(attempt, candidates)
        return []


def _load_target(plan: ModelPlan, fleet: ModelFleet, scores: ScoreCache) -> "Target":
    from warmkv.deployments.api.catalog import Target

    return Target.load(
        plan.settings, plan.spec, lambda: fleet.placer.limits, fleet, scores, fleet.swaps
    )
