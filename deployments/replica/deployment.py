"""The Engine deployment: one engine, its step loop, and its links to the rest of the fleet."""

import asyncio
import contextlib
import logging
import time
from typing import TYPE_CHECKING, Any

from ray import serve

from warmkv.deployments.api.contract import OverloadedError, UnavailableError
from warmkv.deployments.controller import ENGINE, DeploymentState, deployment_states
from warmkv.deployments.logs import show_logs
from warmkv.deployments.messages import Call, GivenBackError, Profile
from warmkv.deployments.metrics.engine import EngineMetrics
from warmkv.deployments.replica.metrics import ReplicaMetrics
from warmkv.deployments.replica.outbox import Outbox
from warmkv.deployments.replica.transfers import Transfers
from warmkv.deployments.routing.report import Report, Reporter
from warmkv.deployments.routing.scaling import replica_pressure
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import ChannelError, SideChannel
from warmkv.engine.engine import Engine
from warmkv.engine.errors import RequestError, StartupError
from warmkv.engine.frontend.async_engine import ConstraintMaker
from warmkv.engine.frontend.grammar import GrammarCompiler
from warmkv.engine.frontend.step_loop import STUCK_AFTER_S, EngineFailedError, EngineLoop
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Request, Update
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.scheduler.sequence import Chunk
from warmkv.gc_pause import collector_paused

if TYPE_CHECKING:
    from warmkv.engine.startup import LoadedEngine

logger = logging.getLogger(__name__)

SELF_CHECK_PERIOD_S = 5.0


class Replica:
    """Serve sends traffic only after `__init__` has returned."""

    stuck_after_s = STUCK_AFTER_S
    _is_serving = False
    _early_hand_off: asyncio.Task[None] | None = None

    async def __init__(self, settings: ServerSettings, spec: ModelSpec) -> None:  # type: ignore[misc]
        # This brings in torch, which the processes that merely name this class can do without.
        with collector_paused():
            from warmkv.deployments.replica.block_copier import BlockCopier

        show_logs()
        try:
            loaded = await asyncio.to_thread(self.load, settings, spec)
            grammars = GrammarCompiler(spec)
        except StartupError as error:
            logger.error("This replica cannot start. %s", error)
            raise
        self._app = serve.get_replica_context().app_name
        self._queue_timeout_s = settings.queue_timeout_s
        self._target_ttft_s = settings.target_ttft_s
        self._constraint_of = ConstraintMaker(grammars)
        self._reporter = Reporter(loaded.engine.scheduler, time.monotonic())
        self._engine_metrics = EngineMetrics(loaded.engine.scheduler)
        self._outbox = Outbox(self._send_tokens, settings.stream_interval_s)
        self.loop = EngineLoop(
            loaded.engine,
            self._outbox.deliver,
            self._outbox.fail,
            observe=self._observe,
            stuck_after_s=self.stuck_after_s,
        )
        copier = await asyncio.to_thread(BlockCopier, self.loop, loaded.cache, settings, spec)
        self.profile = Profile(
            spec.checkpoint, loaded.engine.scheduler.limits.max_model_len, copier.bytes_per_token
        )
        self.channel = SideChannel(self)
        self.transfers = Transfers(settings, self.channel, self.loop, copier, self._reporter)
        self.metrics = ReplicaMetrics(
            self.channel, self._engine_metrics, self.transfers, loaded.device_name
        )
        await self.transfers.warm_start(await self._siblings())
        self._is_serving = True
        self._self_check = asyncio.create_task(self._keep_checking_health())

    def load(self, settings: ServerSettings, spec: ModelSpec) -> "LoadedEngine":
        with collector_paused():
            from warmkv.engine.startup import load_engine

            return load_engine(settings, spec)

    async def generate(self, call: Call) -> Exception | None:
        """Lasts until the ingress has the whole answer. Cancelling it aborts the request.

        Returns the reason if there is no whole answer. Only the replica's loss raises.
        """
        request = call.request
        outcome = self._outbox.open(request.id, call.ingress)
        self._engine_metrics.arrive(request.id)
        try:
            await self.transfers.prepare(request, call.pull)
            await self._add(request)
            while not (await asyncio.wait([outcome], timeout=self._queue_timeout_s))[0]:
                if await self.loop.run(lambda engine: has_not_begun(engine.scheduler, request)):
                    waited_s = self._queue_timeout_s
                    return OverloadedError(f"The request waited {waited_s:g} s in vain.")
            return outcome.result()
        except (RequestError, EngineFailedError) as error:
            return error
        except Exception:
            # To the ingress, a raised error would mean a lost replica, and others would suffer.
            logger.exception("Request %r failed.", request.id)
            return UnavailableError("The replica failed on this request.")
        finally:
            self._outbox.close(request.id)
            self._engine_metrics.leave(request.id)
            self.loop.call(lambda engine: engine.scheduler.abort(request.id))

    async def give_back(self, request_ids: list[str]) -> None:
        """End the calls of those of these requests that are still waiting for their first turn."""
        for request_id in await self._never_ran(request_ids):
            self._outbox.close(request_id, GivenBackError())

    async def hand_off_if_leaving(self) -> None:
        """An ingress no longer sees this replica, which can also be a passing state."""
        engines = await self._engines()
        if engines and engines.replicas.get(self.channel.address) == "STOPPING":
            self._early_hand_off = self._early_hand_off or asyncio.create_task(self._hand_off())

    async def check_health(self) -> None:
        try:
            self.loop.check_health()
        except EngineFailedError:
            if self.loop.has_failed_audit:
                await self.metrics.report_failed_audit(self._app)
            raise

    async def record_replica_metadata(self) -> dict[str, Profile]:
        return {"profile": self.profile}

    async def record_routing_stats(self) -> dict[str, Report]:
        return {"report": await self.loop.run(lambda _: self._reporter.report())}

    async def record_autoscaling_stats(self) -> dict[str, Any]:
        signals = await self.loop.run(lambda _: self._reporter.signals(time.monotonic()))
        self.metrics.pressure = replica_pressure(signals, self._target_ttft_s)
        return signals._asdict()

    async def __del__(self) -> None:
        """Serve awaits this once the replica's requests have ended."""
        if self._is_serving:
            self._is_serving = False
            if self._early_hand_off:
                await self._early_hand_off
            await self._hand_off()

    async def _keep_checking_health(self) -> None:
        """Serve stops asking a replica that drains, whose streams a stuck loop would hang."""
        with contextlib.suppress(EngineFailedError):
            while self._is_serving:
                await self.check_health()
                await asyncio.sleep(SELF_CHECK_PERIOD_S)

    async def _hand_off(self) -> None:
        with contextlib.suppress(EngineFailedError):  # then its cache is not to be trusted
            await self.transfers.hand_off(await self._siblings())

    def _observe(self, plan: list[Chunk], seconds: float) -> None:
        self._reporter.observe(plan, seconds)
        self._engine_metrics.observe(plan, seconds)

    async def _add(self, request: Request) -> None:
        constraint = await self._constraint_of(request)

        def add(engine: Engine) -> None:
            self._reporter.acknowledge(request.id)
            engine.scheduler.add(request, constraint)

        await self.loop.run(add)

    async def _never_ran(self, request_ids: list[str]) -> list[str]:
        def select(engine: Engine) -> list[str]:
            sequences = filter(None, map(engine.scheduler.sequences.get, request_ids))
            return [it.request.id for it in sequences if it.cached_tokens is None]

        return await self.loop.run(select)

    async def _send_tokens(self, ingress: str, streams: list[list[Update]]) -> None:
        await self.channel.tell(ingress, "dispatcher.receive_tokens", self.channel.address, streams)

    async def _siblings(self) -> list[str]:
        """The other replicas that take traffic: neither starting nor leaving."""
        engines = await self._engines()
        return [it for it in engines.running if it != self.channel.address] if engines else []

    async def _engines(self) -> DeploymentState | None:
        try:
            return (await deployment_states(self._app)).get(ENGINE)
        except ChannelError:
            return None


def has_not_begun(scheduler: Scheduler, request: Request) -> bool:
    """Whether `request` still waits, and refusing it would throw no part of an answer away."""
    sequence = scheduler.sequences.get(request.id)
    if sequence is None or sequence.cached_tokens is not None or request.output:
        return False
    return all(other.request.response != request.response for other in scheduler.running)
