"""What every HTTP request passes through: its id, its key, its error response and its log line."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmkv.deployments.api.contract import ModelReplacedError
from warmkv.deployments.api.errors import ApiError, as_api_error
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.operators import OPERATOR, SWAP_PATH, OperatorKey
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.pacing import Pacer
from warmkv.deployments.api.protocols import anthropic
from warmkv.deployments.api.tracing import Tracing
from warmkv.deployments.api.writer import encode_json

# No key is needed, no line is logged, and nothing is counted.
OPEN_PATHS = frozenset({"/health", "/metrics", "/openapi.json", "/version"})
FINGERPRINT_HEADER = "x-warmkv-system-fingerprint"
_OUTCOME = "warmkv.outcome"


class ClientLeftError(Exception):
    """The client has disconnected or stopped reading, so there is nobody to answer."""


def outcome_of(scope: Scope) -> Outcome:
    outcome: Outcome = scope[_OUTCOME]
    return outcome


class Gate:
    """Plain ASGI middleware, which costs a streamed chunk one function call."""

    def __init__(
        self,
        app: ASGIApp,
        keys: ApiKeys,
        operator: OperatorKey,
        count: Callable[[Outcome], None],
        tracing: Tracing | None,
    ) -> None:
        self._app = app
        self._keys, self._operator = keys, operator
        self._count, self._tracing = count, tracing
        self._pacer = Pacer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        outcome = scope[_OUTCOME] = Outcome(given_id=headers.get("x-request-id", ""))
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_open = path in OPEN_PATHS
        is_anthropic = path.startswith("/v1/messages") or anthropic.VERSION_HEADER in headers
        status: int | None = None  # set once the response has begun

        async def send_tagged(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, outcome.body = message["status"], None
                message["headers"] = [*message["headers"], *_tags(outcome, is_anthropic)]
            await send(message)

        try:
            if path == SWAP_PATH:
                self._operator.check(_bearer(headers))
                outcome.tenant = OPERATOR
            elif self._keys and not is_open:
                outcome.tenant = self._authenticate(headers)
            # Only now, or a stranger's `traceparent` could fill the collector.
            if self._tracing and not is_open:
                outcome.trace = self._tracing.begin(scope["method"], headers)
            if not is_open:
                await self._pacer.wait(outcome.tenant)
            await self._call_app(scope, receive, send_tagged)
            outcome.status = outcome.failure or status or outcome.status
        except ClientLeftError:
            pass
        except Exception as failure:
            error = as_api_error(failure)
            outcome.status = error.status
            if status is not None:
                raise
            # Its frames hold the request's body, in a cycle that only a collection would free.
            failure.__traceback__ = None
            body = encode_json(anthropic.error_body(error) if is_anthropic else error.body)
            response = Response(body, error.status, error.headers, "application/json")
            await response(scope, receive, send_tagged)
        finally:
            # The route's pattern: the path itself is the client's text.
            outcome.route = getattr(scope.get("route"), "path", "-")
            if not is_open:
                self._count(outcome)
                outcome.report()
            if outcome.trace:
                outcome.trace.end(outcome)

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request that has had no response starts anew each time that its model is replaced."""
        outcome = outcome_of(scope)
        while True:
            try:
                return await self._app(scope, receive, send)
            except ModelReplacedError:
                if outcome.body is None:
                    raise
                outcome.start_anew()

    def _authenticate(self, headers: Headers) -> str:
        tenant = self._keys.tenant_of(key) if (key := _bearer(headers)) else None
        if tenant is None and "x-api-key" in headers:
            tenant = self._keys.tenant_of(headers["x-api-key"].strip())
        if tenant is None:
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY', "
                "or as 'x-api-key: KEY'.",
                code="invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )
        return tenant


def _bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _tags(outcome: Outcome, is_anthropic: bool) -> list[tuple[bytes, bytes]]:
    tags = [(b"x-warmkv-replica", name.encode()) for name in outcome.replicas[:1]]
    if outcome.system_fingerprint:
        tags.append((FINGERPRINT_HEADER.encode(), outcome.system_fingerprint.encode()))
    tags += [(b"request-id", outcome.id.encode())] * is_anthropic
    # Ray's proxy gives every request an id, and itself adds that to the response.
    return tags if outcome.given_id else [*tags, (b"x-request-id", outcome.id.encode())]
