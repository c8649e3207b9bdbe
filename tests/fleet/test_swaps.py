"""A swap of weights in a fleet: real engines behind two APIs, with no Ray between them."""

import asyncio
import contextlib
import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import openai
import pytest

from tests.support.api import DEADLINE_S, serve_api, wait_until
from tests.support.chat_model import save_chat_model
from tests.support.engines import assert_clean
from tests.support.models import edit_config, edit_tensors, retrained
from warmkv.deployments.api.contract import Delivery
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.operators import KEY_VARIABLE, OperatorKey
from warmkv.deployments.api.settings import PLAIN_KEYS_VARIABLE, ApiSettings
from warmkv.deployments.ingress import swaps
from warmkv.deployments.messages import ChannelError, FollowSwap, StageWeights
from warmkv.deployments.replica.swaps import Swapper
from warmkv.engine.errors import EngineFailedError, StartupError, WeightsChangedError
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.frontend.system_fingerprint import system_fingerprint
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.models.config import find_successor, read_spec
from warmkv.engine.scheduler.request import TokenLimits
from warmkv.engine.startup import load_engine

KEY, OPERATORS_KEY = "key-of-alice", "the-key-of-an-operator"
PROMPT = list(range(10, 60))
ASKED = {"max_tokens": 6, "seed": 1, "logprobs": 1, "extra_body": {"ignore_eos": True}}


class Replica:
    """Its steps wait for `may_step`."""

    def __init__(self, fleet):
        loaded = load_engine(fleet.settings, fleet.spec)
        self.may_step, self.handlers = threading.Semaphore(10**9), {}
        self.on, self.kv = self.handlers.__setitem__, loaded.engine.kv
        schedule = loaded.engine.scheduler.schedule

        def schedule_when_allowed():
            if self.may_step.acquire(timeout=0.002):
                return schedule()
            return []

        loaded.engine.scheduler.schedule = schedule_when_allowed
        self.engine = AsyncEngine(loaded.engine, None, first_weights=loaded.weights.first_version)
        self.swapper = Swapper(loaded.weights, self.engine, fleet, self)


class Fleet:
    """Also the record and the side channel. Choices go to the replicas in turn."""

    def __init__(self, settings):
        self.settings, self.spec = settings, read_spec(settings)
        self.loop, self.recorded, self.turns = asyncio.get_running_loop(), None, itertools.count()
        self.replicas = {name: Replica(self) for name in "ab"}
        self.swaps, self.other_ingress = self._ingress(), self._ingress()

    def _ingress(self):
        async def all_replicas():
            return self.replicas

        find = partial(find_successor, self.spec, max_length=None)
        return swaps.FleetSwaps(self, self, find, lambda: self.replicas, all_replicas)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(DEADLINE_S)

    async def start(self, name):
        replica = Replica(self)
        try:
            await replica.swapper.follow()
        except EngineFailedError:
            replica.engine.loop.close()
            raise
        self.replicas[name] = replica

    async def read(self):
        return self.recorded

    async def write(self, swap):
        self.recorded = swap

    async def ask(self, address, question, timeout_s=None):
        return await self.replicas[address].handlers[type(question)](question)

    def notify(self, address, question):
        self.notice = asyncio.create_task(self.ask(address, question))

    def refusal(self, tenant, *, ahead):
        return None

    async def stream(self, request):
        name = sorted(self.replicas)[next(self.turns) % len(self.replicas)]
        replica = self.replicas[name]
        try:
            await replica.swapper.admit(request)
            async with contextlib.aclosing(replica.engine.stream(request)) as stream:
                async for updates in stream:
                    yield Delivery(name, updates)
        except WeightsChangedError:
            raise await self.swaps.explain_refusal(request) from None

    def allow_steps(self, count):
        for replica in self.replicas.values():
            replica.may_step = threading.Semaphore(count)

    def count(self, what):
        loops = [replica.engine.loop for replica in self.replicas.values()]
        return sum(it.call(lambda engine: len(what(engine.scheduler))).result() for it in loops)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    old = save_chat_model(tmp_path_factory.mktemp("old"))
    return old, retrained(old, tmp_path_factory.mktemp("new") / "model")


@contextlib.contextmanager
def serving(folder):
    sizes = {"kv_cache_tokens": 1024, "max_num_batched_tokens": 64, "max_num_seqs": 1}
    settings = ApiSettings(model=str(folder), served_model_name="tiny", device="cpu", **sizes)
    settings = replace(settings, threads=1, enable_speculation=False)
    spec = read_spec(settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEY_VARIABLE, OPERATORS_KEY)
        patch.setenv(PLAIN_KEYS_VARIABLE, KEY)
        patch.setattr("warmkv.engine.frontend.step_loop.audit_progress", lambda *_: None)
        patch.setattr("warmkv.engine.frontend.step_loop.AUDIT_PERIOD_S", 0.01)
        limits = TokenLimits(spec.vocab_size, 1024)
        with serve_api(settings, spec, limits, partial(Fleet, settings), key=KEY) as api:
            api.swap = lambda weights, key=OPERATORS_KEY, **fields: api.post(
                "/update_weights", {"weights": str(weights), **fields}, key=key
            )
            yield api
            api.fleet.allow_steps(10**9)
            wait_until(lambda: not api.fleet.count(lambda it: it.sequences))
            for replica in api.fleet.replicas.values():
                replica.engine.loop.call(assert_clean).result()
                replica.engine.loop.close()


@pytest.fixture
def api(folders, tmp_path):
    with serving(shutil.copytree(folders[0], tmp_path / "served")) as api:
        yield api


def answer(api, **fields):
    response = api.complete(PROMPT, **ASKED | fields)
    return response.system_fingerprint, [it.logprobs.token_logprobs for it in response.choices]


def join(chunks):
    chunks = list(chunks)
    [fingerprint] = {chunk.system_fingerprint for chunk in chunks}
    return fingerprint, [[it for c in chunks for it in c.choices[0].logprobs.token_logprobs]]


@pytest.fixture(scope="module")
def answers(folders):
    """Of fleets that started with each folder."""
    found = []
    for folder in folders:
        with serving(folder) as api:
            found.append(answer(api))
        assert found[-1][0] == system_fingerprint(Checkpoint.find(str(folder)).weights_version())
    assert found[0][1] != found[1][1]
    return found


def test_every_replica_answers_with_the_new_weights_and_caches_them(api, folders, answers):
    scored = answer(api, echo=True, n=2)
    swapped = {"model": "tiny", "system_fingerprint": answers[1][0], "replicas": 2}
    assert api.swap(folders[1]) == (200, swapped | {"ended_choices": 0})
    assert not any(it.kv.hashes or it.swapper._staged for it in api.fleet.replicas.values())
    assert [answer(api), answer(api)] == [answers[1]] * 2
    assert answer(api, echo=True, n=2)[1][0][1:9] != scored[1][0][1:9]
    assert api.swap(folders[1])[0] == 200
    assert api.complete(PROMPT, **ASKED).usage.prompt_tokens_details.cached_tokens == 48
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    assert api.fetch("/v1/messages", body)[1]["x-warmkv-system-fingerprint"] == answers[1][0]
    assert api.swap(folders[0])[0] == 200
    assert answer(api, echo=True, n=2) == scored


def test_started_answers_end_on_the_old_weights_and_waiting_ones_get_the_new(api, folders, answers):
    fleet = api.fleet
    fleet.allow_steps(2)
    started = [api.complete(PROMPT, stream=True, **ASKED) for _ in fleet.replicas]
    with ThreadPoolExecutor(3) as pool:
        queued = pool.submit(answer, api)
        wait_until(lambda: fleet.count(lambda it: it.waiting) == 1)
        swap = pool.submit(api.swap, folders[1], drain_s=DEADLINE_S)
        wait_until(lambda: fleet.count(lambda it: it.waiting) == 0)
        later = pool.submit(answer, api)
        assert api.swap(folders[1])[0] == 409
        assert not any([swap.done(), queued.done()])
        fleet.allow_steps(10**9)
    assert list(map(join, started)) == [answers[0]] * 2
    assert [queued.result(), later.result()] == [answers[1]] * 2
    assert swap.result()[1]["ended_choices"] == 0


def test_past_the_drain_a_stream_fails_and_a_whole_answer_starts_again(api, folders, answers):
    api.fleet.allow_steps(2)
    stream = api.complete(PROMPT, stream=True, **ASKED)
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(answer, api)
        wait_until(lambda: api.fleet.count(lambda it: it.running) == 2)
        assert api.swap(folders[1], drain_s=0.01)[1]["ended_choices"] == 2
        api.fleet.allow_steps(10**9)
    assert whole.result() == answers[1]
    with pytest.raises(openai.APIError, match="weights were replaced"):
        list(stream)


def test_an_ingress_and_replicas_that_nobody_told_follow_the_record(api, folders, answers):
    fleet, checkpoint = api.fleet, Checkpoint.find(str(folders[1]))
    fleet.run(fleet.other_ingress.swap(str(folders[1]), None, 0))
    assert answer(api) == answers[1]
    fleet.run(fleet.other_ingress.swap(str(folders[0]), None, 0))
    # As if the ingress had died between the record and its messages, and this one had read it.
    fleet.swaps.version = checkpoint.weights_version()
    fleet.recorded = fleet.recorded._replace(checkpoint=checkpoint, version=fleet.swaps.version)
    assert [answer(api), answer(api)] == [answers[1]] * 2


def test_a_later_replica_has_the_swapped_weights_or_does_not_start(api, folders, answers, tmp_path):
    fleet, saved = api.fleet, shutil.copytree(folders[1], tmp_path / "latest")
    for name in "ab":
        fleet.replicas.pop(name).engine.loop.close()
    assert api.swap(saved)[1]["replicas"] == 0
    fleet.run(fleet.start("c"))
    assert answer(api) == answers[1]
    shutil.copytree(folders[0], saved, dirs_exist_ok=True)
    with pytest.raises(EngineFailedError, match="has changed since"):
        fleet.run(fleet.start("d"))


def test_a_folder_that_is_overwritten_mixes_no_answer_and_is_swapped_in(api, folders, answers):
    fleet = api.fleet
    shutil.copytree(folders[1], fleet.settings.model, dirs_exist_ok=True)
    fleet.replicas.pop("b").engine.loop.close()
    fleet.run(fleet.start("b"))
    assert [answer(api), answer(api)] == answers
    scored = answer(api, echo=True)
    assert scored[0] == answers[0][0]
    for fields in ({"echo": True}, {"n": 2}):  # cached scores, and choices on both replicas
        with pytest.raises(openai.InternalServerError, match="weights were replaced"):
            answer(api, **fields)
    assert api.swap(fleet.settings.model)[0] == 200
    assert [answer(api), answer(api)] == [answers[1]] * 2


def test_a_swap_that_is_refused_changes_nothing(api, folders, answers, tmp_path):
    fleet, broken = api.fleet, shutil.copytree(folders[1], tmp_path / "broken")

    def refusal(*arguments, **fields):
        status, body = api.swap(*arguments, **fields)
        return status, body["error"]["message"]

    for key in (KEY, "", OPERATORS_KEY[:-1], "é"):
        assert refusal(folders[1], key=key)[0] == 403
    assert api.post("/tokenize", {"prompt": "a"}, key=OPERATORS_KEY)[0] == 401
    assert refusal(folders[1], model="other")[0] == 404
    assert "drain" in refusal(folders[1], drain=1)[1]
    assert "is a file" in refusal(broken / "config.json")[1]
    edit_tensors(broken, lambda it: it["model.norm.weight"].fill_(float("nan")))
    assert "NaN" in refusal(broken)[1]
    edit_config(broken, num_hidden_layers=3)
    assert refusal(broken) == (
        400,
        f"The config of {str(broken)!r} differs from the loaded one in: layers.",
    )
    # On another node, the same path holds something else.
    stage = fleet.replicas["b"].handlers[StageWeights]
    other = StageWeights(Checkpoint.find(str(folders[0])))
    fleet.replicas["b"].handlers[StageWeights] = lambda _: stage(other)
    assert "different weights" in refusal(folders[1])[1]
    wait_until(lambda: not any(it.swapper._staged for it in fleet.replicas.values()))
    assert (fleet.recorded, answer(api), answer(api)) == (None, answers[0], answers[0])


@pytest.mark.parametrize("error", [None, ChannelError("It is gone.")], ids=["hangs", "fails"])
def test_a_replica_that_is_lost_meanwhile_holds_up_no_swap(api, folders, monkeypatch, error):
    monkeypatch.setattr(swaps, "DEPARTURE_POLL_S", 0.01)

    async def die(_):
        api.fleet.replicas.pop("b").engine.loop.close()
        if error:
            raise error
        await asyncio.Event().wait()

    api.fleet.replicas["b"].handlers[StageWeights] = die
    assert api.swap(folders[1])[1]["replicas"] == 1


def test_a_swap_that_no_replica_survives_is_no_success(api, folders, monkeypatch):
    async def die(name, _):
        api.fleet.replicas.pop(name).engine.loop.close()
        raise ChannelError("It is gone.")

    monkeypatch.setattr(swaps, "DEPARTURE_POLL_S", 0.01)
    for name, replica in api.fleet.replicas.items():
        replica.handlers[FollowSwap] = partial(die, name)
    status, body = api.swap(folders[1])
    assert (status, "every replica was lost" in body["error"]["message"]) == (503, True)


@pytest.mark.parametrize(
    ("failures", "status", "text"),
    [
        ({"b": 1}, 200, "'replicas': 2"),
        ({"b": swaps.MAX_ASKS}, 503, "1 of the replicas have not confirmed"),
        ({"a": swaps.MAX_ASKS, "b": swaps.MAX_ASKS}, 503, "2 of the replicas have not confirmed"),
    ],
)
def test_a_swap_is_a_success_only_once_every_running_replica_has_it(
    api, folders, monkeypatch, failures, status, text
):
    async def fail_at_first(follow, errors, question):
        if error := next(errors, None):
            raise error
        return await follow(question)

    monkeypatch.setattr(swaps, "DEPARTURE_POLL_S", 0.001)
    for name, count in failures.items():
        handlers, errors = (
            api.fleet.replicas[name].handlers,
            itertools.repeat(ChannelError(), count),
        )
        handlers[FollowSwap] = partial(fail_at_first, handlers[FollowSwap], errors)
    answer = api.swap(folders[1])
    assert (answer[0], text in str(answer[1])) == (status, True)
    assert api.fleet.recorded


def test_an_operators_key_is_long_and_no_tenants(monkeypatch):
    monkeypatch.setenv(PLAIN_KEYS_VARIABLE, OPERATORS_KEY)
    for key, message in (("short", "16 or more"), (OPERATORS_KEY, "also a tenant's")):
        monkeypatch.setenv(KEY_VARIABLE, key)
        with pytest.raises(StartupError, match=message):
            OperatorKey(ApiKeys.load(ApiSettings()))
