"""One version of one model, as an ingress sees it."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any
from urllib.parse import quote

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from warmkv.deployments.api.contract import Delivery, UnavailableError
from warmkv.deployments.ingress.attempt import Attempt
from warmkv.deployments.ingress.dispatcher import Dispatcher
from warmkv.deployments.ingress.placer import Placer
from warmkv.deployments.ingress.swaps import FleetSwaps
from warmkv.deployments.messages import (
    ChannelError,
    ForgetTenant,
    HandOffIfLeaving,
    Profile,
    Withdraw,
)
from warmkv.deployments.plan import ModelPlan
from warmkv.deployments.ray_compat import INGRESS, deployment_states
from warmkv.deployments.routing.report import Report
from warmkv.deployments.side_channel import SideChannel
from warmkv.deployments.swap_record import SwapRecord
from warmkv.engine.errors import OverloadedError, WeightsChangedError
from warmkv.engine.frontend.score_cache import ScoreCache
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.scheduler.request import Request


class ModelFleet:
    """The API's `Fleet`. Models share nothing but the side channel, so none waits for another."""

    def __init__(
        self, plan: ModelPlan, engine: DeploymentHandle[Any], channel: SideChannel
    ) -> None:
        self.plan, self._app, self._engine, self._channel = plan, engine.app_name, engine, channel
        settings = plan.settings
        self.placer = Placer(settings, plan.spec, self._share_backlogs, self._announce_departure)
        self.dispatcher = Dispatcher(
            settings, self.placer, self._generate, channel.ping, channel.address
        )
        self.scores = ScoreCache()
        record = SwapRecord(self._app, plan.lifetime, plan.model_version)
        self.swaps = FleetSwaps(
            record, channel, self._find_successor, lambda: self.placer.profiles, self._all_replicas
        )
        self._is_asleep = False  # whether no replica of any version runs
        self._updated = asyncio.Event()

    def follow(self, plan: ModelPlan, scores: ScoreCache) -> None:
        """Take up a plan of the same model version."""
        self.plan, self.scores = plan, scores
        self.placer.reconfigure(plan.settings)
        self.dispatcher.reconfigure(plan.settings)

    def update(
        self, replicas: Mapping[str, tuple[Profile, Report | None]], *, has_other_replicas: bool
    ) -> None:
        self.placer.update(replicas)
        self._is_asleep = not (replicas or has_other_replicas)
        self._wake_waiting_calls()

    def watch(self) -> None:
        """Call it at each of the watchdog's ticks. A replica may have thawed, or been cleared."""
        self.dispatcher.watch()
        self._wake_waiting_calls()

    def retire(self) -> None:
        self.dispatcher.retire()

    def stream(self, request: Request) -> AsyncGenerator[Delivery, None]:
        return self.placer.metrics.follow(self.dispatcher.stream(request))

    def refusal(self, tenant: str, *, ahead: int) -> OverloadedError | None:
        return self.dispatcher.queue.refusal(tenant, ahead)

    async def check_health(self) -> None:
        if self.placer.profiles:
            return
        try:
            engines = (await deployment_states(self._app)).get(self.plan.deployment)
        except ChannelError as error:
            raise UnavailableError(str(error)) from error
        if engines and engines.failure:
            raise UnavailableError(f"Replicas cannot start: {engines.failure}")
        if engines and engines.unplaced_for_s > self.plan.settings.queue_timeout_s:
            raise UnavailableError("No node has a GPU or cores for a replica. See `ray status`.")
        if self.plan.settings.min_replicas:
            raise UnavailableError("No replica is ready yet.")

    async def reset_cache(self, tenant: str, *, with_store: bool) -> bool:
        try:
            states = await deployment_states(self._app)
        except ChannelError as error:
            raise UnavailableError(str(error)) from error
        engines, ingresses = states.get(self.plan.deployment), states.get(INGRESS)
        replicas, question = engines.replicas if engines else {}, ForgetTenant(tenant, with_store)
        others = set(ingresses.running if ingresses else ()) - {self._channel.address}
        asking = (self._channel.ask(address, question) for address in (*replicas, *others))
        answers = await asyncio.gather(*asking, return_exceptions=True)
        has_unreached_store = with_store and self.plan.settings.kv_store_dir and not replicas
        return all(answer is True for answer in answers) and not has_unreached_store

    async def _generate(self, attempt: Attempt) -> Exception | None:
        # Serve routes a few calls at a time, so those that no replica takes would hold up the
        # others. Where no replica runs at all, it takes a call to wake one.
        while not (self._is_asleep or self.placer.usable(attempt.request)):
            await self._updated.wait()
        response = self._engine.remote(attempt)
        try:
            failure: Exception | None = await response
        except DeploymentUnavailableError:
            health = f"/health?model={quote(self.plan.name)}"
            return UnavailableError(f"Replicas cannot start. {health} names the cause.")
        except asyncio.CancelledError:
            response.cancel()  # type: ignore[no-untyped-call]
            raise
        if isinstance(failure, WeightsChangedError):
            return await self.swaps.explain_refusal(attempt.request)
        return failure

    def _wake_waiting_calls(self) -> None:
        self._updated.set()
        self._updated.clear()

    def _find_successor(self, name: str, revision: str | None) -> Checkpoint:
        from warmkv.engine.models.config import find_successor  # the builder need not import it

        return find_successor(self.plan.spec, name, revision, self.plan.settings.max_model_len)

    async def _all_replicas(self) -> list[str]:
        """But for those that leave, whose answers may end as they began."""
        engines = (await deployment_states(self._app)).get(self.plan.deployment)
        states = engines.replicas if engines else {}
        return [address for address, state in states.items() if state != "STOPPING"]

    def _share_backlogs(self, share: float) -> None:
        """Requests queue in the replicas, so new ones would idle beside the old ones' queues."""
        for replica, backlog in self.dispatcher.backlogs().items():
            if newest := backlog[len(backlog) - int(len(backlog) * share) :]:
                self._channel.notify(replica, Withdraw(newest))

    def _announce_departure(self, replica: str) -> None:
        """Serve would tell a leaving replica only after its last stream, minutes later."""
        self._channel.notify(replica, HandOffIfLeaving())
