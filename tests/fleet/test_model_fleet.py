"""When an ingress hands a request to Serve, while a deploy replaces a model's replicas."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tests.support.engines import make_request
from tests.support.plans import plan_of
from warmkv.deployments.ingress import placer, watchdog
from warmkv.deployments.ingress.model_fleet import ModelFleet
from warmkv.deployments.messages import Call, Profile
from warmkv.deployments.replica.deployment import Replica
from warmkv.engine.errors import WithdrawnError
from warmkv.engine.scheduler.request import Adapter

ADAPTER = Adapter("sql", "digest", 1, "sql", rank=16)


class Handle:
    """Serve's, for a fleet of one version. It notes each call's ranking, and answers none."""

    app_name = "app"

    def __init__(self):
        self.rankings = []
        channel = SimpleNamespace(address="ingress", notify=lambda *_: None)
        channel.ping = lambda _: asyncio.Future()
        self.fleet = ModelFleet(plan_of({"model": "a"}).models[0], self, channel)

    def remote(self, attempt):
        placer = self.fleet.placer
        self.rankings.append(set(placer.rank(attempt, placer.profiles.keys())))
        return asyncio.Future()

    async def run_replicas(self, *, has_other_replicas=False, **max_lora_ranks):
        replicas = {
            name: (Profile(None, 4096, 1000, max_lora_rank=rank), None)
            for name, rank in max_lora_ranks.items()
        }
        self.fleet.update(replicas, has_other_replicas=has_other_replicas)
        await settle()

    async def ask(self, adapter=None):
        stream = self.fleet.stream(make_request(range(8), adapter=adapter))
        answer = asyncio.ensure_future(anext(stream))
        await settle()
        return answer


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize("old_rank", [0, 8])
async def test_an_adapter_waits_for_a_replica_with_room_for_it_and_holds_up_no_other(old_rank):
    serve = Handle()
    await serve.run_replicas(old=old_rank)
    answers = [await serve.ask(ADAPTER), await serve.ask()]
    await serve.run_replicas(old=old_rank)
    assert serve.rankings == [{"old"}]

    await serve.run_replicas(old=old_rank, new=16)
    assert serve.rankings == [{"old"}, {"new"}]
    assert all(answer.cancel() for answer in answers)


async def test_an_adapter_waits_outside_serve_while_its_only_replica_is_suspect(monkeypatch):
    serve = Handle()
    await serve.run_replicas(old=8, new=16)
    serve.fleet.placer.suspect("new", for_good=False)
    answer = await serve.ask(ADAPTER)
    assert serve.rankings == []

    later = time.monotonic() + placer.SUSPECT_FOR_S
    monkeypatch.setattr(placer, "time", SimpleNamespace(monotonic=lambda: later))
    serve.fleet.watch()
    await settle()
    assert serve.rankings == [{"new"}]
    assert answer.cancel()


async def test_an_adapter_stays_on_a_frozen_replica_until_another_has_room_for_it():
    serve = Handle()
    await serve.run_replicas(old=8, new=16)
    answer = await serve.ask(ADAPTER)
    for _ in range(2 * watchdog.PATIENCE_TICKS):
        serve.fleet.watch()
        await settle()
    assert (serve.fleet.placer.frozen, serve.fleet.dispatcher.resumed_streams) == ({"new"}, 0)

    await serve.run_replicas(old=8, new=16, newer=16)
    serve.fleet.watch()
    await settle()
    assert serve.rankings == [{"new"}, {"newer"}]
    assert answer.cancel()


async def test_a_version_without_replicas_is_called_only_to_wake_one():
    serve = Handle()
    await serve.run_replicas(has_other_replicas=True)
    answer = await serve.ask()
    assert serve.rankings == []

    await serve.run_replicas()
    assert serve.rankings == [set()]
    assert answer.cancel()


async def test_a_call_that_finds_its_replica_drained_is_given_back_and_costs_no_loss():
    drained, call = (
        SimpleNamespace(_is_serving=False),
        Call(make_request(range(8)), "ingress", None),
    )
    assert isinstance(await Replica.generate(drained, call), WithdrawnError)
