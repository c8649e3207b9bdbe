"""Gathering a page from processes that may be starting, leaving or silent."""

import asyncio
from types import SimpleNamespace

import pytest

from warmkv.cli.status import Reading
from warmkv.deployments.messages import ChannelError
from warmkv.deployments.metrics.instruments import reading
from warmkv.deployments.metrics.scrape import Scraper
from warmkv.deployments.plan import Plan
from warmkv.deployments.ray_compat import DeploymentState
from warmkv.deployments.settings import ServerSettings

MODEL = 'a "model"\\\nwarmkv_replicas_max 9'


class Fleet:
    """Stands for the controller and for the side channel."""

    address = "app#Ingress#here"

    def __init__(self):
        self.replicas = {"old": "STOPPING", "mid": "RUNNING", "new": "STARTING"}
        self.silent, self.asked, self.unplaced_s = set(), [], {}
        settings = ServerSettings(served_model_name=MODEL, max_replicas=4)
        model = SimpleNamespace(name=MODEL, deployment="Engine", settings=settings)
        self.plan, self.others = Plan(settings=settings, models=(model,)), {}
        self.scraper = Scraper(lambda: self.plan, self, self.states)

    async def states(self):
        if "controller" in self.silent:
            raise ChannelError
        ingresses = {self.address: "RUNNING", "app#Ingress#there": "RUNNING"}
        engines = {f"app#Engine#{name}": state for name, state in self.replicas.items()}
        return {
            "Ingress": DeploymentState(2, ingresses, None),
            "Engine": DeploymentState(2, engines, None, self.unplaced_s),
            **self.others,
        }

    async def ask(self, address, question, timeout_s):
        _, deployment, name = address.split("#")
        self.asked.append(name)
        if name in self.silent:
            raise ChannelError
        return [reading(f"{deployment.lower()}_things_total", "Things.", 5)]

    async def scrape(self):
        return Reading((await self.scraper.scrape()).decode(), at=0)


@pytest.fixture
def fleet():
    return Fleet()


async def test_each_process_has_its_own_series_and_a_draining_replica_is_among_them(fleet):
    page = await fleet.scrape()
    assert page.values_of("replica", "engine_things_total") == ["old", "mid"]
    assert page.values_of("ingress", "ingress_things_total") == ["here", "there"]
    states = [page.total("replicas", state=it) for it in ("starting", "running", "stopping")]
    assert states == [1, 1, 1]


async def test_a_silent_process_is_named_and_shows_no_old_counts(fleet):
    await fleet.scrape()
    fleet.silent = {"old", "there"}
    page = await fleet.scrape()
    assert page.values_of("replica", "engine_things_total") == ["mid"]
    assert page.values_of("replica", "replica_up") == ["old", "mid"]
    assert (page.total("replica_up"), page.total("ingress_up")) == (1, 1)


async def test_a_replica_that_was_called_off_before_it_had_a_process_is_not_down(fleet):
    fleet.silent, fleet.unplaced_s = {"old"}, {"app#Engine#old": 200}
    assert (await fleet.scrape()).values_of("replica", "replica_up") == ["mid"]


async def test_without_the_controller_the_known_processes_still_answer(fleet):
    fleet.silent = {"controller"}
    assert (await fleet.scrape()).values_of("ingress", "ingress_things_total") == ["here"]
    fleet.silent = set()
    assert (await fleet.scrape()).total("controller_up") == 1
    fleet.silent = {"controller"}
    page = await fleet.scrape()
    assert (page.total("controller_up"), page.total("engine_things_total")) == (0, 10)


async def test_a_flood_of_scrapes_asks_each_process_once_even_if_the_first_caller_leaves(fleet):
    first, *others = (asyncio.create_task(fleet.scraper.scrape()) for _ in range(100))
    await asyncio.sleep(0)
    first.cancel()
    assert len(set(await asyncio.gather(*others))) == 1
    assert sorted(fleet.asked) == ["here", "mid", "old", "there"]


async def test_a_models_name_stays_text(fleet):
    page = await fleet.scrape()
    assert page.values_of("model", "model_info") == [MODEL]
    assert page.total("replicas_max") == 4


async def test_each_model_has_its_own_series_even_one_that_cannot_start(fleet):
    settings = ServerSettings(models=[{"model": it} for it in ("a", "b", "c")], max_replicas=4)
    models = [
        SimpleNamespace(name=name, deployment=deployment, settings=settings)
        for name, deployment in (("a", "Engine"), ("b", "Other"))
    ]
    fleet.plan = Plan(settings=settings, models=tuple(models), failures={"c": "No such model."})
    fleet.others = {"Other": DeploymentState(1, {"app#Other#old2": "RUNNING"}, "No memory.")}
    page = await fleet.scrape()
    assert page.values_of("model", "model_info") == ["a", "b", "c"]
    assert page.values_of("model", "replica_up") == ["a", "a", "b"]
    assert page.values_of("model", "other_things_total") == ["b"]
    assert page.values_of("cause", "model_failed") == ["", "No memory.", "No such model."]
    assert [page.total("model_failed", model=it) for it in "abc"] == [0, 1, 1]
    assert [page.total("replicas_wanted", model=it) for it in "abc"] == [2, 1, 0]
