"""An ingress's models behind the real API, with the test as Serve and as the replicas."""

import asyncio
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import httpx2 as httpx
import pytest
from transformers import AutoModelForCausalLM

from tests.support.adapters import save_adapter
from tests.support.api import DEADLINE_S
from tests.support.monitoring import reading_of
from tests.support.plans import plan_of
from warmkv.deployments.api.routes import build_api
from warmkv.deployments.ingress import model_fleet, model_versions
from warmkv.deployments.ingress.attempt import Acceptance
from warmkv.deployments.ingress.metrics import IngressMetrics
from warmkv.deployments.ingress.model_versions import RunningEngine
from warmkv.deployments.ingress.models import Models
from warmkv.deployments.messages import Profile, Tokens
from warmkv.deployments.planner import read_specs
from warmkv.deployments.ray_compat import DeploymentState
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.scheduler.request import Update

PROFILE = Profile(SimpleNamespace(), max_model_len=1024, kv_bytes_per_token=1000, max_lora_rank=8)


class Server:
    def __init__(self, monkeypatch):
        self.plan = self.models = None
        self.replicas, self.failures = {}, {}  # by deployment
        self.answered = []  # each request that a replica has accepted
        self.is_held = False  # whether answers stop after one token
        self.held = []
        monkeypatch.setattr(model_versions, "start_router", self._start_router)
        monkeypatch.setattr(model_fleet, "deployment_states", self._states)

    async def deploy(self, **args):
        specs = read_specs(ServerSettings.parse(args))
        self.plan = plan_of(args, earlier=self.plan, **specs)
        if self.models:
            await self.models._follow(self.plan)
            return
        channel = mock.Mock(address="ingress", ping=mock.AsyncMock())
        self.models = Models("app", self.plan, channel)
        await self.models.start()
        self.metrics = IngressMetrics(channel, self.models, {})
        app = build_api(self.plan.settings, self.models.catalog, self.metrics.record)
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")

    def start(self, name, replica, model=None):
        """A replica, by default of the latest plan."""
        model = model or next(it for it in self.plan.models if it.name == name)
        running = self.replicas.setdefault(model.deployment, {})
        running[replica] = RunningEngine(model.model_version, PROFILE, None)
        self.models.deployments[model.deployment].update(dict(running))

    def stop(self, replica):
        for deployment, running in self.replicas.items():
            if running.pop(replica, None):
                self.models.deployments[deployment].update(dict(running))

    async def ask(self, model):
        """The replica that answered, or the status and the error."""
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
        asking = self.client.post("/v1/chat/completions", json=body)
        response = await asyncio.wait_for(asking, DEADLINE_S)
        if response.is_success:
            return response.headers["x-warmkv-replica"]
        return f"{response.status_code} {response.json()['error']['message']}"

    async def begin(self, model):
        """A request that has reached its model's dispatcher."""
        asking = asyncio.create_task(self.ask(model))
        while not any(fleet.dispatcher.is_busy for fleet in self.models.fleets()):
            assert not asking.done(), asking.result()
            await asyncio.sleep(0.001)
        return asking

    def send(self, attempt, finish_reason):
        update = Update(attempt.request.id, 0, 300, finish_reason=finish_reason)
        for fleet in self.models.fleets():
            fleet.dispatcher.receive_tokens(Tokens(attempt.acceptance.replica, [[update]]))

    def _start_router(self, app, deployment, method):
        def remote(attempt):
            return asyncio.create_task(self._route(deployment, attempt))

        return SimpleNamespace(app_name=app, remote=remote, shutdown_async=mock.AsyncMock())

    async def _route(self, deployment, attempt):
        versions = self.models.deployments[deployment]
        while not (ranked := versions.rank(attempt, self.replicas.get(deployment, {}).keys())):
            await asyncio.sleep(0.001)
        attempt.acceptance = Acceptance(ranked[0], lambda: None)
        self.answered.append(attempt.request)
        self.send(attempt, None if self.is_held else "stop")
        self.held += [attempt] * self.is_held

    async def _states(self, app):
        return {name: DeploymentState(1, {}, cause) for name, cause in self.failures.items()}


@pytest.fixture
async def server(monkeypatch):
    yield (server := Server(monkeypatch))
    for task in server.models._tasks:
        task.cancel()


@pytest.fixture(scope="module")
def old(chat_model):
    return {"model": str(chat_model), "served_model_name": "a"}


@pytest.fixture(scope="module")
def new(chat_model, tmp_path_factory):
    """Another model, under the same name. Its prompts are one start token."""
    folder = shutil.copytree(chat_model, tmp_path_factory.mktemp("new") / "model")
    return {"model": str(folder), "served_model_name": "a", "chat_template": "{{ bos_token }}"}


async def test_the_name_chooses_and_a_loading_or_broken_model_holds_up_no_other(server, old, new):
    missing = {"model": "./no/such/model", "served_model_name": "c"}
    loading = new | {"served_model_name": "b", "max_queued_requests": 1}
    await server.deploy(models=[old | {"model_aliases": ["alias"]}, loading, missing])
    server.start("a", "of-a")
    waiting = await server.begin("b")
    assert (await server.ask("b")).startswith("429 ")
    assert [await server.ask(name) for name in ("a", "alias", None)] == ["of-a"] * 3
    assert (await server.ask("c")).startswith("503 Model 'c' cannot start. Model './no/such/")
    assert await server.ask("d") == "404 This server has the models 'a', 'b', not 'd'."

    server.failures = {"Engine-b": "No memory."}
    health = [await server.client.get("/health", params={"model": it}) for it in ("", *"abc")]
    assert [it.status_code for it in health] == [200, 200, 503, 503]
    assert "No memory." in health[2].text

    server.start("b", "of-b")
    assert await waiting == "of-b"
    page = reading_of(await server.metrics._collect(None))
    counts = [page.total("http_responses_total", model=it, status="200") for it in "abc"]
    assert counts == [3, 1, 0]
    assert page.total("http_responses_total", model="c", status="503") == 1
    assert set(page.values_of("model", "http_responses_total")) == {"", *"abc"}


async def test_a_lone_model_counts_the_refusals_that_were_never_parsed(server, old):
    await server.deploy(**old, max_queued_requests=1)
    waiting = await server.begin("a")
    assert (await server.ask("a")).startswith("429 ")
    server.start("a", "of-a")
    assert await waiting == "of-a"
    page = reading_of(await server.metrics._collect(None))
    assert page.total("http_responses_total", model="a", status="429") == 1


async def test_a_broken_first_model_does_not_pass_nameless_requests_on(server, old):
    await server.deploy(models=[{"model": "./no/such/model"}, old])
    server.start("a", "of-a")
    assert (await server.ask(None)).startswith("503 ")


async def test_each_model_has_its_own_adapters_and_gets_more_in_place(server, old, new, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(old["model"])
    for seed, name in enumerate(("one", "two")):
        save_adapter(tmp_path / name, model, seed)
    first = old | {"enable_lora": True}
    second = new | {"served_model_name": "b", "lora_modules": {"sql": str(tmp_path / "one")}}
    await server.deploy(models=[first, second])
    server.start("a", "of-a")
    server.start("b", "of-b")
    await server.deploy(models=[first | {"lora_dir": str(tmp_path)}, second])
    assert [await server.ask(name) for name in ("sql", "two")] == ["of-b", "of-a"]
    assert [it.adapter.name for it in server.answered] == ["sql", "two"]
    cards = (await server.client.get("/v1/models")).json()["data"]
    parents = {"a": None, "b": None, "one": "a", "two": "a", "sql": "b"}
    assert {it["id"]: it.get("parent") for it in cards} == parents
    assert (await server.client.get("/health", params={"model": "two"})).status_code == 404


async def test_the_old_model_serves_until_the_new_one_has_as_many_replicas(server, old, new):
    await server.deploy(**old)
    server.start("a", "old-1")
    server.start("a", "old-2")
    await server.deploy(**new)
    assert (await server.ask("a")).startswith("old")
    server.start("a", "new")
    assert (await server.ask("a")).startswith("old")
    server.stop("old-1")
    assert [await server.ask("a") for _ in range(3)] == ["new"] * 3
    assert [len(it.prompt) == 1 for it in server.answered] == [False] * 2 + [True] * 3


@pytest.mark.parametrize("is_overwritten", [False, True])
async def test_an_ingress_that_starts_during_a_change_uses_the_old_replicas_if_it_can_read_for_them(
    server, old, new, tmp_path, monkeypatch, is_overwritten
):
    monkeypatch.setattr("warmkv.deployments.ingress.models.ingress_user_config", mock.AsyncMock())
    old = old | {"model": str(shutil.copytree(old["model"], tmp_path / "old"))}
    (earlier,) = plan_of(old, **read_specs(ServerSettings.parse(old))).models
    if is_overwritten:
        os.utime(tmp_path / "old" / "tokenizer.json", (1, 1))
    await server.deploy(**new, queue_timeout_s=0.01)
    await server.models._follow(replace(server.plan, outgoing=(earlier,)))
    watching = set(server.models._tasks)
    server.start("a", "old", earlier)
    await asyncio.gather(*server.models._tasks - watching)
    assert await server.ask("a") == (
        "503 No replica was ready in 0.01 s." if is_overwritten else "old"
    )


async def test_a_request_that_waited_for_the_old_model_is_read_anew_for_the_new(server, old, new):
    await server.deploy(**old)
    waiting = await server.begin("a")
    await server.deploy(**new)
    server.start("a", "new")
    assert await waiting == "new"
    assert [len(it.prompt) for it in server.answered] == [1]


async def test_an_answer_that_starts_anew_gets_no_late_token_of_the_old_model(server, old, new):
    async def until_held(count):
        while len(server.held) < count:
            await asyncio.sleep(0.001)

    await server.deploy(**old)
    server.start("a", "old")
    server.is_held = True
    body = {"prompt": [1], "n": 2}
    asking = asyncio.create_task(server.client.post("/v1/completions", json=body))
    await asyncio.wait_for(until_held(2), DEADLINE_S)
    await server.deploy(**new)
    server.start("a", "new")
    server.stop("old")
    server.held[0].inbox.put_nowait(ConnectionError())
    await asyncio.wait_for(until_held(4), DEADLINE_S)
    server.send(server.held[1], "length")  # it was on its way when that choice was cancelled
    for attempt in server.held[2:]:
        server.send(attempt, "stop")
    assert [it["finish_reason"] for it in (await asking).json()["choices"]] == ["stop"] * 2


async def test_a_removed_model_finishes_its_answers_and_refuses_the_rest(server, old, new):
    other = new | {"served_model_name": "b"}
    await server.deploy(models=[old, other])
    server.start("a", "of-a")
    waiting = await server.begin("b")
    server.is_held, running = True, asyncio.create_task(server.ask("a"))
    while not server.held:
        await asyncio.sleep(0.001)
    await server.deploy(models=[old | {"served_model_name": "c"}])
    assert (await waiting).startswith("404 ")
    server.send(server.held[0], "stop")
    assert await running == "of-a"


async def test_a_new_timeout_applies_without_loading_the_tokenizer_again(server, old):
    await server.deploy(**old)
    (target,) = server.models.catalog.targets
    await server.deploy(**old, queue_timeout_s=0.01)
    assert await server.ask("a") == "503 No replica was ready in 0.01 s."
    assert server.models.catalog.targets[0] is target


async def test_an_ingress_begins_to_share_its_history_when_the_config_adds_another(server, old):
    for ingresses, sightings in ((1, 0), (2, 1)):
        await server.deploy(**old, ingress_replicas=ingresses)
        (fleet,) = server.models.fleets()
        fleet.placer.history.add([1, 2], took_s=0.0, now=0.0)
        assert len(fleet.placer.history.take_news()) == sightings


async def test_a_template_that_the_ingress_cannot_use_leaves_the_old_one(server, old):
    await server.deploy(**old)
    server.start("a", "of-a")
    await server.deploy(**old, chat_template="{% if %}")
    assert await server.ask("a") == "of-a"
    assert "template" in server.models.plan.failures["a"]
