"""A request as OpenTelemetry spans: one for the whole, and four for each replica of each choice.

The ingress makes them all. A replica sends only durations, so no two clocks have to agree.
"""

from __future__ import annotations

import os
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from importlib.metadata import entry_points, version

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmkv.deployments.api.contract import Delivery
from warmkv.deployments.api.outcome import Outcome
from warmkv.engine.errors import StartupError
from warmkv.engine.scheduler.request import Request

Stream = AsyncGenerator[Delivery, None]
Attributes = dict[str, str | int]

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_METHODS = frozenset({"GET", "POST", "DELETE", "HEAD", "PUT", "PATCH", "OPTIONS"})
_NS = 1e9


class Tracing:
    """Has a provider of its own, since Ray and FastAPI would add their spans to the global one."""

    def __init__(self, exporters: list[SpanExporter]) -> None:
        resource = Resource.create({SERVICE_VERSION: version("warmkv")})
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "warmkv"}))
        self._provider = TracerProvider(resource=resource)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("warmkv")
        self._propagator = TraceContextTextMapPropagator()

    @classmethod
    def from_environment(cls) -> Tracing | None:
        exporters = [_exporter(name) for name in _exporter_names()]
        return cls(exporters) if exporters else None

    def begin(self, method: str, headers: Mapping[str, str]) -> RequestTrace | None:
        """None if the sampler leaves this request out."""
        method = method if method in _METHODS else "_OTHER"
        span = self._tracer.start_span(method, self._propagator.extract(headers), SpanKind.SERVER)
        return RequestTrace(self._tracer, span, method) if span.is_recording() else None

    def close(self) -> None:
        """Waits until the last spans have been sent."""
        self._provider.shutdown()


@dataclass
class _Decode:
    start_ns: int
    last_ns: int
    attributes: Attributes
    tokens: int = 0


class RequestTrace:
    """Nothing here holds a client's text."""

    def __init__(self, tracer: Tracer, span: Span, method: str) -> None:
        self._tracer, self._span, self._method = tracer, span, method
        self._context = set_span_in_context(span)

    async def follow(self, stream: Stream, request: Request, index: int) -> Stream:
        """Pass one choice's `stream` through."""
        choice: Attributes = {"warmkv.choice": index}
        if request.adapter:
            choice["warmkv.adapter"] = request.adapter.name
        asked_ns, decode = time.time_ns(), None
        try:
            async with aclosing(stream):
                async for delivery in stream:
                    now_ns, first = time.time_ns(), delivery.updates[0]
                    if first.origin:
                        if decode:  # its replica was lost some time after its last token
                            self._end_decode(decode, asked_ns := decode.last_ns)
                        own = choice | {"warmkv.replica": delivery.replica}
                        started_ns = max(now_ns - int(first.origin.prefill_s * _NS), asked_ns)
                        arrived_ns = max(started_ns - int(first.origin.queued_s * _NS), asked_ns)
                        hit = {} if decode else {"warmkv.cached_tokens": first.cached_tokens}
                        self._add("route", asked_ns, arrived_ns, own)
                        self._add("queue", arrived_ns, started_ns, own)
                        self._add("prefill", started_ns, now_ns, own | hit)
                        decode = _Decode(now_ns, now_ns, own)
                    if decode:
                        decode.last_ns = now_ns
                        decode.tokens += sum(it.token is not None for it in delivery.updates)
                    yield delivery
        finally:
            if decode:
                self._end_decode(decode, time.time_ns())
            else:  # no replica has said how the time went
                self._add("queue", asked_ns, time.time_ns(), choice)

    def end(self, outcome: Outcome) -> None:
        span = self._span
        span.update_name(f"{self._method} {outcome.route}".removesuffix(" -"))
        known: Attributes = {
            "http.request.method": self._method,
            "http.route": outcome.route.removeprefix("-"),
            "http.response.status_code": outcome.status,
            "gen_ai.response.model": outcome.model,
            "warmkv.response": outcome.id,
            "warmkv.tenant": outcome.tenant,
            "warmkv.system_fingerprint": outcome.system_fingerprint,
        }
        span.set_attributes({name: it for name, it in known.items() if it})
        if outcome.replicas:
            span.set_attribute("gen_ai.usage.input_tokens", outcome.prompt_tokens)
            span.set_attribute("gen_ai.usage.cache_read.input_tokens", outcome.cached_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", outcome.completion_tokens)
            span.set_attribute("gen_ai.response.finish_reasons", outcome.finish_reasons)
        if outcome.status >= 500:
            span.set_status(StatusCode.ERROR)
            span.set_attribute("error.type", str(outcome.status))
        span.end()

    def _end_decode(self, decode: _Decode, end_ns: int) -> None:
        tokens = {"gen_ai.usage.output_tokens": decode.tokens}
        self._add("decode", decode.start_ns, end_ns, decode.attributes | tokens)

    def _add(self, name: str, start_ns: int, end_ns: int, attributes: Attributes) -> None:
        span = self._tracer.start_span(
            name, self._context, attributes=attributes, start_time=start_ns
        )
        span.end(end_ns)


def _exporter_names() -> list[str]:
    """As the SDK's entry points have them. Without an endpoint, OTLP must be asked for by name."""
    if _variable("SDK_DISABLED").lower() == "true":
        return []
    default = "otlp" if _otlp_variable("ENDPOINT") else "none"
    names = [it.strip() for it in (_variable("TRACES_EXPORTER") or default).lower().split(",")]
    protocol = _otlp_variable("PROTOCOL") or "http/protobuf"
    if "otlp" in names and protocol not in _OTLP_EXPORTERS:
        raise StartupError(f"The OTLP protocol {protocol!r} is neither http/protobuf nor grpc.")
    return [_OTLP_EXPORTERS[protocol] if it == "otlp" else it for it in names if it != "none"]


def _exporter(name: str) -> SpanExporter:
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise StartupError(f"OTEL_TRACES_EXPORTER names {name!r}, but no such exporter is installed.")


def _otlp_variable(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()
