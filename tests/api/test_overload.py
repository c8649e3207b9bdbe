"""Too many requests, and bodies that never end."""

import asyncio
import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import DEADLINE_S, user, wait_until
from tests.support.engines import make_request
from warmkv.deployments.api import body_reader, pacing, schemas
from warmkv.deployments.api.gate import Gate, outcome_of
from warmkv.deployments.api.jobs import ServedModel
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.operators import OperatorKey
from warmkv.deployments.api.pacing import STARTS_PER_ROUND, Pacer
from warmkv.deployments.api.settings import API_KEYS_VARIABLE, ApiSettings
from warmkv.deployments.ingress.admission import AdmissionQueue
from warmkv.deployments.ingress.attempt import Attempt
from warmkv.engine.errors import OverloadedError
from warmkv.gc_pause import collector_paused

TINY = {"prompt": "a"}


@pytest.fixture
def api(scripted, monkeypatch):
    monkeypatch.setattr(scripted.fleet, "queue", AdmissionQueue(2))
    return scripted


def fill(queue, tenant):
    for _ in range(queue.slots):
        queue.enter(Attempt(make_request([1], tenant=tenant), "ingress"))


def test_a_full_queue_refuses_before_anything_is_parsed(api, monkeypatch):
    fill(api.fleet.queue, "")
    assert (api.fetch("/tokenize", TINY)[0], api.fetch("/health")[0]) == (200, 200)
    monkeypatch.delattr(schemas, "read_json")
    for path in ("completions", "chat/completions", "responses", "messages"):
        status, headers, _ = api.fetch(f"/v1/{path}", {"messages": user("a")})
        assert (status, headers["retry-after"]) == (429, "1")


@pytest.mark.parametrize(("model", "status"), [(None, 200), ("unknown", 404)])
def test_a_body_is_freed_without_a_collection_which_an_ingress_seldom_has(
    api, monkeypatch, model, status
):
    def note(*arguments):
        bodies.append(weakref.ref(body := validate(*arguments)))
        return body

    validate, bodies = schemas.validate, []
    monkeypatch.setattr(schemas, "validate", note)
    with collector_paused():
        assert api.fetch("/v1/completions", TINY | {"model": model})[0] == status
        wait_until(lambda: bodies[0]() is None)


def test_a_queue_that_another_tenant_has_filled_refuses_nothing_early(api):
    fill(api.fleet.queue, "bob")
    assert api.fetch("/v1/completions", TINY)[0] == 200


def test_a_burst_is_tokenized_only_as_far_as_the_queue_has_room(api, monkeypatch):
    entered, release, completion = [], threading.Event(), ServedModel.completion

    def held(*arguments):
        entered.append(True)
        assert release.wait(DEADLINE_S)
        return completion(*arguments)

    monkeypatch.setattr(ServedModel, "completion", held)
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(api.fetch, "/v1/completions", TINY) for _ in range(6)]
        wait_until(lambda: sum(it.done() for it in answers) == 4)
        release.set()
    assert sorted(it.result()[0] for it in answers) == [200] * 2 + [429] * 4
    assert len(entered) == 2


async def test_health_and_other_tenants_pass_a_burst(monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "ann:key-of-ann,bob:key-of-bob")
    keys, begun = ApiKeys.load(ApiSettings(model="any")), []

    async def app(scope, receive, send):
        begun.append((outcome_of(scope).tenant, scope["path"]))

    def call(tenant, path):
        headers = [(b"x-api-key", f"key-of-{tenant}".encode())]
        scope = {"type": "http", "path": path, "headers": headers}
        return asyncio.create_task(gate(scope, None, None))

    gate = Gate(app, keys, OperatorKey(keys), lambda outcome: None, None)
    burst = [("ann", f"/{number}") for number in range(10 * STARTS_PER_ROUND)]
    others = [("", "/health"), ("bob", "/")]
    calls = [call(*it) for it in burst + others]
    await asyncio.sleep(0)
    assert begun == burst[:STARTS_PER_ROUND] + others
    for _ in range(2 * STARTS_PER_ROUND):  # clients that leave while they wait hold up nobody
        calls.pop(STARTS_PER_ROUND).cancel()
    await asyncio.gather(*calls)
    assert begun[STARTS_PER_ROUND + len(others) :] == burst[3 * STARTS_PER_ROUND :]


async def test_a_burst_that_waits_for_its_round_is_bounded(monkeypatch):
    monkeypatch.setattr(pacing, "MAX_WAITING", 3)
    pacer, room = Pacer(), STARTS_PER_ROUND + 3
    for _ in range(2):
        calls = [pacer.wait(tenant) for tenant in ["ann"] * (room + 2) + ["bob"]]
        results = await asyncio.gather(*calls, return_exceptions=True)
        refused = [at for at, it in enumerate(results) if isinstance(it, OverloadedError)]
        assert refused == [room, room + 1]


@pytest.mark.parametrize("trickles", [False, True])
def test_a_body_that_stalls_or_trickles_gets_a_408(api, monkeypatch, trickles):
    monkeypatch.setattr(body_reader, "READ_TIMEOUT_S", 0.1)
    with api.connect("/v1/completions", TINY, length=10**6) as connection:
        connection.settimeout(0.02)

        def answer():
            with contextlib.suppress(TimeoutError):
                return connection.recv(4096)
            connection.send(b" " * trickles)
            return None

        assert wait_until(answer).startswith(b"HTTP/1.1 408")


def test_stalled_bodies_give_their_places_to_whole_ones(api, monkeypatch, log_lines):
    monkeypatch.setattr(body_reader, "MAX_UNPROCESSED_BODIES", 1)
    monkeypatch.setattr(body_reader, "STALLED_S", DEADLINE_S)
    monkeypatch.setattr(body_reader, "READ_TIMEOUT_S", 2 * DEADLINE_S)
    with api.connect("/v1/completions", TINY, length=1000) as stalled:
        wait_until(lambda: api.fetch("/v1/completions", TINY)[0] == 429)
        monkeypatch.setattr(body_reader, "STALLED_S", 0)
        assert api.fetch("/v1/completions", TINY)[0] == 200
        assert b"connection: close" in stalled.recv(4096)
    wait_until(lambda: any("status=408" in line for line in log_lines()))
