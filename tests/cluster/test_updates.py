"""Updates by `serve deploy`: other settings, models and weights, on one machine."""

import shutil

import pytest
from ray import serve

from tests.support import fleet
from tests.support.cluster import PATIENCE_S, wait_until
from tests.support.models import retrained
from tests.support.monitoring import scrape
from tests.support.streams import Stream, complete, new_prompt

pytestmark = pytest.mark.cluster

SETTINGS = {"device": "cpu", "kv_cache_tokens": 2048, "queue_timeout_s": PATIENCE_S}
ONE, TWO = (SETTINGS | {"min_replicas": count} for count in (1, 2))
MAY_SLEEP = SETTINGS | {"min_replicas": 0, "max_replicas": 2, "downscale_delay_s": 3600}


def test_one_replica_gives_its_cores_to_two_even_if_it_gets_stuck_while_it_drains(deployer):
    server, request = deployer.deploy(**ONE), {"prompt": new_prompt(10), "max_tokens": 200}
    expected = Stream(server, **request).finish()
    (old,) = fleet.running().values()
    old.set("step_s", 2.0)
    stream = Stream(server, **request)
    stream.read()

    server.submit(**TWO)
    wait_until(lambda: fleet.state().replicas.get(old.address) == "STOPPING", "the old one drains")
    old.freeze()
    assert stream.finish() == expected
    wait_until(lambda: len(fleet.state().running) == 2, "both new replicas run")


@pytest.fixture
def two_replicas(deployer):
    if len(fleet.state().running) != 2:
        deployer.submit(**TWO)
        wait_until(lambda: len(fleet.state().running) == 2, "both run")
        wait_until(lambda: deployer.health()[0] == 200, "the server is healthy")
    return set(fleet.state().replicas)


def test_a_refused_config_leaves_the_old_replicas_serving_and_in_sight(deployer, two_replicas):
    deployer.submit(max_replica=2)
    wait_until(lambda: serve.status().applications[fleet.APP].status == "DEPLOY_FAILED", "it fails")
    wait_until(lambda: scrape(deployer).total("replica_up") == 2, "a scrape has both")
    assert Stream(deployer, prompt=new_prompt(10), max_tokens=2).finish()[1] == "length"


@pytest.fixture(scope="module")
def other(tiny_model, tmp_path_factory):
    folder = retrained(tiny_model, tmp_path_factory.mktemp("other") / "model")
    return {"model": str(folder), "served_model_name": "other", "min_replicas": 0}


def submit_several(deployer, other):
    models = [deployer.tiny | {"min_replicas": 2}, other, {"model": "./no/such/model"}]
    deployer.submit(**SETTINGS | {"queue_timeout_s": 200, "models": models})
    wait_until(lambda: "other" in [it.id for it in deployer.client().models.list()], "it is added")


def test_more_models_and_a_new_timeout_leave_the_first_model_and_its_cache_in_place(
    deployer, two_replicas, other
):
    wait_until(lambda: len(fleet.state("Ingress").replicas) == 1, "older ingresses have left")
    prompt, ingresses = new_prompt(65), fleet.running("Ingress").keys()
    complete(deployer.client(), prompt)
    submit_several(deployer, other)
    assert Stream(deployer, model="./no/such/model", prompt=prompt).response.status == 503
    assert not fleet.state("Engine-other").replicas
    woken = Stream(deployer, model="other", prompt=prompt, max_tokens=2)
    assert complete(deployer.client(), prompt)[1] == 64
    assert woken.finish()[2]["prompt_tokens_details"]["cached_tokens"] == 0
    assert woken.replica in fleet.running("Engine-other")

    assert (set(fleet.state().replicas), fleet.running("Ingress").keys()) == (
        two_replicas,
        ingresses,
    )
    assert [it.get("engine._queue_timeout_s") for it in fleet.running().values()] == [200, 200]
    page = scrape(deployer)
    assert page.values_of("model", "replica_up") == ["tiny", "tiny", "other"]
    assert page.total("model_failed") == page.total("model_failed", model="./no/such/model") == 1


def test_the_same_config_takes_up_new_weights_without_a_gap_and_with_none_of_the_old_kv(
    deployer, two_replicas, other, tiny_model
):
    def answer(model):
        stream = Stream(deployer, model=model, prompt=prompt, max_tokens=8)
        text, _, usage = stream.finish()
        return text, usage["prompt_tokens_details"]["cached_tokens"]

    if not fleet.running("Engine-other"):
        submit_several(deployer, other)
    prompt = new_prompt(65)
    (old, _), (new, _) = answer("other"), answer("tiny")
    assert old != new
    shutil.copy(tiny_model / "model.safetensors", other["model"])
    submit_several(deployer, other)
    wait_until(lambda: "STARTING" in fleet.state("Engine-other").replicas.values(), "one starts")
    answers = []
    wait_until(lambda: answers.append(answer("other")) or answers[-1][0] != old, "it changes")
    assert (set(answers[:-1]), answers[-1]) == ({(old, 64)}, (new, 0))
    assert set(fleet.state().replicas) == two_replicas


def test_an_update_keeps_the_size_of_a_fleet_that_may_sleep(deployer, two_replicas):
    deployer.submit(**MAY_SLEEP, eviction="lru")
    wait_until(lambda: fleet.state().replicas.keys() - two_replicas, "a new replica starts")
    assert fleet.state().wanted == 2


def test_health_tells_why_a_fleet_that_may_sleep_cannot_wake(deployer):
    deployer.submit(**MAY_SLEEP | {"device": "cuda", "max_replicas": 1, "queue_timeout_s": 1})
    wait_until(lambda: "No node has a GPU" in deployer.health()[1], "health names the cause")
    assert deployer.health()[0] == 503

    deployer.submit(max_replica=2)
    wait_until(lambda: "Unknown setting 'max_replica'" in deployer.health()[1], "health names it")
