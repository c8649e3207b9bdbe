"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from warmkv.deployments.api.body_reader import BodyReader
from warmkv.deployments.api.contract import Fleet
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.gate import Gate, outcome_of
from warmkv.deployments.api.jobs import ServedModel
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols import anthropic, chat, completions, tokens
from warmkv.deployments.api.protocols.anthropic_body import CountTokensBody, MessagesBody
from warmkv.deployments.api.protocols.responses_body import ResponsesBody
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.response import UNENFORCED_HEADER, GenerationResponse
from warmkv.deployments.api.response_routes import ResponseRoutes
from warmkv.deployments.api.response_store import Bounds, MemoryResponseStore, ResponseStore
from warmkv.deployments.api.schemas import Body
from warmkv.deployments.api.score_sharing import ScoreSharingFleet
from warmkv.deployments.api.settings import ApiSettings
from warmkv.deployments.api.writer import Writer, encode_json
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.score_cache import ScoreCache
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import TokenLimits

B = TypeVar("B", bound=Body)

Post = tuple[type[Body], Callable[[Request], Awaitable[Response]]]

_EXPOSED_HEADERS = ["request-id", "retry-after", "x-request-id", "x-warmkv-replica"]


def build_api(
    settings: ApiSettings,
    spec: ModelSpec,
    limits: Callable[[], TokenLimits],
    fleet: Fleet,
    count: Callable[[Outcome], None] = lambda outcome: None,
    store: ResponseStore | None = None,
    scores: ScoreCache | None = None,
) -> FastAPI:
    """`limits` is called for each request, from any thread, and `count` when it has ended."""
    keys, model = ApiKeys.load(settings, warns=True), ServedModel(settings, spec, limits)
    if settings.enable_prefix_caching:
        fleet = ScoreSharingFleet(fleet, scores)
    reader = BodyReader(model)
    routes = Routes(model, fleet, reader)
    bounds = Bounds(settings.response_store_mb * 1e6, settings.response_store_ttl_s)
    responses = ResponseRoutes(model, fleet, reader, store or MemoryResponseStore(), bounds)

    app = FastAPI(title="WarmKV", version=routes.release, docs_url=None, redoc_url=None)
    app.root_path = f"/{(settings.root_path or '').strip('/')}".rstrip("/")
    app.add_middleware(Gate, keys=keys, count=count)
    app.add_middleware(  # outside the gate, since a preflight has no key
        CORSMiddleware,
        allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins or ()],
        allow_credentials=settings.allow_credentials,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[*_EXPOSED_HEADERS, UNENFORCED_HEADER],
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
    def __init__(self, model: ServedModel, fleet: Fleet, reader: BodyReader) -> None:
        self._model, self._fleet, self._reader = model, fleet, reader
        self._created = int(time.time())
        self.release = version("warmkv")

    async def health(self) -> Json:
        """200 while requests can be served, and 503 otherwise."""
        await self._fleet.check_health()
        return {"status": "ok"}

    async def version(self) -> Json:
        return {"version": self.release}

    async def models(self, request: Request) -> Json:
        names = self._model.names
        listing = {"object": "list", "data": [await self.model(request, it) for it in names]}
        if anthropic.VERSION_HEADER in request.headers:
            return listing | {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return listing

    async def model(self, request: Request, name: str) -> Json:
        if not name:
            return await self.models(request)
        self._model.check_name(name)
        card = {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "warmkv",
            "max_model_len": self._model.limits().max_model_len,
        }
        return anthropic.model_info(card) if anthropic.VERSION_HEADER in request.headers else card

    async def embeddings(self) -> Response:
        raise ApiError(404, "This server only generates text, so it has no /v1/embeddings")

    async def reset_prefix_cache(self, request: Request, reset_external: bool = True) -> Json:
        """Forget the caller's own cached prefixes. No success while requests hold some."""
        tenant = outcome_of(request.scope).tenant
        async with self._reader.place(tenant):
            return {"success": await self._fleet.reset_cache(tenant, with_store=reset_external)}

    def generating(
        self, kind: type[B], prepare: Callable[[ServedModel, B, Outcome], Writer]
    ) -> Post:
        async def generate(request: Request) -> Response:
            model, outcome = self._model, outcome_of(request.scope)
            writer = await self._reader.process(
                request, kind, lambda it: prepare(model, it, outcome)
            )
            return GenerationResponse(writer, self._fleet, outcome)

        return kind, generate

    def answering(self, kind: type[B], compute: Callable[[ServedModel, B], Json]) -> Post:
        async def answer(request: Request) -> Response:
            text = await self._reader.process(
                request, kind, lambda body: encode_json(compute(self._model, body))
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
