"""Updates by `serve deploy` that change how replicas share one machine."""

import pytest
from ray import serve

from tests.support import fleet
from tests.support.cluster import PATIENCE_S, wait_until
from tests.support.monitoring import scrape
from tests.support.streams import Stream, new_prompt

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
        deployer.deploy(**TWO)
    return set(fleet.state().replicas)


def test_a_refused_config_leaves_the_old_replicas_serving_and_in_sight(deployer, two_replicas):
    deployer.submit(max_replica=2)
    wait_until(lambda: serve.status().applications[fleet.APP].status == "DEPLOY_FAILED", "it fails")
    wait_until(lambda: scrape(deployer).total("replica_up") == 2, "a scrape has both")
    assert Stream(deployer, prompt=new_prompt(10), max_tokens=2).finish()[1] == "length"


def test_an_update_keeps_the_size_of_a_fleet_that_may_sleep(deployer, two_replicas):
    deployer.submit(**MAY_SLEEP)
    wait_until(lambda: fleet.state().replicas.keys() - two_replicas, "a new replica starts")
    assert fleet.state().wanted == 2


def test_health_tells_why_a_fleet_that_may_sleep_cannot_wake(deployer):
    deployer.submit(**MAY_SLEEP | {"device": "cuda", "max_replicas": 1, "queue_timeout_s": 1})
    wait_until(lambda: "No node has a GPU" in deployer.health()[1], "health names the cause")
    assert deployer.health()[0] == 503

    deployer.submit(max_replica=2)
    wait_until(lambda: "Unknown setting 'max_replica'" in deployer.health()[1], "health names it")
