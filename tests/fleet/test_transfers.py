"""KV moving between real engines in one process."""

import asyncio
import shutil
from dataclasses import replace

import pytest
import torch

from tests.support.engines import assert_clean, make_request
from tests.support.kernels import needs_integers
from tests.support.models import edit_tensors, save_tiny_model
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
        self.backend = AsyncEngine(loaded.engine, compile_grammar=None)
        self.copier = block_copier.BlockCopier(self.backend.loop, loaded.cache, settings, spec)
        reporter = Reporter(loaded.engine.scheduler, 0)
        self.transfers = transfers.Transfers(
            settings, self, self.backend.loop, self.copier, reporter
        )
        self.parcels_sent = 0
        self.before_parcel = lambda: asyncio.sleep(0)

    async def ask(self, address, method, origin, question, *arguments, timeout_s):
        other = self._members[address]
        if question == "parcel":
            await other.before_parcel()
            other.parcels_sent += 1
        return await other.transfers.answer(origin, question, *arguments)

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
    monkeypatch.setattr(block_copier, "PARCEL_BYTES", {"cpu": five_blocks})
    yield join
    for member in members.values():
        await member.copier.read(TokenChain([], 16), 0)  # so that earlier copies are over
        await member.backend.loop.run(assert_clean)
        member.backend.loop.close()


async def test_a_burst_pulls_its_prefix_once_in_bounded_parcels_and_answers_the_same(join):
    holder, other = join("holder"), join("other")
    _, cold = await holder.answer()
    pulls = [Pull("holder", WHOLE_BLOCKS), Pull("holder", WHOLE_BLOCKS), None]
    answers = await asyncio.gather(*(other.answer(pull=pull) for pull in pulls))
    assert answers == [(WHOLE_BLOCKS, cold)] * 3
    assert holder.parcels_sent == 3


async def test_a_pull_takes_only_what_is_lacking_and_what_is_still_there(join):
    holder, other = join("holder"), join("other")
    _, cold = await join("third").answer()
    await holder.answer(PROMPT[:128])
    await other.answer(PROMPT[:64])
    assert await other.answer(pull=Pull("holder", WHOLE_BLOCKS)) == (128, cold)
    assert other.transfers.blocks_received == 4


async def test_a_pull_never_crosses_salts(join):
    holder, other = join("holder"), join("other")
    await holder.answer(salt="a")
    assert (await other.answer(pull=Pull("holder", WHOLE_BLOCKS), salt="b"))[0] == 0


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
        if holder.parcels_sent and fault == "dies":
            raise ConnectionError
        if holder.parcels_sent:
            await asyncio.Future()

    holder.before_parcel = fail_after_one
    monkeypatch.setattr(transfers, "PULL_DEADLINE_S", 2)
    assert await other.answer(pull=Pull("holder", WHOLE_BLOCKS)) == (80, cold)


async def test_a_parcel_whose_earlier_blocks_have_gone_is_not_cached(join):
    holder, other = join("holder"), join("other")
    await holder.answer()
    chain = TokenChain(PROMPT, 16)
    assert not await other.copier.write(chain, await holder.copier.read(chain, start=2))
    assert await other.copier.held_blocks(chain) == 0


@pytest.mark.parametrize("flaw", ["its earlier blocks have gone", "it is cut short"])
async def test_an_import_that_fails_evicts_nothing(join, flaw):
    holder, full = join("holder"), join("full", kv_cache_tokens=208)
    await holder.answer()
    await full.answer(salt="own")
    chain = TokenChain(PROMPT, 16)
    if "gone" in flaw:
        assert not await full.copier.write(chain, await holder.copier.read(chain, start=2))
    else:
        parcel = await holder.copier.read(chain, start=0)
        with pytest.raises(RuntimeError, match="shape"):
            await full.copier.write(chain, parcel._replace(values=parcel.values[:, :2]))
    assert (await full.answer(salt="own"))[0] == WHOLE_BLOCKS


async def test_a_leaver_hands_its_prefixes_to_those_that_stay_and_answer(join):
    leaver, stayer = join("leaver"), join("stayer")
    _, cold = await leaver.answer(salt="tenant")
    await leaver.transfers.hand_off(["gone", "stayer"])
    assert await stayer.answer(salt="tenant") == (WHOLE_BLOCKS, cold)


async def test_a_second_hand_off_offers_only_what_the_first_could_not_have(join):
    leaver, first, second = join("leaver"), join("first"), join("second")
    await leaver.answer(salt="old")
    await leaver.transfers.hand_off([])
    await leaver.transfers.hand_off(["first"])
    await leaver.answer(salt="new")
    await leaver.transfers.hand_off(["second"])
    assert (await first.answer(salt="old"))[0] == WHOLE_BLOCKS
    assert [(await second.answer(salt=salt))[0] for salt in ("old", "new")] == [0, WHOLE_BLOCKS]


async def test_a_hand_off_keeps_what_arrived_by_its_deadline(join, monkeypatch):
    leaver, stayer = join("leaver"), join("stayer")
    _, cold = await leaver.answer()

    async def stall_after_two():
        if leaver.parcels_sent == 2:
            await asyncio.Future()

    leaver.before_parcel = stall_after_two
    monkeypatch.setattr(transfers, "HAND_OFF_DEADLINE_S", 3)
    await leaver.transfers.hand_off(["stayer"])
    assert await stayer.answer() == (160, cold)


async def test_a_newcomer_takes_hot_prefixes_within_the_byte_limit(join):
    newcomer = join("newcomer")
    sibling = join("sibling", transfer_max_gb=100 * newcomer.copier.bytes_per_token / 1e9)
    _, cold = await sibling.answer()
    await newcomer.transfers.warm_start(["sibling"])
    assert await newcomer.answer() == (96, cold)
