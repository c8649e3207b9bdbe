"""Spans as a collector receives them."""

import asyncio
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.api import ScriptedFleet, user
from warmkv.deployments.api.contract import Delivery, UnavailableError
from warmkv.deployments.api.local_fleet import LocalFleet
from warmkv.deployments.api.tracing import Tracing
from warmkv.engine.errors import StartupError
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.request import Origin, Update
from warmkv.engine.startup import load_engine

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED, UNSAMPLED = ({"traceparent": f"00-{TRACE}-{PARENT}-{it}"} for it in ("01", "00"))
PHASES = ["route", "queue", "prefill", "decode"]
SERVER, ERROR = 2, 2  # OTLP's numbers for that kind and that status


@pytest.fixture
def spans(monkeypatch):
    """Complete once the server has stopped."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            assert self.path == "/v1/traces"
            assert b"secret" not in body
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                assert attributes(group.resource)["service.name"] == "warmkv"
                received.extend(group.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield received
        server.shutdown()


def attributes(owner):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in owner.attributes}


def assert_in_a_row(phases, whole):
    assert {span.parent_span_id for span in phases} == {whole.span_id}
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(phases))
    times = [span.start_time_unix_nano for span in (whole, *phases)]
    times += [span.end_time_unix_nano for span in (phases[-1], whole)]
    assert times == sorted(times)


def test_each_choice_has_four_spans_in_the_clients_trace(serve_tiny, tiny_settings, spans):
    def fleet():
        engine = load_engine(tiny_settings, read_spec(tiny_settings)).engine
        return LocalFleet(AsyncEngine(engine, None, first_weights="abc"))

    body = {"messages": user("a secret"), "max_tokens": 3, "n": 2, "ignore_eos": True}
    with serve_tiny(fleet) as api:
        usage = api.post("/v1/chat/completions", body, headers=SAMPLED)[1]["usage"]
        api.fetch("/v1/chat/completions", body, headers=UNSAMPLED)
        api.fetch("/health", headers=SAMPLED)
    *phases, whole = spans
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert (whole.name, whole.kind) == ("POST /v1/chat/completions", SERVER)
    assert whole.parent_span_id.hex() == PARENT
    expected = {
        "http.response.status_code": 200,
        "gen_ai.response.model": "team/tiny",
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": 6,
        "warmkv.system_fingerprint": "fp_abc",
    }
    assert attributes(whole).items() >= expected.items()
    for choice in range(2):
        own = [span for span in phases if attributes(span)["warmkv.choice"] == choice]
        assert [span.name for span in own] == PHASES
        assert_in_a_row(own, whole)
        assert all(span.end_time_unix_nano > span.start_time_unix_nano for span in own[1:3])
        assert attributes(own[-1])["gen_ai.usage.output_tokens"] == 3


class FailingOver(ScriptedFleet):
    async def stream(self, request):
        if request.params.max_tokens == 1:
            raise UnavailableError("No replica was ready.")
        for replica, reason in (("lost", None), ("next", "length")):
            await asyncio.sleep(0.02)
            origin = Origin("abc", queued_s=0.004, prefill_s=0.008)
            yield Delivery(replica, [Update(request.id, 0, 9, finish_reason=reason, origin=origin)])


def test_a_failover_shows_both_replicas_and_a_failure_its_status(serve_tiny, spans):
    with serve_tiny(FailingOver) as api:
        api.fetch("/v1/completions", {"prompt": "a"}, headers={"traceparent": "00-nonsense"})
        api.fetch("/v1/completions", {"prompt": "a", "max_tokens": 1})
        api.fetch("/secret", method="PUT")
    *phases, whole, wait, failed, unknown = spans
    assert [span.name for span in phases] == PHASES * 2
    assert [attributes(span)["warmkv.replica"] for span in phases] == ["lost"] * 4 + ["next"] * 4
    assert_in_a_row(phases, whole)
    lengths = [span.end_time_unix_nano - span.start_time_unix_nano for span in phases]
    assert lengths[1:3] == lengths[5:7] == [4_000_000, 8_000_000]
    assert (whole.parent_span_id, whole.status.code) == (b"", 0)
    assert (wait.name, failed.status.code, unknown.name) == ("queue", ERROR, "PUT")


ENDPOINT = {"EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:9"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        (ENDPOINT | {"SDK_DISABLED": "TRUE"}, False),
        (ENDPOINT | {"TRACES_EXPORTER": "none"}, False),
        (ENDPOINT | {"EXPORTER_OTLP_PROTOCOL": "grpc"}, True),
        ({"TRACES_EXPORTER": "console"}, True),
        ({"TRACES_EXPORTER": "zipkin"}, "no such exporter"),
        (ENDPOINT | {"EXPORTER_OTLP_PROTOCOL": "http/json"}, "neither"),
    ],
)
def test_the_standard_variables_decide(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    is_refused = isinstance(expected, str)
    with pytest.raises(StartupError, match=expected) if is_refused else contextlib.nullcontext():
        tracing = Tracing.from_environment()
        assert bool(tracing) == expected
        if tracing:
            tracing.close()
