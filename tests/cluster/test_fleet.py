"""Two ingresses and two replicas on two nodes: routing, disconnects, failures and updates."""

import asyncio
import contextlib
import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import ray
from transformers import AutoModelForCausalLM

from tests.support import fleet
from tests.support.adapters import save_adapter
from tests.support.cluster import OPERATORS_KEY, wait_until
from tests.support.models import retrained
from tests.support.monitoring import scrape
from tests.support.streams import Stream, complete, new_prompt
from warmkv.deployments.ray_compat import replica_name
from warmkv.deployments.side_channel import SideChannel
from warmkv.engine.kv.namespace import cache_namespace
from warmkv.engine.kv.token_chain import TokenChain

pytestmark = pytest.mark.cluster

SLOTS = 4
ON_CPUS = {
    "device": "cpu",
    "min_replicas": 2,
    "max_replicas": 2,
    "ingress_replicas": 2,
    "kv_cache_tokens": 32768,
    "max_num_seqs": SLOTS,
    "queue_timeout_s": 240,
}
ON_GPUS = {"min_replicas": 2, "kv_cache_tokens": 2048, "max_num_batched_tokens": 384}
ENDLESS = 6000  # tokens


@pytest.fixture(scope="module")
def nodes():
    return [{"num_cpus": 2, "num_gpus": 2}, {"num_cpus": 2, "num_gpus": 0}]


@pytest.fixture(scope="module")
def lora_dir(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("adapters")
    save_adapter(folder / "tuned", AutoModelForCausalLM.from_pretrained(tiny_model).float())
    return str(folder)


@pytest.fixture(scope="module")
def new_weights(tmp_path_factory, tiny_model):
    return retrained(tiny_model, tmp_path_factory.mktemp("retrained") / "model")


@pytest.fixture
def server(deployer, lora_dir):
    deployer.deploy(**ON_CPUS, lora_dir=lora_dir)
    wait_until(lambda: known_replicas() == [set(fleet.state().running)] * 2, "routers catch up")
    wait_until(lambda: len(fleet.running()) == 2, "both replicas run")
    return deployer


def ingresses():
    return fleet.running("Ingress").values()


def known_replicas():
    return [set(ingress.get("fleet.placer.profiles")) for ingress in ingresses()]


def resumed_streams():
    return sum(ingress.get("fleet.dispatcher.resumed_streams") for ingress in ingresses())


def requests_in_replicas():
    return sum(sum(it.on_engine(fleet.count_requests)) for it in fleet.running().values())


def holders_known_to_all(prompt):
    """The replicas that every ingress's reports show to hold all of `prompt`."""
    hashes = TokenChain(prompt, 16, cache_namespace("", None)).hashes
    return set.intersection(
        *(
            {
                replica_name(address)
                for address, report in ingress.get("fleet.placer._reports").items()
                if report and report.summary.match(hashes) == len(hashes) and report.rates
            }
            for ingress in ingresses()
        )
    )


def test_cpu_replicas_divide_the_nodes_between_them(server):
    assert len({replica.place()["node"] for replica in fleet.running().values()}) == 2


def test_chats_with_one_system_prompt_return_to_their_replicas_through_either_ingress(server):
    client, system = server.client(), new_prompt(48)
    chats = [system + new_prompt(464) for _ in range(8)]
    homes = [complete(client, chat)[0] for chat in chats]
    assert len(set(homes)) == 2
    for chat, home in zip(chats, homes, strict=True):
        wait_until(lambda chat=chat: holders_known_to_all(chat), "the reports arrive")
        assert complete(client, chat + new_prompt(20)) == (home, 512)


def test_a_burst_on_a_new_prefix_is_not_scattered_for_want_of_reports(server):
    prefix = new_prompt(2048)
    raw = server.client().completions.create(
        model="tiny", prompt=[prefix + new_prompt(8) for _ in range(SLOTS)], max_tokens=1
    )
    assert raw.usage.prompt_tokens_details.cached_tokens == 2048 * (SLOTS - 1)
    assert len(wait_until(lambda: holders_known_to_all(prefix), "the reports arrive")) == 1


def test_a_hot_prefix_spreads_by_transfer_and_the_answers_stay_the_same(server):
    prefix = new_prompt(1024)
    request = {"prompt": [*prefix, 7], "max_tokens": 60}
    first = Stream(server, **request)
    home, (text, _, _) = first.replica, first.finish()
    wait_until(lambda: holders_known_to_all(prefix), "the reports arrive")
    (other,) = (replica for name, replica in fleet.running().items() if name != home)
    received = other.get("transfers.blocks_received")

    streams = [Stream(server, **request) for _ in range(10 * SLOTS)]
    shares = Counter(stream.replica for stream in streams)
    answers = [stream.finish() for stream in streams]

    assert shares[other.name] >= len(streams) / 4
    assert other.get("transfers.blocks_received") - received == 1024 // 16
    assert {answer for answer, _, _ in answers} == {text}
    assert {usage["prompt_tokens_details"]["cached_tokens"] for *_, usage in answers} == {1024}
    fleet.wait_until_clean()


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_ends_the_work_whether_it_waits_prefills_or_decodes(server, stream):
    def start(prompt_length, n):
        prompt = new_prompt(prompt_length)
        return Stream(server, prompt=prompt, max_tokens=ENDLESS, n=n, stream=stream)

    requests = [start(10, n=3), start(2000, n=1), start(10, n=3), start(10, n=3), start(10, n=3)]
    wait_until(lambda: requests_in_replicas() == 13, "five of them have to wait")
    for request in requests:
        request.close()
    fleet.wait_until_clean()


def test_a_message_outlives_the_cancelled_request_that_sent_it(server, tmp_path):
    """It may carry other streams' tokens."""

    @ray.remote(num_cpus=0)
    class Sender:
        async def request(self, address):
            self.sending = asyncio.create_task(SideChannel.ping(address))
            await asyncio.Event().wait()

        async def has_begun(self):
            return hasattr(self, "sending")

        async def result(self):
            await self.sending
            return "delivered"

    sender, (ingress, _) = Sender.remote(), ingresses()
    assert not ray.get(sender.has_begun.remote())
    with ingress.blocked(tmp_path):
        request = sender.request.remote(ingress.address)
        wait_until(lambda: ray.get(sender.has_begun.remote()), "the message is on its way")
        ray.cancel(request)
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(request)
    assert ray.get(sender.result.remote()) == "delivered"


def test_a_call_is_no_generator_whose_end_would_block_the_replica_if_its_ingress_died(server):
    stream = Stream(server, prompt=new_prompt(10), max_tokens=ENDLESS)
    calls = fleet.running()[stream.replica].coroutines()
    stream.close()
    assert "handle_request" in calls
    assert "handle_request_with_rejection" not in calls
    fleet.wait_until_clean()


def test_a_prompt_of_many_megabytes_is_refused_while_a_stream_goes_on(server):
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as holds:
        for ingress in ingresses():
            holds.enter_context(ingress.holding_long_texts())
        refused = pool.submit(complete, server.client(), "many words " * 700_000)
        (busy,) = wait_until(lambda: [it for it in ingresses() if it.holds_a_text()], "it is held")

        # The proxy prefers the idle ingress, until that has streams of its own.
        streams = []
        while not busy.count("fleet.dispatcher._attempts"):
            assert len(streams) < 2 * SLOTS, "no stream reaches the busy ingress"
            streams.append(Stream(server, prompt=new_prompt(10), max_tokens=150))
            streams[-1].read()
        assert {stream.finish()[2]["completion_tokens"] for stream in streams} == {150}
        assert not refused.done()
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        refused.result()


def swap(server, folder):
    url, body = f"{server.url}/update_weights", {"weights": str(folder)}
    return server.client(OPERATORS_KEY).post(url, body=body, cast_to=object)


def test_requests_for_an_adapter_go_to_the_replica_that_has_it(server):
    def ask():
        stream = Stream(server, model="tuned", prompt=new_prompt(10), max_tokens=1)
        stream.finish()
        return stream.replica

    def slots():
        views = [ingress.get("fleet.placer._reports") for ingress in ingresses()]
        return [report.adapters for view in views for report in view.values() if report]

    first = ask()
    wait_until(
        lambda: len(slots()) == 4 and sum(bool(it.digests) for it in slots()) == 2,
        "both ingresses know",
    )
    assert {ask() for _ in range(4)} == {first}
    page = scrape(server)
    assert (page.total("adapter_requests_total"), page.total("adapter_loads_total")) == (5, 1)


def test_a_swap_lets_streams_end_and_reaches_every_replica_and_ingress(server, new_weights):
    request = {"prompt": new_prompt(10), "max_tokens": 40}
    expected = (before := Stream(server, **request)).finish()
    streams = [Stream(server, **request) for _ in range(4)]
    for stream in streams:
        stream.read()
    swapped = swap(server, new_weights)
    assert (swapped["replicas"], swapped["ended_choices"]) == (2, 0)
    assert [stream.finish() for stream in streams] == [expected] * 4
    assert {stream.fingerprint for stream in streams} == {before.fingerprint}

    def is_known_to_all():
        stream = Stream(server, prompt=new_prompt(10), max_tokens=1)
        stream.finish()
        assert stream.fingerprint == swapped["system_fingerprint"] != before.fingerprint
        return all(ingress.get("fleet.swaps.version") for ingress in ingresses())

    wait_until(is_known_to_all, "both ingresses have served")
    assert Stream(server, **request).finish()[0] != expected[0]
    page = scrape(server)
    assert page.total("weights_info", system_fingerprint=swapped["system_fingerprint"]) == 2


def test_a_frozen_replicas_stream_ends_elsewhere_before_serve_has_noticed(server):
    request = {"prompt": new_prompt(10), "max_tokens": 80}
    expected, resumed = Stream(server, **request).finish(), resumed_streams()
    pids = {name: replica.place()["pid"] for name, replica in fleet.running().items()}
    stream = Stream(server, **request)
    os.kill(pid := pids[stream.replica], signal.SIGSTOP)
    try:
        assert stream.finish() == expected
        assert resumed_streams() - resumed == 1
        assert stream.replica in fleet.running()
    finally:
        os.kill(pid, signal.SIGCONT)
    fleet.wait_until_clean()


def test_killing_a_replica_changes_no_text_and_no_usage(server, new_weights):
    """The replacements must also find the swapped weights and the adapter."""
    swap(server, new_weights)
    words = {"type": "array", "items": {"enum": list("abcdefgh")}, "minItems": 40, "maxItems": 40}
    schema = {"type": "json_schema", "json_schema": {"name": "words", "schema": words}}
    plain = {"prompt": new_prompt(40), "max_tokens": 80, "presence_penalty": 1}
    text = Stream(server, **plain, cache_salt="warm-up").finish()[0]
    # It begins early in the answer and ends late, so it is half matched at the kill.
    stop, almost = text[20:-20], text[20:-20] + "\0"
    requests = [
        plain,
        plain | {"stop": [stop]},
        plain | {"stop": [almost]},
        {
            "path": "/v1/chat/completions",
            "messages": [{"role": "user", "content": "List some words."}],
            "response_format": schema,
            "ignore_eos": False,
        },
        plain | {"model": "tuned"},
    ]

    def start(run):
        return [
            Stream(server, **request, cache_salt=f"{run}-{number}")
            for number, request in enumerate(requests)
        ]

    undisturbed = [stream.finish() for stream in start("undisturbed")]
    assert [reason for _, reason, _ in undisturbed] == ["length", "stop"] * 2 + ["length"]
    assert undisturbed[4][0] != undisturbed[0][0]
    assert len(json.loads(undisturbed[3][0])) == 40

    # Both replicas die, so the streams also have to wait for a replacement.
    victims, resumed = fleet.running(), resumed_streams()
    pids = [victim.place()["pid"] for victim in victims.values()]
    for victim in victims.values():
        victim.set("step_s", 0.2)
    streams = start("disturbed")
    while len(streams[0].text) < len(text) / 3:
        streams[0].read()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither takes the other's streams
        for pid in pids:
            os.kill(pid, number)

    assert [stream.finish() for stream in streams] == undisturbed
    assert resumed_streams() - resumed == len(streams)
    dead = {victim.address for victim in victims.values()}
    wait_until(lambda: not dead & set.union(*known_replicas()), "the routers forget them")
    fleet.wait_until_clean()


def test_a_failed_audit_or_a_stuck_step_loop_gets_a_replica_replaced_under_its_streams(server):
    request = {"prompt": new_prompt(10), "max_tokens": 60}
    expected = Stream(server, **request).finish()
    leaking, stuck = faulty = list(fleet.running().values())
    for replica in faulty:
        replica.set("step_s", 0.5)
    streams = {}
    while len(streams) < 2:
        stream = Stream(server, **request)
        streams.setdefault(stream.replica, []).append(stream)
    leaking.on_engine(fleet.leak_a_block)
    stuck.freeze()

    for stream in streams[leaking.name] + streams[stuck.name]:
        assert stream.finish() == expected
    gone = {replica.address for replica in faulty}
    wait_until(lambda: not gone & fleet.state().replicas.keys(), "both are replaced")


def test_a_config_update_loses_no_stream_and_no_new_request(server):
    request = {"prompt": new_prompt(10), "max_tokens": 200}
    expected = Stream(server, **request).finish()
    old = fleet.running()
    for replica in old.values():
        replica.set("step_s", 0.05)
    streams = [Stream(server, **request) for _ in range(4)]
    assert {stream.replica for stream in streams} <= old.keys()

    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(server.deploy, **ON_GPUS)
        while not update.done():
            complete(server.client(), new_prompt(10), max_tokens=20)
        update.result()
    assert [stream.finish() for stream in streams] == [expected] * 4
    assert complete(server.client(), new_prompt(10))[0] not in old


def test_replicas_take_one_gpu_each_where_there_are_gpus(deployer):
    deployer.deploy(**ON_GPUS)
    assert sorted(replica.place()["gpus"] for replica in fleet.running().values()) == ["0", "1"]


def test_a_stored_response_and_a_reset_reach_across_ingresses_and_replicas(server):
    client = server.client()

    def ask(**fields):
        return client.responses.create(model="tiny", input="Go on.", max_output_tokens=20, **fields)

    def found_by_each():
        return [it.get("responses.events")["found"] for it in ingresses()]

    first = ask()
    wait_until(
        lambda: ask(previous_response_id=first.id) and all(found_by_each()), "both have read"
    )
    assert client.responses.retrieve(first.id) == first
    url = f"{server.url}/reset_prefix_cache"
    wait_until(lambda: client.post(url, cast_to=object)["success"], "nothing is in use")
    assert ask(previous_response_id=first.id).usage.input_tokens_details.cached_tokens == 0
