"""A fleet of zero to two replicas: queues, growing and shrinking with a warm cache, and sleep."""

import pytest

from tests.support import fleet
from tests.support.cluster import wait_until
from tests.support.monitoring import scrape
from tests.support.streams import Stream, complete, new_prompt

pytestmark = pytest.mark.cluster

SLOTS = 8
QUEUE = 8
ENDLESS = 7000  # tokens
KEY, OTHER_KEY = "key-of-a", "key-of-b"


@pytest.fixture(scope="module")
def server(deployer, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"a:{KEY}\nb:{OTHER_KEY}\n")
    return deployer.deploy(
        device="cpu",
        min_replicas=0,
        max_replicas=2,
        upscale_delay_s=1,
        downscale_delay_s=4,
        target_ttft_s=1000,
        kv_cache_tokens=32768,
        max_num_seqs=SLOTS,
        max_queued_requests=QUEUE,
        queue_timeout_s=240,
        api_keys_file=str(keys),
        kv_store_dir=str(tmp_path_factory.mktemp("store")),
        kv_store_gb_per_day=0,  # so only a replica that leaves writes
    )


def endless(server, key=KEY):
    return Stream(server, key=key, prompt=new_prompt(10), max_tokens=ENDLESS)


def fill_slots(server, count):
    """Start streams one by one, each of which gets its first token."""
    streams = []
    for _ in range(count):
        streams.append(endless(server))
        streams[-1].read()
    return streams


def close(streams):
    for stream in streams:
        stream.close()


def test_load_adds_a_replica_and_calm_removes_it_without_losing_a_request_or_a_prefix(server):
    client, early_chat, late_chat = server.client(KEY), new_prompt(512), new_prompt(512)
    # The first replica would otherwise be on its way out already, for want of requests.
    wait_until(lambda: not fleet.state().replicas, "the fleet sleeps")
    (keeper,) = fill_slots(server, 1)
    first_name, _ = complete(client, early_chat)
    first = fleet.running()[first_name]
    load = fill_slots(server, SLOTS - 1)
    backlog = [endless(server) for _ in range(4)]

    wait_until(lambda: len(fleet.running()) == 2, "a second replica runs")
    (second,) = (replica for name, replica in fleet.running().items() if name != first_name)
    wait_until(lambda: second.on_engine(fleet.count_requests) == (2, 0), "it shares the backlog")
    # The first replica is full, and the second took its prefixes before it took traffic.
    assert second.get("transfers.blocks_received") >= 512 // 16
    assert complete(client, early_chat + new_prompt(8)) == (second.name, 512)
    assert complete(client, late_chat) == (second.name, 0)
    second.set("step_s", 1.0)
    draining = Stream(server, key=KEY, prompt=new_prompt(10), max_tokens=400)
    assert draining.replica == second.name

    close(load + backlog)
    wait_until(lambda: fleet.state().replicas[second.address] == "STOPPING", "it is removed")
    wait_until(lambda: first.get("transfers.blocks_received") >= 512 // 16, "it hands over")
    assert second.on_engine(fleet.count_requests) == (1, 0)  # while its stream goes on
    second.set("step_s", 0)
    assert draining.finish()[2]["completion_tokens"] == 400
    wait_until(lambda: len(fleet.state().replicas) == 1, "it has left")
    assert first.get("transfers.blocks_received") >= (512 + 400) // 16  # that answer too

    assert complete(client, late_chat + new_prompt(8)) == (first_name, 512)
    (ingress,) = fleet.running("Ingress").values()
    assert ingress.get("fleet.dispatcher.resumed_streams") == 0
    assert keeper.read()
    keeper.close()
    fleet.wait_until_clean()


def test_a_wait_for_a_slot_has_a_deadline(server):
    running = fill_slots(server, SLOTS)
    (replica,) = fleet.running().values()
    replica.set("engine._queue_timeout_s", 0.2)
    try:
        response = endless(server).response
    finally:
        replica.set("engine._queue_timeout_s", 240)
        close(running)
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    assert b"waited 0.2 s" in response.read()


def test_a_flood_gets_its_own_429s_and_silence_takes_the_fleet_to_zero(server):
    def refusals():
        return scrape(server).total("http_responses_total", status="429")

    running, earlier = fill_slots(server, SLOTS), refusals()
    (ingress,) = fleet.running("Ingress").values()
    waiting = [endless(server) for _ in range(QUEUE)]
    wait_until(lambda: ingress.count("fleet.dispatcher.queue") == QUEUE, "it is full")

    refusal = endless(server).response
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    # Another tenant gets in, at the cost of one of the flood's waiting requests.
    other = endless(server, OTHER_KEY)
    assert other.response.status == 200
    wait_until(lambda: refusals() == earlier + 2, "the flood has lost a slot")

    close([*running, *waiting, other])
    wait_until(lambda: not scrape(server).total("replicas"), "none is left, though scraped")
    assert ingress.count("fleet.dispatcher.queue") == 0


def test_health_and_scrapes_let_the_fleet_sleep_and_health_tells_when_it_cannot_wake(
    server, tiny_model
):
    wait_until(lambda: not fleet.state().replicas, "no replica is left")
    for _ in range(20):
        assert server.health()[0] == 200
        wait_until(lambda: scrape(server).total("ingress_up") == 1, "a scrape is whole")
    assert fleet.state().wanted == 0

    (tiny_model / fleet.REFUSAL_FILE).touch()
    try:
        request = Stream(server, key=KEY, prompt=new_prompt(10), max_tokens=5)
        wait_until(lambda: server.health()[0] == 503, "health reports the failure")
        assert "The test forbids it." in server.health()[1]
    finally:
        (tiny_model / fleet.REFUSAL_FILE).unlink()
    assert request.finish()[2]["completion_tokens"] == 5
    assert server.health()[0] == 200


def test_a_fleet_wakes_with_what_its_last_replica_stored_as_it_left(server):
    client, chat = server.client(KEY), new_prompt(513)
    left, cached = complete(client, chat)
    assert cached == 0
    wait_until(lambda: not fleet.state().replicas, "the fleet sleeps")
    keeper = endless(server)
    keeper.read()
    (replica,) = fleet.running().values()
    assert complete(client, chat) == (replica.name, 512) != (left, 512)
    assert replica.get("_store.loader.loaded_blocks") == 0  # it had them before any traffic
    keeper.close()
