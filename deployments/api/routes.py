"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from warmkv.deployments.api.body_reader import BodyReader
from warmkv.deployments.api.catalog import Catalog, Target
from warmkv.deployments.api.contract import UnavailableError
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.gate import FINGERPRINT_HEADER, Gate, outcome_of
from warmkv.deployments.api.jobs import ServedModel
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.operators import OPERATOR, SWAP_PATH, OperatorKey, SwapBody, forbidden
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols import anthropic, chat, completions, tokens
from warmkv.deployments.api.protocols.anthropic_body import CountTokensBody, MessagesBody
from warmkv.deployments.api.protocols.responses_body import ResponsesBody
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.response import UNENFORCED_HEADER, GenerationResponse
from warmkv.deployments.api.response_routes import ResponseRoutes
from warmkv.deployments.api.response_store import Bounds, MemoryResponseStore, ResponseStore
from warmkv.deployments.api.schemas import Body
from warmkv.deployments.api.settings import ApiSettings
from warmkv.deployments.api.tracing import Tracing
from warmkv.deployments.api.writer import Writer, encode_json
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.system_fingerprint import system_fingerprint

B = TypeVar("B", bound=Body)

Post = tuple[type[Body], Callable[[Request], Awaitable[Response]]]

_EXPOSED_HEADERS = ["request-id", "retry-after", "x-request-id", "x-warmkv-replica"]


def build_api(
    settings: ApiSettings,
    catalog: Catalog,
    count: Callable[[Outcome], None] = lambda outcome: None,
    store: ResponseStore | None = None,
    keys: ApiKeys | None = None,
) -> FastAPI:
    """`count` is called for each request when it has ended."""
    keys, reader = keys or ApiKeys.load(settings, warns=True), BodyReader(catalog)
    routes = Routes(catalog, reader)
    bounds = Bounds(settings.response_store_mb * 1e6, settings.response_store_ttl_s)
    responses = ResponseRoutes(reader, store or MemoryResponseStore(), bounds)

    tracing = Tracing.from_environment()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if tracing:
            await asyncio.to_thread(tracing.close)

    app = FastAPI(
        title="WarmKV",
        version=routes.release,
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.root_path = f"/{(settings.root_path or '').strip('/')}".rstrip("/")
    app.add_middleware(Gate, keys=keys, operator=OperatorKey(keys), count=count, tracing=tracing)
    app.add_middleware(  # outside the gate, since a preflight has no key
        CORSMiddleware,
        allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins or ()],
        allow_credentials=settings.allow_credentials,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[*_EXPOSED_HEADERS, FINGERPRINT_HEADER, UNENFORCED_HEADER],
    )
    app.add_exception_handler(HTTPException, _raise_as_api_error)
    app.add_exception_handler(RequestValidationError, _raise_as_api_error)
    app.get("/health")(routes.health)
    app.head("/health", include_in_schema=False)(routes.health)
    app.get("/version")(routes.version)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/v1/embeddings", include_in_schema=False)(routes.embeddings)
    app.post("/reset_prefix_cache")(routes.reset_prefix_cache)
    app.post(SWAP_PATH, include_in_schema=False)(routes.update_weights)
    app.get("/v1/responses/{response_id}")(responses.retrieve)
    app.delete("/v1/responses/{response_id}")(responses.delete)
    app.get("/v1/responses/{response_id}/input_items")(responses.input_items)
    _add_posts(
        app,
        {
            "/v1/chat/completions": routes.generating(chat.ChatBody, chat.prepare),
            "/v1/completions": routes.generating(completions.CompletionBody, completions.prepare),
            "/v1/responses": (ResponsesBody, responses.create),
            "/v1/messages": routes.generating(MessagesBody, anthropic.prepare),
            "/v1/messages/count_tokens": routes.answering(CountTokensBody, anthropic.count_tokens),
            "/tokenize": routes.answering(tokens.TokenizeBody, tokens.tokenize),
            "/detokenize": routes.answering(tokens.DetokenizeBody, tokens.detokenize),
        },
    )
    return app


def _add_posts(app: FastAPI, posts: dict[str, Post]) -> None:
    """These read their own bodies, so FastAPI is told their shapes only for the description."""
    references, components = models_json_schema(
        [(kind, "validation") for kind, _ in posts.values()],
        ref_template="#/components/schemas/{model}",
    )
    for path, (kind, endpoint) in posts.items():
        content = {"application/json": {"schema": references[kind, "validation"]}}
        body = {"requestBody": {"required": True, "content": content}}
        name = kind.__name__.removesuffix("Body").lower()
        app.post(path, name=name, openapi_extra=body)(endpoint)
    describe = app.openapi

    def describe_with_bodies() -> dict[str, Any]:
        description = describe()
        description["components"]["schemas"] |= components["$defs"]
        return description

    app.openapi = describe_with_bodies  # type: ignore[method-assign]


class Routes:
    def __init__(self, catalog: Catalog, reader: BodyReader) -> None:
        self._catalog, self._reader = catalog, reader
        self._created = int(time.time())
        self.release = version("warmkv")

    async def health(self, model: str | None = None) -> Json:
        """200 while `model` can be served, or without one, while any can. Otherwise 503."""
        causes: dict[str, str] = {}
        catalog = self._catalog
        # This route needs no key, so it must not make the server read an adapter's files.
        for target in [catalog.resolve(model, with_adapters=False)] if model else catalog.targets:
            try:
                await target.fleet.check_health()
            except UnavailableError as error:
                causes[target.model.name] = str(error)
            else:
                return {"status": "ok"}
        broken = {} if model else dict.fromkeys(it.message for it in catalog.failures.values())
        named = (f"{name}: {cause}" for name, cause in causes.items())
        is_alone = len(causes) == 1 and not broken
        raise UnavailableError(" ".join(causes.values() if is_alone else [*named, *broken]))

    async def version(self) -> Json:
        return {"version": self.release}

    async def models(self, request: Request) -> Json:
        adapters = await asyncio.to_thread(self._catalog.adapters)
        targets = {name: self._catalog.resolve(name) for name in self._catalog.names} | adapters
        names, cards = list(targets), [self._card(request, *it) for it in targets.items()]
        listing = {"object": "list", "data": cards}
        if anthropic.VERSION_HEADER in request.headers:
            return listing | {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return listing

    async def model(self, request: Request, name: str) -> Json:
        if not name:
            return await self.models(request)
        return self._card(request, name, await asyncio.to_thread(self._catalog.resolve, name))

    def _card(self, request: Request, name: str, target: Target) -> Json:
        card = {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "warmkv",
            "max_model_len": target.model.limits().max_model_len,
        }
        if name not in target.model.names:  # an adapter
            card["parent"] = target.model.names[0]
        return anthropic.model_info(card) if anthropic.VERSION_HEADER in request.headers else card

    async def embeddings(self) -> Response:
        raise ApiError(404, "This server only generates text, so it has no /v1/embeddings")

    async def reset_prefix_cache(self, request: Request, reset_external: bool = True) -> Json:
        """Forget the caller's own cached prefixes. No success while requests hold some."""
        tenant = outcome_of(request.scope).tenant
        async with self._reader.place(tenant):
            self._catalog.forget_texts(tenant)
            fleets = (target.fleet for target in self._catalog.targets)
            resets = (fleet.reset_cache(tenant, with_store=reset_external) for fleet in fleets)
            return {"success": all(await asyncio.gather(*resets))}

    async def update_weights(self, request: Request) -> Json:
        if outcome_of(request.scope).tenant != OPERATOR:
            raise forbidden()
        target, body = await self._reader.process(
            request, SwapBody, lambda *both: both, queues=False
        )
        name, models = target.model.name, {it.model.name for it in self._catalog.targets}
        if not body.model and len(models) > 1:
            raise RequestError("This server has several models. Name one.", "model")
        if name not in models or not target.swaps:
            raise RequestError(f"The weights of {name!r} cannot be swapped.", "model")
        swapped = await target.swaps.swap(body.weights, body.revision, body.drain_s)
        return {
            "model": name,
            "system_fingerprint": system_fingerprint(swapped.version),
            "replicas": swapped.replicas,
            "ended_choices": swapped.ended_choices,
        }

    def generating(
        self, kind: type[B], prepare: Callable[[ServedModel, B, Outcome], Writer]
    ) -> Post:
        async def generate(request: Request) -> Response:
            outcome = outcome_of(request.scope)
            target, writer = await self._reader.process(
                request,
                kind,
                lambda target, body: (target, prepare(target.model, body, outcome)),
                queues=True,
            )
            return GenerationResponse(writer, target.fleet, outcome)

        return kind, generate

    def answering(self, kind: type[B], compute: Callable[[ServedModel, B], Json]) -> Post:
        async def answer(request: Request) -> Response:
            text = await self._reader.process(
                request,
                kind,
                lambda target, body: encode_json(compute(target.model, body)),
                queues=False,
            )
            return Response(text, media_type="application/json")

        return kind, answer


async def _raise_as_api_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        raise RequestError(f"{first['loc'][-1]}: {first['msg']}.", str(first["loc"][-1]))
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    raise ApiError(error.status_code, message, headers=dict(error.headers or {}))
