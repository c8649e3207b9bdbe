"""The Ingress deployment: the HTTP API in front of the Engine replicas."""

import asyncio
import gc
import ipaddress
import logging
import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from ray import serve
from ray.serve.handle import DeploymentHandle

from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.settings import API_KEYS_VARIABLE
from warmkv.deployments.imports import without_torch
from warmkv.deployments.ingress.history_sharing import share_history
from warmkv.deployments.ingress.metrics import IngressMetrics
from warmkv.deployments.ingress.models import Models
from warmkv.deployments.ingress.redeploys import watch_for_redeploys
from warmkv.deployments.ingress.response_actor import RayResponseStore
from warmkv.deployments.logs import show_logs
from warmkv.deployments.messages import (
    ForgetTenant,
    SeenPrefixes,
    Tokens,
)
from warmkv.deployments.metrics.scrape import Scraper
from warmkv.deployments.plan import Plan
from warmkv.deployments.ray_compat import (
    deployment_states,
    http_address,
)
from warmkv.deployments.readiness import POLL_S, ready_line
from warmkv.deployments.routing.ingress_scaling import CORES, CpuMeter
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import SideChannel

logger = logging.getLogger(__name__)

# With Python's 700, each message of tokens sets off a collection: a tenth of all the time.
OBJECTS_PER_COLLECTION = 10_000


@serve.ingress()
class Ingress:
    _is_started = False

    async def __init__(  # type: ignore[misc]
        self, plan: Plan, engines: list[DeploymentHandle[Any]], is_declared: bool
    ) -> None:
        """`engines` only ties those deployments to the application: a later plan has others."""
        show_logs()
        gc.set_threshold(OBJECTS_PER_COLLECTION)
        self._app, self._is_declared = serve.get_replica_context().app_name, is_declared
        self.channel = channel = SideChannel()
        self.models = models = Models(self._app, plan, channel)
        self.responses = RayResponseStore(self._app)
        channel.on(Tokens, self._receive_tokens)
        channel.on(ForgetTenant, self._forget_scores)
        channel.on(SeenPrefixes, self._receive_news)
        states = partial(deployment_states, self._app)
        self.metrics = IngressMetrics(channel, models, self.responses.events)
        self._scraper = Scraper(lambda: models.plan, channel, states)
        self._cpu = CpuMeter()
        self._sharing = asyncio.create_task(share_history(models.fleets, channel, states))
        self._keys = ApiKeys.load(plan.settings, warns=True)
        if plan.settings.api_keys_file:
            self._following = asyncio.create_task(self._keys.follow(plan.settings.api_keys_file))
        self._host, self._port = await http_address()
        warn_if_open(self._host, plan.settings)

    async def reconfigure(self, config: object) -> None:
        """Serve first calls this before any request, once the routers can find this object."""
        if not self._is_started:
            await self._start()
        elif plan := Plan.from_user_config(config):
            self.models.follow(plan)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        cores = self._cpu.read(time.monotonic(), time.process_time()) if self._is_started else 0.0
        return {CORES: cores}

    async def _start(self) -> None:
        await self.models.start()
        self._is_started = True
        if self._is_declared:
            self._watching = asyncio.create_task(watch_for_redeploys(self._app))
            if serve.get_replica_context().rank.rank == 0:
                self._announcement = asyncio.create_task(self._announce())

    def _receive_tokens(self, message: Tokens) -> None:
        for fleet in self.models.fleets():
            if fleet.dispatcher.is_busy:
                fleet.dispatcher.receive_tokens(message)

    def _receive_news(self, message: SeenPrefixes) -> None:
        sender = message.deployment, message.model_version
        for fleet in self.models.fleets():
            if (fleet.plan.deployment, fleet.plan.model_version) == sender:
                fleet.placer.receive_news(message)

    async def _forget_scores(self, message: ForgetTenant) -> bool:
        self.models.catalog.forget_texts(message.tenant)
        results = [fleet.scores.forget(message.tenant) for fleet in self.models.fleets()]
        return all(results)

    async def _announce(self) -> None:
        """`serve run` does not say when the server is ready."""
        planned = self.models.plan.models
        starts_one = len(planned) == 1 or any(it.settings.min_replicas for it in planned)
        while starts_one and not any(fleet.placer.profiles for fleet in self.models.fleets()):
            await asyncio.sleep(POLL_S)
        names = ", ".join(model.name for model in planned)
        logger.info(await asyncio.to_thread(ready_line, names, self._host, self._port))

    def __serve_build_asgi_app__(self) -> FastAPI:
        with without_torch():  # this is slow, and needed only here
            from warmkv.deployments.api.routes import build_api

        settings, catalog = self.models.plan.settings, self.models.catalog
        app = build_api(settings, catalog, self.metrics.record, self.responses, self._keys)

        @app.get("/metrics", response_class=Response)
        async def metrics() -> Response:
            """The whole fleet's metrics, for Prometheus."""
            return Response(await self._scraper.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

        return app


def warn_if_open(host: str, settings: ServerSettings) -> None:
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not is_loopback and not ApiKeys.load(settings):
        logger.warning(
            "Listening on %s without API keys: anybody who can reach it can use it. "
            "Set api_keys_file or %s.",
            host,
            API_KEYS_VARIABLE,
        )
