"""The Engine deployment: one engine, and its links to the rest of the fleet."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from typing import TYPE_CHECKING, Any

from prometheus_client import Metric
from ray import serve

from warmkv.deployments.api.contract import UnavailableError
from warmkv.deployments.logs import show_logs
from warmkv.deployments.messages import (
    Call,
    ChannelError,
    EndRequests,
    FailedAudit,
    ForgetTenant,
    GetMetrics,
    HandOffIfLeaving,
    Profile,
    Tokens,
    Withdraw,
)
from warmkv.deployments.metrics.engine import EngineMetrics
from warmkv.deployments.metrics.instruments import reading
from warmkv.deployments.metrics.store import store_metrics
from warmkv.deployments.ray_compat import INGRESS, deployment_states, replica_name
from warmkv.deployments.replica.outbox import Outbox
from warmkv.deployments.replica.swaps import Swapper
from warmkv.deployments.replica.transfers import Transfers
from warmkv.deployments.routing.report import Report, Reporter
from warmkv.deployments.routing.scaling import replica_pressure
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import SideChannel
from warmkv.deployments.swap_record import SwapRecord
from warmkv.engine import errors
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.frontend.grammar import GrammarCompiler
from warmkv.engine.frontend.system_fingerprint import system_fingerprint
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.sequence import Chunk
from warmkv.gc_pause import collector_paused

if TYPE_CHECKING:
    from warmkv.engine.startup import LoadedEngine

logger = logging.getLogger(__name__)

SELF_CHECK_PERIOD_S = 5.0
AUDIT_REPORT_TIMEOUT_S = 10.0  # within a health check's
REFUSALS = (
    errors.RequestError,
    errors.OverloadedError,
    errors.WithdrawnError,
    errors.WeightsChangedError,
)


class Replica:
    """Serve sends traffic only after `__init__` has returned."""

    _is_serving = _has_reported_audit = False
    _early_hand_off: asyncio.Task[None] | None = None
    _pressure = 0.0  # by the signals that the autoscaler last received

    async def __init__(  # type: ignore[misc]
        self, settings: ServerSettings, spec: ModelSpec, model_version: str, lifetime: str
    ) -> None:
        # This brings in torch, which the processes that merely name this class can do without.
        with collector_paused():
            from warmkv.deployments.replica.block_copier import BlockCopier
            from warmkv.engine.store.warm_start import warm_start

        show_logs()
        try:
            loaded = await asyncio.to_thread(self.load, settings, spec)
            grammars = GrammarCompiler(spec)
        except errors.StartupError as error:
            logger.error("This replica cannot start. %s", error)
            raise
        fingerprint = await asyncio.to_thread(lambda: loaded.fingerprint)
        scheduler, self._store = loaded.engine.scheduler, loaded.store
        if self._store:
            await asyncio.to_thread(warm_start, scheduler.kv, self._store)
        context, self._device_name = serve.get_replica_context(), loaded.device.name
        self._app, self._deployment = context.app_name, context.deployment
        self._clearing_store = asyncio.Lock()
        self._settings, self._model_version = settings, model_version
        self._reporter = Reporter(scheduler, time.monotonic(), self._store)
        self._metrics = EngineMetrics(scheduler)
        self.engine = AsyncEngine(
            loaded.engine,
            grammars,
            first_weights=fingerprint.weights,
            interval_s=settings.stream_interval_s,
            queue_timeout_s=settings.queue_timeout_s,
            on_add=self._reporter.acknowledge,
            on_step=self._observe,
        )
        copier = BlockCopier(self.engine.loop, loaded.cache, scheduler.kv.layout)
        self.profile = Profile(
            fingerprint,
            scheduler.limits.max_model_len,
            copier.bytes_per_token,
            copier.layout,
            settings.max_lora_rank if settings.has_adapters else 0,
        )
        self.channel = channel = SideChannel()
        name = replica_name(channel.address)
        self._outbox = Outbox(lambda to, streams: channel.tell(to, Tokens(name, streams)))
        self.transfers = Transfers(settings, channel, copier, self._reporter, fingerprint)
        channel.on(Withdraw, lambda message: self.engine.withdraw(message.request_ids))
        channel.on(HandOffIfLeaving, self._hand_off_if_leaving)
        channel.on(
            EndRequests,
            lambda _: self.engine.abandon(None, UnavailableError("The server is stopping.")),
        )
        channel.on(ForgetTenant, self._forget_tenant)
        channel.on(GetMetrics, self._collect_metrics)
        self._weights, record = loaded.weights, SwapRecord(self._app, lifetime, model_version)
        self.swapper = Swapper(loaded.weights, self.engine, record, channel)
        try:
            await self.swapper.follow()
        except errors.EngineFailedError as error:
            logger.error("This replica cannot start. %s", error)
            raise errors.StartupError(str(error)) from None
        await self.transfers.warm_start(await self._others(self._deployment))
        self._is_serving = True
        self._self_check = asyncio.create_task(self._keep_checking_health())

    def load(self, settings: ServerSettings, spec: ModelSpec) -> "LoadedEngine":
        with collector_paused():
            from warmkv.engine.startup import load_engine

            return load_engine(settings, spec)

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """Serve passes on the settings of `REPLICA_IN_PLACE`."""
        self._settings = settings = dataclasses.replace(self._settings, **config["settings"])
        self.engine.set_times(settings.stream_interval_s, settings.queue_timeout_s)
        self.transfers.set_limits(settings)

    async def generate(self, call: Call) -> Exception | None:
        """Lasts until the ingress has the whole answer. Cancelling it aborts the request.

        Returns the reason if there is no whole answer. Only the replica's loss raises.
        """
        if not self._is_serving:  # it has drained, and that ingress has yet to learn of it
            return errors.WithdrawnError()
        request = dataclasses.replace(call.request, arrived_at=time.monotonic())
        try:
            await self.swapper.admit(request)
            await self.transfers.prepare(request, call.pull)
            async with contextlib.aclosing(self.engine.stream(request, call.ingress)) as stream:
                async for updates in stream:
                    await self._outbox.send(call.ingress, updates)
        except ChannelError as error:
            self.engine.abandon(call.ingress, error)
            return error
        except (*REFUSALS, errors.EngineFailedError, UnavailableError) as error:
            return error
        except Exception:
            # To the ingress, a raised error would mean a lost replica, and others would suffer.
            logger.exception("Request %r failed.", request.id)
            return UnavailableError("The replica failed on this request.")
        return None

    async def check_health(self) -> None:
        self.swapper.check_health()
        try:
            self.engine.loop.check_health()
        except errors.EngineFailedError:
            if self.engine.loop.has_failed_audit and not self._has_reported_audit:
                self._has_reported_audit = True
                with contextlib.suppress(ChannelError, TimeoutError):
                    async with asyncio.timeout(AUDIT_REPORT_TIMEOUT_S):
                        for ingress in (await self._others(INGRESS))[:1]:
                            await self.channel.tell(ingress, FailedAudit())
            raise

    async def record_replica_metadata(self) -> dict[str, object]:
        return {"model_version": self._model_version, "profile": self.profile}

    async def record_routing_stats(self) -> dict[str, Report]:
        return {"report": await self.engine.loop.run(lambda _: self._reporter.report())}

    async def record_autoscaling_stats(self) -> dict[str, Any]:
        signals = await self.engine.loop.run(lambda _: self._reporter.signals(time.monotonic()))
        self._pressure = replica_pressure(signals, self._settings.target_ttft_s)
        return signals._asdict()

    async def __del__(self) -> None:
        """Serve awaits this once the replica's requests have ended."""
        if self._is_serving:
            self._is_serving = False
            if self._early_hand_off:
                await self._early_hand_off
            await self._hand_off()
            if self._store is not None and await asyncio.to_thread(self.engine.loop.close):
                await asyncio.to_thread(self._store.flush_and_close)

    async def _keep_checking_health(self) -> None:
        """Serve stops asking a replica that drains, whose streams a stuck loop would hang."""
        with contextlib.suppress(errors.EngineFailedError):
            while self._is_serving:
                await self.check_health()
                await asyncio.sleep(SELF_CHECK_PERIOD_S)

    async def _hand_off_if_leaving(self, _: HandOffIfLeaving) -> None:
        engines = (await deployment_states(self._app)).get(self._deployment)
        if engines and engines.replicas.get(self.channel.address) == "STOPPING":
            self._early_hand_off = self._early_hand_off or asyncio.create_task(self._hand_off())

    async def _hand_off(self) -> None:
        with contextlib.suppress(errors.EngineFailedError):  # then its cache is not to be trusted
            await self.transfers.hand_off(await self._others(self._deployment))

    async def _forget_tenant(self, message: ForgetTenant) -> bool:
        # The pool first, or the store would be written from it again.
        is_whole = await self.engine.forget(message.tenant)
        if self._store is not None and message.with_store:
            async with self._clearing_store:
                return await asyncio.to_thread(self._store.forget, message.tenant) and is_whole
        return is_whole

    def _observe(self, plan: list[Chunk], seconds: float) -> None:
        self._reporter.observe(plan, seconds)
        self._metrics.observe(plan, seconds)

    async def _collect_metrics(self, _: GetMetrics) -> list[Metric]:
        moved = {"received": self.transfers.blocks_received, "sent": self.transfers.blocks_sent}
        weights, swapper = {system_fingerprint(self._weights.version): 1}, self.swapper
        return [
            *self._metrics.collect(),
            *(store_metrics(self._store) if self._store else ()),
            reading("kv_moved_blocks_total", "Blocks copied between replicas.", moved, "direction"),
            reading("replica_pressure", "The scaling signal. 1 is full.", self._pressure),
            reading("replica_info", "The replica's device.", {self._device_name: 1}, "device"),
            reading("weights_info", "The replica's weights.", weights, "system_fingerprint"),
            reading("weight_swaps_total", "Swaps of weights.", swapper.swaps),
            reading("weight_swap_ended_choices_total", "Choices cut short.", swapper.ended_choices),
        ]

    async def _others(self, deployment: str) -> list[str]:
        """Its replicas, this one apart, that take traffic: neither starting nor leaving."""
        with contextlib.suppress(ChannelError):
            if state := (await deployment_states(self._app)).get(deployment):
                return [it for it in state.running if it != self.channel.address]
        return []
