"""An ingress's admission queue, retries and choice of replica, with the test as the replicas."""

import asyncio
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.engines import make_request
from warmkv.deployments.api.contract import UnavailableError
from warmkv.deployments.ingress.attempt import Acceptance, Attempt
from warmkv.deployments.ingress.dispatcher import MAX_LOST_REPLICAS, Dispatcher
from warmkv.deployments.ingress.placer import Placer
from warmkv.deployments.ingress.watchdog import PATIENCE_TICKS, SILENT_TICKS, TICK_S
from warmkv.deployments.messages import Call, Profile, Tokens
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.errors import EngineFailedError, OverloadedError, RequestError, WithdrawnError
from warmkv.engine.kv.reuse import NO_DENSITIES, Outlook
from warmkv.engine.kv.token_chain import NEVER_SEEN
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.scheduler.request import Update

SPEC = SimpleNamespace(
    checkpoint=Checkpoint("model", "a"), vocab_size=100, context_limit=4096, end_tokens=frozenset()
)
PROFILE = Profile(SimpleNamespace(model=SPEC), max_model_len=4096, kv_bytes_per_token=1000)


class Fleet:
    def __init__(self, replicas="abcde", **settings):
        settings = ServerSettings(block_size=16, **settings)
        self.growth, self.departures = [], []
        self.placer = Placer(settings, SPEC, self.growth.append, self.departures.append)
        self.placer.update(dict.fromkeys(replicas, (PROFILE, None)))
        self.dispatcher = Dispatcher(settings, self.placer, self._generate, self._ping, "ingress")
        self._attempts = asyncio.Queue()
        self.pings, self._thaws = [], {}

    async def _ping(self, replica):
        self.pings.append(replica)
        if replica in self._thaws:
            await self._thaws[replica].wait()

    def freeze(self, replica):
        """Returns the function that thaws it."""
        return self._thaws.setdefault(replica, asyncio.Event()).set

    async def tick(self, times):
        for _ in range(times):
            self.dispatcher.watch()
            await asyncio.sleep(0)

    async def _generate(self, call):
        outcome = asyncio.Future()
        if ranked := self.placer.rank(call, self.placer.profiles.keys()):
            call.acceptance = Acceptance(ranked[0], outcome.cancel)
            self._attempts.put_nowait((call, outcome))
        return await outcome

    def start(self, prompt=range(64), **options):
        async def collect():
            return [it async for _, updates in self.dispatcher.stream(request) for it in updates]

        request = make_request(prompt, **options)
        return asyncio.create_task(collect())

    async def attempt(self):
        return await asyncio.wait_for(self._attempts.get(), 30)

    def send(self, call, token, cached=0, finish=None):
        update = Update(call.request.id, cached, token, finish_reason=finish)
        self.dispatcher.receive_tokens(Tokens(call.acceptance.replica, [[update]]))


async def test_a_resumed_stream_goes_on_elsewhere_and_ignores_the_lost_replica_s_late_tokens():
    fleet = Fleet()
    answer = fleet.start()
    first, outcome = await fleet.attempt()
    fleet.send(first, 1, cached=16)
    outcome.set_exception(ConnectionError())
    second, _ = await fleet.attempt()
    fleet.send(first, 99)
    fleet.send(second, 2, cached=48, finish="stop")

    assert second.acceptance.replica != first.acceptance.replica
    assert (second.request.prompt, second.request.output) == (first.request.prompt, (1,))
    assert [(it.token, it.cached_tokens) for it in await answer] == [(1, 16), (2, 16)]


@pytest.mark.parametrize(
    ("caching", "options", "replicas"),
    [(True, {}, 1), (True, {"prompt_logprobs": 0}, 2), (False, {}, 2)],
)
async def test_requests_that_can_have_no_hit_neither_follow_nor_pull_a_prefix(
    caching, options, replicas
):
    fleet = Fleet("ab", transfer_gb_per_s=1e6, enable_prefix_caching=caching)
    answers = [fleet.start(range(4000), **options) for _ in range(4)]
    calls = [(await fleet.attempt())[0] for _ in answers]
    assert len({call.acceptance.replica for call in calls}) == replicas
    assert not any(call.pull for call in calls)
    assert {bool(call.forecast.reusable) for call in calls} == {replicas == 1}
    for call in calls:
        fleet.send(call, 1, finish="stop")
    await asyncio.gather(*answers)


@pytest.mark.parametrize("kernels", ["same", "other"])
async def test_kv_is_pulled_only_from_a_replica_with_the_same_fingerprint(kernels):
    fleet = Fleet(transfer_gb_per_s=1e6)
    profiles = [SimpleNamespace(model=SPEC, kernels=it) for it in ("same", kernels)]
    fleet.placer.update({str(id(it)): (PROFILE._replace(fingerprint=it), None) for it in profiles})
    answer = fleet.start(range(4000))
    first, _ = await fleet.attempt()
    second = Attempt(make_request(range(4000)), "ingress", avoid=first.acceptance.replica)
    fleet.placer.rank(second, fleet.placer.profiles.keys())
    assert bool(second.pull) == (kernels == "same")
    answer.cancel()


async def test_only_the_request_its_outlook_and_its_pull_travel_to_the_replica():
    fleet = Fleet()
    fleet.start()
    attempt, _ = await fleet.attempt()
    request = replace(attempt.request, outlook=Outlook(NEVER_SEEN, NO_DENSITIES))
    assert pickle.loads(pickle.dumps(attempt)) == Call(request, "ingress", None)


async def test_a_next_turn_is_known_up_to_the_last_token_whose_kv_was_computed():
    fleet = Fleet()
    answer = fleet.start(range(16))
    attempt, _ = await fleet.attempt()
    for token in range(16, 48):
        fleet.send(attempt, token, finish="length" if token == 47 else None)
    await answer
    fleet.start(range(64))
    attempt, _ = await fleet.attempt()
    assert list(attempt.outlook.classes) == [1, 1, 0]


async def test_a_poisonous_request_reaches_only_a_few_replicas():
    fleet = Fleet()
    answer, struck = fleet.start(), set()
    for _ in range(MAX_LOST_REPLICAS):
        call, outcome = await fleet.attempt()
        struck.add(call.acceptance.replica)
        outcome.set_exception(ConnectionError())
    with pytest.raises(UnavailableError, match="3 times"):
        await answer
    fleet.start()
    assert (await fleet.attempt())[0].acceptance.replica not in struck


async def test_a_failed_engine_gets_no_request_however_long_serve_takes_to_remove_it(monkeypatch):
    monkeypatch.setattr("warmkv.deployments.ingress.placer.SUSPECT_FOR_S", 0)
    fleet = Fleet("ab")
    fleet.start()
    failed, outcome = await fleet.attempt()
    outcome.set_result(EngineFailedError("The audit failed."))
    unreachable, outcome = await fleet.attempt()
    outcome.set_exception(ConnectionError())
    last, _ = await fleet.attempt()
    assert last.acceptance.replica == unreachable.acceptance.replica != failed.acceptance.replica


FREEZE_TICKS = SILENT_TICKS + PATIENCE_TICKS


@pytest.mark.parametrize("has_accepted", [True, False])
async def test_a_frozen_replica_loses_its_requests_and_gets_none_until_it_thaws(
    has_accepted, monkeypatch
):
    monkeypatch.setattr("warmkv.deployments.ingress.placer.SUSPECT_FOR_S", 0)
    fleet = Fleet("ab")
    answer = fleet.start()
    first, _ = await fleet.attempt()
    frozen = first.acceptance.replica
    fleet.send(first, 1)
    if not has_accepted:
        first.acceptance = None
    thaw = fleet.freeze(frozen)
    await fleet.tick(FREEZE_TICKS)
    second, _ = await fleet.attempt()
    fleet.send(second, 2, finish="stop")
    assert second.acceptance.replica != frozen
    assert [it.token for it in await answer] == [1, 2]
    assert FREEZE_TICKS * TICK_S <= 3.5

    await fleet.tick(10 * FREEZE_TICKS)
    assert frozen not in fleet.placer.responsive()
    assert fleet.pings == [frozen]
    thaw()
    await fleet.tick(2)
    assert fleet.placer.responsive() == {"a", "b"}


async def test_a_long_step_is_no_freeze_and_a_replica_that_sends_tokens_is_not_pinged():
    fleet = Fleet("ab")
    fleet.start()
    attempt, _ = await fleet.attempt()
    for _ in range(3 * FREEZE_TICKS):
        fleet.send(attempt, 1)
        await fleet.tick(1)
    assert not fleet.pings
    await fleet.tick(10 * FREEZE_TICKS)
    assert set(fleet.pings) == {attempt.acceptance.replica}
    assert not fleet.dispatcher.resumed_streams


async def test_a_frozen_replica_keeps_its_requests_until_there_is_another():
    fleet = Fleet("a")
    fleet.start()
    _, outcome = await fleet.attempt()
    fleet.freeze("a")
    await fleet.tick(3 * FREEZE_TICKS)
    assert not outcome.cancelled()
    fleet.placer.update(dict.fromkeys("ab", (PROFILE, None)))
    await fleet.tick(1)
    assert (await fleet.attempt())[0].acceptance.replica == "b"


async def test_a_request_that_a_replica_refuses_is_not_tried_again():
    fleet = Fleet()
    answer = fleet.start()
    (await fleet.attempt())[1].set_result(RequestError("Too long."))
    with pytest.raises(RequestError):
        await answer


async def test_being_withdrawn_moves_a_request_and_counts_as_no_loss():
    fleet = Fleet("ab")
    answer, replicas = fleet.start(), []
    for _ in range(2 * MAX_LOST_REPLICAS):
        call, outcome = await fleet.attempt()
        replicas.append(call.acceptance.replica)
        outcome.set_result(WithdrawnError())
    fleet.send((await fleet.attempt())[0], 1, finish="stop")
    assert len(await answer) == 1
    assert "".join(replicas) in ("ababab", "bababa")


async def test_a_request_that_is_withdrawn_pulls_its_prefix_from_the_replica_that_had_it():
    fleet, prompt = Fleet("ab"), [7] * 4000
    fleet.start(prompt)
    holder = (await fleet.attempt())[0].acceptance.replica
    fleet.start(prompt)
    waiting, outcome = await fleet.attempt()
    outcome.set_result(WithdrawnError())
    moved, _ = await fleet.attempt()
    assert waiting.acceptance.replica == holder != moved.acceptance.replica
    assert moved.pull.holder == holder


async def test_a_wait_for_a_replica_has_a_deadline():
    fleet = Fleet("", queue_timeout_s=0.01)
    with pytest.raises(UnavailableError, match="No replica"):
        await fleet.start()
    assert not len(fleet.dispatcher.queue)


async def test_an_answer_that_has_begun_waits_longer_for_a_replica(monkeypatch):
    monkeypatch.setattr("warmkv.deployments.ingress.dispatcher.RESUME_TIMEOUT_S", 0.05)
    with pytest.raises(UnavailableError, match=r"ready in 0\.05 s"):
        await Fleet("", queue_timeout_s=0.01).start(output=[1])


async def test_giving_up_cancels_the_call_and_frees_the_slot():
    fleet = Fleet()
    answer = fleet.start()
    _, outcome = await fleet.attempt()
    answer.cancel()
    await asyncio.wait([answer])
    assert outcome.cancelled()
    assert not len(fleet.dispatcher.queue)
    assert not fleet.dispatcher.backlogs()


async def test_a_flood_costs_only_its_own_tenant_and_the_queue_keeps_its_bound():
    fleet = Fleet(max_queued_requests=4)
    flood = [fleet.start(tenant="flood") for _ in range(6)]
    others = [fleet.start(tenant="other") for _ in range(3)]
    refused = [*flood[2:], others[2]]
    await asyncio.wait(refused, timeout=30)
    assert all(isinstance(answer.exception(), OverloadedError) for answer in refused)
    assert not any(answer.done() for answer in flood[:2] + others[:2])
    assert len(fleet.dispatcher.queue) == 4


async def test_a_running_stream_holds_no_slot_and_needs_none_to_resume():
    fleet = Fleet(max_queued_requests=1)
    running = fleet.start()
    call, outcome = await fleet.attempt()
    fleet.send(call, 1)
    await asyncio.sleep(0)
    fleet.start()
    await fleet.attempt()
    outcome.set_exception(ConnectionError())
    fleet.send((await fleet.attempt())[0], 2, finish="stop")
    assert len(await running) == 2


async def test_tenants_with_one_prompt_are_not_drawn_to_each_other_s_replica():
    fleet, replicas = Fleet("ab"), []
    for namespace in ("first", "first", "second"):
        answer = fleet.start(range(2048), namespace=namespace)
        call, _ = await fleet.attempt()
        fleet.send(call, 1, finish="stop")
        await answer
        replicas.append(call.acceptance.replica)
    assert replicas[0] == replicas[1] != replicas[2]


def test_the_context_limit_is_learnt_from_the_smallest_pool_and_outlasts_the_replicas():
    placer = Fleet("").placer
    assert placer.limits.max_model_len == 4096
    placer.update({"a": (PROFILE._replace(max_model_len=800), None), "b": (PROFILE, None)})
    placer.update({})
    assert placer.limits.max_model_len == 800
    assert Fleet("", kv_cache_tokens=1000).placer.limits.max_model_len == 992


def test_newcomers_and_leavers_are_each_noticed_once():
    fleet = Fleet("a")
    for replicas in ("a", "abcd", "abc", "abc"):
        fleet.placer.update(dict.fromkeys(replicas, (PROFILE, None)))
    assert (fleet.growth, fleet.departures) == ([1, 0.75], ["d"])
