"""The HTTP routes."""

import time
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmkv.deployments.api import schemas
from warmkv.deployments.api.choice import Json
from warmkv.deployments.api.contract import Fleet
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.gate import ClientLeftError, Gate, outcome_of
from warmkv.deployments.api.generation import Generation, encode_json
from warmkv.deployments.api.jobs import Job, ServedModel
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.response import GenerationResponse
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.errors import OverloadedError
from warmkv.engine.frontend.tenant_threads import TenantThreads
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import TokenLimits

T = TypeVar("T")
B = TypeVar("B", bound=schemas.Body)

MAX_UNPROCESSED_BODIES = 1024  # of one tenant
# Short bodies have threads of their own: on a server without keys, all clients are one tenant.
SHORT_BODY_BYTES = 16 * 1024


def build_api(
    settings: ApiSettings,
    spec: ModelSpec,
    limits: Callable[[], TokenLimits],
    fleet: Fleet,
    count: Callable[[Outcome], None] = lambda outcome: None,
) -> FastAPI:
    """`limits` is called for each request, from any thread, and `count` when it has ended."""
    keys = ApiKeys.load(settings)
    routes = Routes(ServedModel(settings, spec, limits), fleet)
    app = FastAPI(title="WarmKV", version=version("warmkv"), docs_url=None, redoc_url=None)
    app.add_middleware(Gate, keys=keys, count=count)
    app.add_exception_handler(HTTPException, _raise_as_api_error)
    app.get("/health")(routes.health)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    posts: list[tuple[str, Callable[..., Any], type[schemas.Body]]] = [
        ("/v1/chat/completions", routes.chat, schemas.ChatBody),
        ("/v1/completions", routes.completion, schemas.CompletionBody),
        ("/tokenize", routes.tokenize, schemas.TokenizeBody),
        ("/detokenize", routes.detokenize, schemas.DetokenizeBody),
    ]
    # The routes read their own bodies, under a limit and off the event loop, so FastAPI is told
    # their shapes only for the description.
    references, components = models_json_schema(
        [(kind, "validation") for _, _, kind in posts], ref_template="#/components/schemas/{model}"
    )
    for path, endpoint, kind in posts:
        content = {"application/json": {"schema": references[kind, "validation"]}}
        body = {"requestBody": {"required": True, "content": content}}
        app.post(path, openapi_extra=body)(endpoint)
    describe = app.openapi

    def describe_with_bodies() -> dict[str, Any]:
        description = describe()
        description["components"]["schemas"] |= components["$defs"]
        return description

    app.openapi = describe_with_bodies  # type: ignore[method-assign]
    return app


class Routes:
    def __init__(self, model: ServedModel, fleet: Fleet) -> None:
        self._model = model
        self._fleet = fleet
        self._created = int(time.time())
        self._short_bodies, self._long_bodies = TenantThreads(), TenantThreads()
        self._unprocessed: Counter[str] = Counter()  # by tenant

    async def health(self) -> Json:
        """200 while requests can be served, and 503 otherwise."""
        await self._fleet.check_health()
        return {"status": "ok"}

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._model.name)]}

    async def model(self, name: str) -> Json:
        self._model.check_name(name)
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "warmkv",
            "max_model_len": self._model.limits().max_model_len,
        }

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, schemas.ChatBody, self._model.chat)

    async def completion(self, request: Request) -> Response:
        return await self._generate(request, schemas.CompletionBody, self._model.completion)

    async def tokenize(self, request: Request) -> Response:
        result = await self._process(request, schemas.TokenizeBody, self._model.tokenize)
        return Response(encode_json(result), media_type="application/json")

    async def detokenize(self, request: Request) -> Response:
        result = await self._process(request, schemas.DetokenizeBody, self._model.detokenize)
        return Response(encode_json(result), media_type="application/json")

    async def _generate(
        self, request: Request, kind: type[B], prepare: Callable[[B, Outcome], Job]
    ) -> Response:
        outcome = outcome_of(request.scope)
        job = await self._process(request, kind, lambda body: prepare(body, outcome))
        return GenerationResponse(Generation(job, self._fleet, outcome), stream=job.body.stream)

    async def _process(self, request: Request, kind: type[B], use: Callable[[B], T]) -> T:
        def process(text: bytearray) -> T:
            body = schemas.validate(kind, schemas.read_json(text))
            self._model.check_name(body.model)
            return use(body)

        tenant = outcome_of(request.scope).tenant
        if self._unprocessed[tenant] >= MAX_UNPROCESSED_BODIES:
            raise OverloadedError(f"{MAX_UNPROCESSED_BODIES} of your requests wait to be read.")
        self._unprocessed[tenant] += 1
        try:
            text = await _read_body(request)
            threads = self._short_bodies if len(text) <= SHORT_BODY_BYTES else self._long_bodies
            return await threads.run(tenant, process, text)
        finally:
            self._unprocessed[tenant] -= 1


async def _read_body(request: Request) -> bytearray:
    if int(request.headers.get("content-length", 0)) > schemas.MAX_BODY_BYTES:
        raise schemas.too_large()
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > schemas.MAX_BODY_BYTES:
                raise schemas.too_large()
    except ClientDisconnect:
        raise ClientLeftError from None
    return body


async def _raise_as_api_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    raise ApiError(error.status_code, message, headers=dict(error.headers or {}))
