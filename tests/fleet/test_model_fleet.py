"""When an ingress hands a request to Serve, while a deploy replaces a model's replicas."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.support.engines import make_request
from tests.support.plans import plan_of
from warmkv.deployments.ingress.model_fleet import ModelFleet
from warmkv.deployments.messages import Profile
from warmkv.engine.scheduler.request import Adapter


class Handle:
    """Serve's, for a fleet of one version. It notes each call's ranking, and answers none."""

    app_name = "app"

    def __init__(self):
        self.rankings = []
        channel = SimpleNamespace(ping=None, address="ingress", notify=lambda *_: None)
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
    answers = [await serve.ask(Adapter("sql", "digest", 1, "sql", rank=16)), await serve.ask()]
    await serve.run_replicas(old=old_rank)
    assert serve.rankings == [{"old"}]

    await serve.run_replicas(old=old_rank, new=16)
    assert serve.rankings == [{"old"}, {"new"}]
    assert all(answer.cancel() for answer in answers)


async def test_a_version_without_replicas_is_called_only_to_wake_one():
    serve = Handle()
    await serve.run_replicas(has_other_replicas=True)
    answer = await serve.ask()
    assert serve.rankings == []

    await serve.run_replicas()
    assert serve.rankings == [set()]
    assert answer.cancel()
