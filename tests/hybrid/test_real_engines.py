"""Tiny hybrid models on the CPU's kernels: whatever the cache does, every bit stays the same."""

import pytest
import torch

from tests.support.api import serve_api, user
from tests.support.drafts import Oracle, accepted, speculate
from tests.support.engines import Driver, assert_clean, build_engine, make_request
from warmkv import LLM, SamplingParams
from warmkv.deployments.api.local_fleet import LocalFleet
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.errors import StartupError
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.frontend.grammar import GrammarCompiler
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.startup import load_engine
from warmkv.engine.store.keeper import StoreLimits
from warmkv.engine.store.warm_start import warm_start
from warmkv.engine.worker import devices

PROMPT = [(7 * it) % 290 + 3 for it in range(150)]
ASKED = {"max_tokens": 50, "logprobs": 2, "temperature": 1, "seed": 5}
SETTINGS = {"threads": 1, "max_num_batched_tokens": 56, "max_num_seqs": 4}

# As Qwen3.5's: a prompt opens the reasoning, and only the turn under way keeps any.
DROPS_REASONING = """\
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content.split("</think>")[-1] }}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think>Let me take this one step at a time.{% endif %}"""


def start(folder, **settings):
    """An engine whose pool and slots are full of NaN."""
    engine = build_engine(folder, **SETTINGS | settings)
    cache, states = engine.runner.cache, engine.runner.states
    for tensor in (cache.keys, cache.values, *sum(states.layers.values() if states else (), ())):
        tensor.view(torch.uint8).fill_(255)
    return Driver(engine)


@pytest.fixture(scope="module", params=["qwen3_5", "granite_4_h", "gemma_3", "gemma_4"])
def shared_driver(request, folder_of):
    driver = start(folder_of(request.param))
    driver.scheduler.speculator = None
    driver.cold = driver.answer(driver.run(PROMPT, namespace="cold", **ASKED))
    driver.output = [token for token, _ in driver.cold]
    return driver


@pytest.fixture
def driver(shared_driver):
    shared_driver.kv.forget(lambda namespace: True)
    yield shared_driver
    shared_driver.scheduler.speculator = None
    assert_clean(shared_driver.engine)


def test_a_hit_in_a_crowd_gives_the_cold_answer(driver):
    first, second = (driver.add(PROMPT, **ASKED) for _ in range(2))
    driver.add(PROMPT[::-1], max_tokens=30)
    driver.drain()
    assert (driver.cached_tokens(first), driver.cached_tokens(second)) == (0, 144)
    assert driver.answer(first) == driver.answer(second) == driver.cold


def test_a_decoded_state_is_a_prefilled_one(driver):
    """As after a failover: first on a replica that has nothing, then on the one that decoded."""
    resumed = driver.run(PROMPT, output=driver.output[:45], namespace="other", **ASKED)
    driver.run(PROMPT, **ASKED)
    following = driver.run(PROMPT + driver.output[:45], **ASKED | {"max_tokens": 1})
    assert driver.answer(resumed) == driver.cold[45:]
    assert driver.cached_tokens(following) == 192
    assert driver.answer(following)[0][1].top == driver.cold[45][1].top


def test_a_preempted_request_gives_the_cold_answer(driver):
    request = driver.add(PROMPT, **ASKED)
    for tokens in (3, 30):
        driver.step_until(lambda: len(driver.tokens(request)) == tokens)  # noqa: B023
        driver.scheduler._preempt(driver.scheduler.sequences[request.id])
    driver.drain()
    assert driver.answer(request) == driver.cold


def test_drafts_change_neither_the_answer_nor_the_snapshot_after_it(driver):
    request, plans = make_request(PROMPT, **ASKED), []
    speculate(driver.engine, Oracle({request.id: driver.output}, lambda it, at: it ^ (at % 7 == 6)))
    driver.scheduler.add(request)
    while driver.engine.has_work:
        plans.append(driver.step().plan)
    assert len(accepted(plans)) > 25
    assert driver.answer(request) == driver.cold
    following = driver.run(PROMPT + driver.output[:49], **ASKED | {"max_tokens": 1})
    assert driver.cached_tokens(following) >= 176
    assert driver.answer(following)[0][1].top == driver.cold[49][1].top


@pytest.mark.parametrize("name", ["qwen3_5", "gemma_4"])
def test_a_snapshot_outlives_a_restart_in_the_store(name, folder_of, tmp_path, monkeypatch):
    slow = Rates(prefill_token_s=1.0)
    monkeypatch.setattr("warmkv.engine.store.startup.measure_prefill", lambda runner: slow)
    monkeypatch.setattr("warmkv.engine.store.reader.HUNG_AFTER_S", 60)
    monkeypatch.setattr("warmkv.engine.store.warm_start.DEADLINE_S", 60)
    monkeypatch.setattr(StoreLimits, "run_blocks", 1)  # so that a snapshot takes several files
    answers = []
    for way, cached in ("cold", 0), ("on demand", 144), ("warm start", 144):
        driver = start(folder_of(name), kv_store_dir=str(tmp_path), enable_speculation=False)
        store = driver.scheduler.store
        if way == "warm start":
            warm_start(driver.kv, store)
        request = driver.run(PROMPT, **ASKED)
        store.close()
        assert_clean(driver.engine)
        assert driver.cached_tokens(request) == cached
        assert bool(store.loader.loaded_blocks) == (way == "on demand")
        answers.append(driver.answer(request))
    assert answers[0] == answers[1] == answers[2]


def ten_turns(ask):
    """`ask` returns the length of a prompt, and its cached tokens."""
    messages, earlier = [], 0
    for turn in range(10):
        messages += user(f"This is question {turn}, of ten.")
        length, cached = ask(messages)
        assert earlier - cached <= 64 + 16
        assert cached <= max(earlier - 32, 0)  # the template has dropped more than that
        messages.append({"role": "assistant", "content": "Hm.</think>It is what it is."})
        earlier = length


def test_a_chat_whose_template_drops_reasoning_hits_offline(folder_of):
    llm = LLM(folder_of("qwen3_5"), chat_template=DROPS_REASONING, kv_cache_tokens=8192, **SETTINGS)

    def ask(messages):
        (result,) = llm.chat(messages, SamplingParams(max_tokens=4), use_tqdm=False)
        return len(result.prompt_token_ids), result.num_cached_tokens

    ten_turns(ask)


def test_a_chat_whose_template_drops_reasoning_hits_over_http(folder_of):
    model = str(folder_of("qwen3_5"))
    settings = ApiSettings(
        model=model, chat_template=DROPS_REASONING, device="cpu", kv_cache_tokens=8192, **SETTINGS
    )
    engine = load_engine(settings, spec := read_spec(settings)).engine

    def fleet():
        return LocalFleet(AsyncEngine(engine, GrammarCompiler(spec)))

    def ask(messages):
        usage = api.chat(messages, max_tokens=4, n=2).usage
        return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    with serve_api(settings, spec, engine.scheduler.limits, fleet) as api:
        ten_turns(ask)


def test_slots_and_pool_share_one_budget(folder_of, monkeypatch):
    monkeypatch.setattr(devices, "available_memory_bytes", lambda: 2**22)
    engine = build_engine(folder_of("qwen3_5"), kv_cache_tokens=None, kv_cache_fraction=0.5)
    cache, states = engine.runner.cache, engine.runner.states
    slot_bytes = sum(it.nbytes for it in sum(states.layers.values(), ())) + states._blocks.nbytes
    assert 1 < engine.scheduler.max_sequences == states.count < 64
    assert 0.9 * 2**21 < slot_bytes + engine.kv.num_blocks * cache.format.block_bytes <= 2**21


def test_a_recurrent_draft_model_is_refused(folder_of):
    folder = folder_of("qwen3_5")
    with pytest.raises(StartupError, match="draft model has recurrent layers"):
        build_engine(folder, draft_model=str(folder))
