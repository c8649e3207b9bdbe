"""KV moving between real engines in one process."""

import asyncio
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.engines import assert_clean, make_request
from tests.support.kernels import needs_integers
from tests.support.models import GEMMA_4, QWEN3_5, edit_tensors, save_tiny_model
from warmkv.deployments.replica import block_copier, transfers
from warmkv.deployments.routing.report import Reporter
from warmkv.deployments.routing.transfers import Pull
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.models.config import read_spec
from warmkv.engine.startup import load_engine

PROMPT = list(range(3, 3 + 200))
WHOLE_BLOCKS = 192


class Member:
    """A replica without Ray. It is its own side channel."""

    def __init__(self, members, address, settings):
        spec = read_spec(settings)
        loaded = load_engine(settings, spec)
        self.address, self._members = address, members
        self.backend = AsyncEngine(loaded.engine, grammars=None)
        self.copier = block_copier.BlockCopier(
            self.backend.loop, loaded.cache, loaded.engine.kv.layout
        )
        self.handlers = {}
        self.on = self.handlers.__setitem__
        reporter, fingerprint = Reporter(loaded.engine.scheduler, 0), loaded.fingerprint
        self.transfers = transfers.Transfers(settings, self, self.copier, reporter, fingerprint)
        self.batches_sent = 0
        self.before_batch = lambda: asyncio.sleep(0)
        self.notices = []

    async def ask(self, address, question, timeout_s=None):
        other = self._members[address]
        if isinstance(question, transfers.GetBlocks):
            await other.before_batch()
            other.batches_sent += 1
        return await other.handlers[type(question)](question)

    def notify(self, address, question):
        self.notices.append(asyncio.create_task(self.ask(address, question)))

    async def finish_copying(self):
        await asyncio.gather(*self.notices)
        await self.copier.read(TokenChain([], 16), 0)

    async def answer(self, prompt=PROMPT, pull=None, **options):
        """Return the cached tokens, and the tokens with their logprobs."""
        request = make_request(prompt, logprobs=1, max_tokens=4, **options)
        await self.transfers.prepare(request, pull)
        updates = [it async for updates in self.backend.stream(request) for it in updates]
        return updates[0].cached_tokens, [(it.token, it.logprobs) for it in updates]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, dtype=torch.bfloat16)
    return folder


@pytest.fixture
async def join(model, monkeypatch):
    members = {}

    def join(address, **changes):
        settings = ServerSettings(model=str(model), device="cpu", kv_cache_tokens=1024, threads=1)
        members[address] = Member(members, address, replace(settings, **changes))
        return members[address]

    five_blocks = 5 * 16 * join("gauge").copier.bytes_per_token
    monkeypatch.setattr(block_copier, "TRANSFER_BATCH_BYTES", {"cpu": five_blocks})
    yield join
    for member in members.values():
        await member.finish_copying()
        await member.backend.loop.run(assert_clean)
        member.backend.loop.close()


async def test_a_burst_pulls_its_prefix_once_in_bounded_batches_and_answers_the_same(join):
    holder, other = join("holder"), join("other")
    _, cold = await holder.answer()
    pulls = [Pull("holder", WHOLE_BLOCKS), Pull("holder", WHOLE_BLOCKS), None]
    answers = await asyncio.gather(*(other.answer(pull=pull) for pull in pulls))
    assert answers == [(WHOLE_BLOCKS, cold)] * 3
    assert holder.batches_sent == 3


async def test_a_pull_takes_only_what_is_lacking_and_what_is_still_there(join):
    holder, other = join("holder"), join("other")
    _, cold = await join("third").answer()
    await holder.answer(PROMPT[:128])
    await other.answer(PROMPT[:64])
    assert await other.answer(pull=Pull("holder", WHOLE_BLOCKS)) == (128, cold)
    assert other.transfers.blocks_received == 4


@pytest.mark.parametrize("config", [QWEN3_5, GEMMA_4], ids=["recurrent", "windowed"])
async def test_a_hybrid_models_prefix_moves_with_its_snapshot(join, config, tmp_path):
    save_tiny_model(tmp_path, **config)
    hybrid = {"model": str(tmp_path), "kv_cache_tokens": 8192, "enable_speculation": False}
    holder, puller, stayer = (join(name, **hybrid) for name in ("holder", "puller", "stayer"))
    _, cold = await holder.answer()
    assert await puller.answer(pull=Pull("holder", WHOLE_BLOCKS)) == (WHOLE_BLOCKS, cold)
    await holder.transfers.hand_off(["stayer"])
    assert await stayer.answer() == (WHOLE_BLOCKS, cold)


async def test_a_pull_never_crosses_namespaces(join):
    holder, other = join("holder"), join("other")
    await holder.answer(namespace="a")
    assert (await other.answer(pull=Pull("holder", WHOLE_BLOCKS), namespace="b"))[0] == 0


@pytest.mark.parametrize("difference", [{"block_size": 32}, {"kv_cache_dtype": "float32"}])
async def test_replicas_of_different_formats_exchange_nothing(join, difference):
    holder, other = join("holder", **difference), join("other")
    await holder.answer()
    await other.transfers.warm_start(["holder"])
    assert (await other.answer(pull=Pull("holder", WHOLE_BLOCKS)))[0] == 0


@needs_integers
async def test_kv_of_one_dtype_does_not_move_between_two_kinds_of_arithmetic(join):
    holder, like, unlike = (
        join(name, kv_cache_dtype="float16", compute_dtype=dtype)
        for name, dtype in [("holder", "int16"), ("like", "auto"), ("unlike", "float32")]
    )
    await holder.answer()
    assert (await unlike.answer(pull=Pull("holder", WHOLE_BLOCKS)))[0] == 0
    assert (await like.answer(pull=Pull("holder", WHOLE_BLOCKS)))[0] == WHOLE_BLOCKS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("torch.__version__", "99.0.0"),
        ("numba.__version__", "99.0"),
        ("warmkv.kernels.cpu.arithmetic.LANES", 4),
        ("warmkv.engine.startup.kernel_version", lambda: "another"),
    ],
)
async def test_kv_does_not_move_between_unlike_machines_or_versions(join, caplog, name, value):
    holder = join("holder")
    with mock.patch(name, value):
        unlike = join("unlike")
    await holder.answer()
    assert (await unlike.answer(pull=Pull("holder", WHOLE_BLOCKS)))[0] == 0
    assert "The replicas differ in" in caplog.text


@pytest.mark.parametrize("move", ["hand-off", "warm start"])
async def test_the_hottest_prefixes_are_the_last_to_be_evicted_after_a_move(join, move):
    giver, taker = join("giver", kv_cache_tokens=2048), join("taker", kv_cache_tokens=2048)
    for name in ("cold", "warm", "hot"):
        await giver.answer(namespace=name)
    if move == "hand-off":
        await giver.transfers.hand_off(["taker"])
    else:
        await taker.transfers.warm_start(["giver"])
    for member in [taker, giver] if move == "warm start" else [taker]:
        await member.finish_copying()
        for name in "abcd":  # together they leave room for one of the three
            await member.answer([5] * 450, namespace=name)
        chains = [TokenChain(PROMPT, 16, name) for name in ("cold", "hot")]
        assert [await member.copier.held_blocks(chain) for chain in chains] == [0, 12]


async def test_new_weights_in_the_same_folder_get_no_blocks_of_the_old(join, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    old = join("old", model=str(folder))
    await old.answer()
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].neg_())
    new = join("new", model=str(folder))
    await new.transfers.warm_start(["old"])
    assert (await new.answer(pull=Pull("old", WHOLE_BLOCKS)))[0] == 0


@pytest.mark.parametrize("fault", ["dies", "hangs"])
async def test_a_holder_that_fails_midway_costs_only_a_recomputation(join, monkeypatch, fault):
    holder, other = join("holder"), join("other")
    _, cold = await holder.answer()

    async def fail_after_one():
        if holder.batches_sent and fault == "dies":
            raise ConnectionError
        if holder.batches_sent:
            await asyncio.Future()

    holder.before_batch = fail_after_one
    monkeypatch.setattr(transfers, "PULL_DEADLINE_S", 2)
    assert await other.answer(pull=Pull("holder", WHOLE_BLOCKS)) == (80, cold)


async def test_a_batch_whose_earlier_blocks_have_gone_is_not_cached(join):
    holder, other = join("holder"), join("other")
    await holder.answer()
    chain = TokenChain(PROMPT, 16)
    assert not await other.copier.write(chain, await holder.copier.read(chain, start=2))
    assert await other.copier.held_blocks(chain) == 0


@pytest.mark.parametrize("flaw", ["its earlier blocks have gone", "it is cut short"])
async def test_an_import_that_fails_evicts_nothing(join, flaw):
    holder, full = join("holder"), join("full", kv_cache_tokens=208)
    await holder.answer()
    await full.answer(namespace="own")
    chain = TokenChain(PROMPT, 16)
    if "gone" in flaw:
        assert not await full.copier.write(chain, await holder.copier.read(chain, start=2))
    else:
        batch = await holder.copier.read(chain, start=0)
        with pytest.raises(ValueError, match="shape"):
            await full.copier.write(chain, batch._replace(kv=batch.kv[: len(batch.kv) // 2]))
    assert (await full.answer(namespace="own"))[0] == WHOLE_BLOCKS


async def test_a_leaver_hands_its_prefixes_to_those_that_stay_and_answer(join):
    leaver, stayer = join("leaver"), join("stayer")
    _, cold = await leaver.answer(namespace="tenant")
    await leaver.transfers.hand_off(["gone", "stayer"])
    assert await stayer.answer(namespace="tenant") == (WHOLE_BLOCKS, cold)


async def test_a_second_hand_off_offers_only_what_the_first_could_not_have(join):
    leaver, first, second = join("leaver"), join("first"), join("second")
    await leaver.answer(namespace="old")
    await leaver.transfers.hand_off([])
    await leaver.transfers.hand_off(["first"])
    await leaver.answer(namespace="new")
    await leaver.transfers.hand_off(["second"])
    assert (await first.answer(namespace="old"))[0] == WHOLE_BLOCKS
    assert [(await second.answer(namespace=namespace))[0] for namespace in ("old", "new")] == [
        0,
        WHOLE_BLOCKS,
    ]


async def test_a_hand_off_keeps_what_arrived_by_its_deadline(join, monkeypatch):
    leaver, stayer = join("leaver"), join("stayer")
    _, cold = await leaver.answer()

    async def stall_after_two():
        if leaver.batches_sent == 2:
            await asyncio.Future()

    leaver.before_batch = stall_after_two
    monkeypatch.setattr(transfers, "HAND_OFF_DEADLINE_S", 3)
    await leaver.transfers.hand_off(["stayer"])
    assert await stayer.answer() == (160, cold)


async def test_a_newcomer_takes_hot_prefixes_within_the_byte_limit(join):
    newcomer = join("newcomer")
    sibling = join("sibling", transfer_max_gb=100 * newcomer.copier.bytes_per_token / 1e9)
    _, cold = await sibling.answer()
    await newcomer.transfers.warm_start(["sibling"])
    assert await newcomer.answer() == (96, cold)
