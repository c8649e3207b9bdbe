"""The Ingress deployment: the HTTP API in front of the Engine replicas."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from warmkv.deployments.api.contract import Delivery, UnavailableError
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.settings import API_KEYS_VARIABLE
from warmkv.deployments.imports import without_torch
from warmkv.deployments.ingress.attempt import Attempt
from warmkv.deployments.ingress.dispatcher import Dispatcher
from warmkv.deployments.ingress.history_sharing import share_history
from warmkv.deployments.ingress.metrics import IngressMetrics
from warmkv.deployments.ingress.placer import Placer
from warmkv.deployments.ingress.response_actor import RayResponseStore
from warmkv.deployments.logs import show_logs
from warmkv.deployments.messages import (
    ChannelError,
    ForgetTenant,
    HandOffIfLeaving,
    SeenPrefixes,
    Tokens,
    Withdraw,
)
from warmkv.deployments.metrics.scrape import Scraper
from warmkv.deployments.ray_compat import (
    ENGINE,
    INGRESS,
    deployment_states,
    http_address,
    start_router,
)
from warmkv.deployments.readiness import POLL_S, ready_line
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import SideChannel
from warmkv.engine.frontend.score_cache import ScoreCache
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Request

logger = logging.getLogger(__name__)


class RayFleet:
    """The API's `Fleet`."""

    def __init__(
        self, settings: ServerSettings, spec: ModelSpec, engine: DeploymentHandle[Any]
    ) -> None:
        self._settings, self._app, self._handle = settings, engine.app_name, engine
        self.channel = SideChannel()
        self.placer = Placer(settings, spec, self._share_backlogs, self._announce_departure)
        self.dispatcher = Dispatcher(settings, self.placer, self._generate, self.channel.address)
        self.channel.on(Tokens, self.dispatcher.receive_tokens)
        self.channel.on(SeenPrefixes, self.placer.receive_news)
        self.channel.on(ForgetTenant, self._forget_scores)
        self.scores = ScoreCache()
        self.responses = RayResponseStore(self._app)
        self.metrics = IngressMetrics(
            self.channel, self.dispatcher, self.placer.metrics, self.responses.events
        )
        states = partial(deployment_states, self._app)
        self.scraper = Scraper(settings, self.channel, states)
        if settings.ingress_replicas > 1:
            sharing = share_history(self.placer.history, self.channel, states)
            self._sharing = asyncio.create_task(sharing)

    def connect(self) -> None:
        """Start the router before the first request, so that the placer learns of the replicas."""
        self._engine = start_router(self._handle, "generate")

    def stream(self, request: Request) -> AsyncGenerator[Delivery, None]:
        return self.metrics.streams.follow(self.dispatcher.stream(request))

    async def check_health(self) -> None:
        if self.placer.profiles:
            return
        try:
            engines = (await deployment_states(self._app)).get(ENGINE)
        except ChannelError as error:
            raise UnavailableError(str(error)) from error
        if engines and engines.failure:
            raise UnavailableError(f"Replicas cannot start: {engines.failure}")
        if engines and engines.unplaced_for_s > self._settings.queue_timeout_s:
            raise UnavailableError("No node has a GPU or cores for a replica. See `ray status`.")
        if self._settings.min_replicas:
            raise UnavailableError("No replica is ready yet.")

    async def reset_cache(self, tenant: str, *, with_store: bool) -> bool:
        try:
            states = await deployment_states(self._app)
        except ChannelError as error:
            raise UnavailableError(str(error)) from error
        engines, ingresses = states.get(ENGINE), states.get(INGRESS)
        replicas, question = engines.replicas if engines else {}, ForgetTenant(tenant, with_store)
        others = set(ingresses.running if ingresses else ()) - {self.channel.address}
        asking = (self.channel.ask(address, question) for address in (*replicas, *others))
        answers = await asyncio.gather(*asking, return_exceptions=True)
        has_unreached_store = with_store and self._settings.kv_store_dir and not replicas
        return all(answer is True for answer in answers) and not has_unreached_store

    async def _forget_scores(self, message: ForgetTenant) -> bool:
        return self.scores.forget(message.tenant)

    async def _generate(self, attempt: Attempt) -> Exception | None:
        response = self._engine.remote(attempt)
        try:
            failure: Exception | None = await response
        except DeploymentUnavailableError:
            return UnavailableError("Replicas cannot start. /health names the cause.")
        except asyncio.CancelledError:
            response.cancel()  # type: ignore[no-untyped-call]
            raise
        return failure

    def _share_backlogs(self, share: float) -> None:
        """Requests queue in the replicas, so new ones would idle beside the old ones' queues."""
        for replica, backlog in self.dispatcher.backlogs().items():
            if newest := backlog[len(backlog) - int(len(backlog) * share) :]:
                self.channel.notify(replica, Withdraw(newest))

    def _announce_departure(self, replica: str) -> None:
        """Serve would tell a leaving replica only after its last stream, minutes later."""
        self.channel.notify(replica, HandOffIfLeaving())


@serve.ingress()
class Ingress:
    _is_connected = False

    async def __init__(  # type: ignore[misc]
        self,
        settings: ServerSettings,
        spec: ModelSpec,
        engine: DeploymentHandle[Any],
        announces: bool,
    ) -> None:
        show_logs()
        self._settings, self._spec, self._announces = settings, spec, announces
        self.fleet = RayFleet(settings, spec, engine)
        self._host, self._port = await http_address()
        warn_if_open(self._host, settings)

    async def check_health(self) -> None:
        """Serve first calls this before any request, once the router can find this object."""
        if not self._is_connected:
            self._is_connected = True
            self.fleet.connect()
            if self._announces and serve.get_replica_context().rank.rank == 0:
                self._announcement = asyncio.create_task(self._announce())

    async def _announce(self) -> None:
        while not self.fleet.placer.profiles:
            await asyncio.sleep(POLL_S)
        name = self._settings.model_name
        logger.info(await asyncio.to_thread(ready_line, name, self._host, self._port))

    def __serve_build_asgi_app__(self) -> FastAPI:
        with without_torch():
            from warmkv.deployments.api.routes import build_api  # slow, and needed only here

        fleet, count = self.fleet, self.fleet.metrics.requests.record
        app = build_api(
            self._settings,
            self._spec,
            lambda: fleet.placer.limits,
            fleet,
            count,
            fleet.responses,
            fleet.scores,
        )

        @app.get("/metrics", response_class=Response)
        async def metrics() -> Response:
            """The whole fleet's metrics, for Prometheus."""
            return Response(await fleet.scraper.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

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
