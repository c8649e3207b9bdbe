"""Config updates that change how replicas share one machine."""

import pytest

from tests.support import fleet
from tests.support.cluster import PATIENCE_S, wait_until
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
    wait_until(lambda: fleet.state().replicas[old.address] == "STOPPING", "the old one drains")
    old.freeze()
    assert stream.finish() == expected
    wait_until(lambda: len(fleet.state().running) == 2, "both new replicas run")


def test_an_update_keeps_the_size_of_a_fleet_that_may_sleep(deployer):
    deployer.deploy(**TWO)
    old = set(fleet.state().replicas)
    deployer.submit(**MAY_SLEEP)
    wait_until(lambda: fleet.state().replicas.keys() - old, "a new replica starts")
    assert fleet.state().wanted == 2


def test_health_tells_when_no_node_has_room_though_the_fleet_may_sleep(deployer):
    deployer.submit(**MAY_SLEEP | {"device": "cuda", "max_replicas": 1, "queue_timeout_s": 1})
    wait_until(lambda: "No node has a GPU" in deployer.health()[1], "health names the cause")
    assert deployer.health()[0] == 503
