"""Nothing about how a request is served changes one bit of its answer, in any arithmetic.

The default runs on the real model, and so do the others if WARMKV_TEST_REAL_MODEL is set.
"""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.drafts import Oracle, accepted, drafted, speculate
from tests.support.emulation import int8_dot_products
from tests.support.engines import Driver, assert_clean, build_engine, make_request
from tests.support.models import SMOL, save_tiny_model
from tests.support.pool_turnover import SCALED_DOWN, turn_pool_over
from warmkv.engine.engine import Engine
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.scheduler import Scheduler

ANSWER_TOKENS = 12
QUESTIONS = [
    "Hi!",
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "Traduis en anglais : « Il pleuvait déjà quand nous sommes partis. »",
    "Continue: " + ", ".join(str(number**2) for number in range(1, 14)),
    "Which shelf is fullest? " + " ".join(f"Shelf {n} has {n * 37 % 91} jars." for n in range(24)),
]
SAMPLING = [{}, {"temperature": 1.1, "top_p": 0.95, "seed": 7}]

ARITHMETIC = {
    "default": {},
    "float32": {"compute_dtype": "float32"},
    "w8a8": {"quantization": "w8a8"},
}


@pytest.fixture(scope="module", params=ARITHMETIC)
def build(request, tmp_path_factory):
    model = SMOL
    if request.param != "default" and "WARMKV_TEST_REAL_MODEL" not in os.environ:
        model = tmp_path_factory.mktemp("model")
        sizes = {"vocab_size": 49152, "intermediate_size": 300, "max_position_embeddings": 8192}
        save_tiny_model(model, dtype=torch.bfloat16, **sizes)
    with int8_dot_products():
        yield partial(build_engine, model, **ARITHMETIC[request.param])


@pytest.fixture(scope="module")
def loaded(build):
    return build(threads=2)


@pytest.fixture(scope="module")
def requests():
    """Each question, greedy and seeded. Their namespaces differ, so none is a hit for another."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert max(map(len, prompts)) > 256, "one should cross a span of the attention kernel"
    made = [
        make_request(prompt, max_tokens=ANSWER_TOKENS, logprobs=5, **sampling)
        for prompt in prompts
        for sampling in SAMPLING
    ]
    return [replace(request, namespace=request.id) for request in made]


@pytest.fixture(scope="module")
def cold(loaded, requests):
    """Each request's (token, logprobs) pairs when it runs alone, in one chunk, with no cache."""
    driver = restart(loaded, caching=False)
    for request in requests:
        assert len(request.prompt) <= driver.scheduler.max_step_tokens
        serve(driver, [request])
    answers = [driver.answer(request) for request in requests]
    assert all(len(answer) == ANSWER_TOKENS for answer in answers)
    assert answers[::2] != answers[1::2], "sampling should leave the greedy path"
    return answers


def restart(loaded, *, blocks=None, max_sequences=None, max_step_tokens=None, caching=True):
    """An empty pool and a new scheduler, on weights that are already loaded."""
    old = loaded.scheduler
    pool = KVCacheManager(blocks or old.kv.num_blocks, old.kv.block_size, caching=caching)
    scheduler = Scheduler(
        pool,
        replace(old.limits, max_model_len=pool.num_tokens),
        max_sequences=max_sequences or old.max_sequences,
        max_step_tokens=max_step_tokens or old.max_step_tokens,
    )
    return Driver(Engine(scheduler, loaded.runner))


def serve(driver, requests):
    """Returns the answers, and the plan of each step."""
    plans = []
    for request in requests:
        driver.updates.pop(request.id, None)
        driver.scheduler.add(request)
    while driver.engine.has_work:
        plans.append(driver.step().plan)
    assert_clean(driver.engine)
    return [driver.answer(request) for request in requests], plans


def test_in_a_crowd_and_then_from_the_cache(loaded, requests, cold):
    driver = restart(loaded)
    answers, plans = serve(driver, requests)
    assert max(map(len, plans)) == len(requests)
    assert not any(map(driver.cached_tokens, requests))
    assert answers == cold

    answers, _ = serve(driver, requests)
    for request in requests:
        assert driver.cached_tokens(request) == (len(request.prompt) - 1) // 16 * 16 > 0
    assert answers == cold


def test_from_blocks_that_decoding_wrote(loaded, requests, cold):
    driver = restart(loaded)
    serve(driver, requests[:10])
    resumed = [replace(each, output=tuple(driver.tokens(each)[:-1])) for each in requests[:10]]
    answers, plans = serve(driver, resumed)
    assert any(chunk.start > len(chunk.sequence.request.prompt) for chunk in plans[0])
    assert answers == [answer[-1:] for answer in cold[:10]]


@pytest.mark.parametrize(("budget", "count"), [(1, 2), (7, 6), (50, 12)])
def test_in_any_chunking(loaded, requests, cold, budget, count):
    answers, plans = serve(restart(loaded, max_step_tokens=budget), requests[:count])
    cut = {chunk.sequence for plan in plans for chunk in plan if not chunk.samples}
    assert len(cut) > count // 2
    assert answers == cold[:count]


@pytest.mark.parametrize("caching", [False, True], ids=["recomputed", "partly cached"])
def test_after_a_preemption_for_another_tenant(loaded, requests, cold, caching):
    driver = restart(loaded, max_sequences=8, caching=caching)
    for request in requests[:8]:
        driver.scheduler.add(request)
    driver.step_until(lambda: all(len(driver.tokens(each)) > 4 for each in requests[:8]))
    guests = [driver.add([token], max_tokens=2, tenant="guest") for token in range(4)]
    driver.drain()
    assert driver.scheduler.preemptions >= 2
    assert all(map(driver.finish_reason, guests))
    assert [driver.answer(request) for request in requests[:8]] == cold[:8]


def test_after_a_preemption_for_want_of_blocks(loaded, requests):
    longer = [replace(each, params=replace(each.params, max_tokens=48)) for each in requests[:4]]
    roomy, tight = restart(loaded), restart(loaded, blocks=14)
    assert serve(tight, longer)[0] == serve(roomy, longer)[0]
    assert roomy.scheduler.preemptions == 0 < tight.scheduler.preemptions
    assert tight.pool.evictions > 0


@pytest.mark.parametrize(("threads", "block_size"), [(1, 64), (3, 1)])
def test_with_any_thread_count_and_block_size(build, requests, cold, threads, block_size):
    engine = build(threads=threads, block_size=block_size)
    assert serve(Driver(engine), requests)[0] == cold


def test_with_right_and_wrong_drafts(loaded, requests, cold):
    known = {it.id: [token for token, _ in pairs] for it, pairs in zip(requests, cold, strict=True)}
    driver = restart(loaded)
    speculate(driver.engine, Oracle(known, lambda token, at: token + (at == 5)))
    answers, plans = serve(driver, requests)
    assert len(requests) < len(accepted(plans)) < len(drafted(plans))
    assert answers == cold


def test_scoring_an_answer_gives_the_logprobs_that_it_was_generated_with(loaded, requests, cold):
    driver = restart(loaded, max_step_tokens=20)
    tokens, logprobs = zip(*cold[3], strict=True)
    for _ in ("cold", "warm"):
        scored = driver.run([*requests[3].prompt, *tokens], max_tokens=0, prompt_logprobs=5)
        (update,) = driver.updates[scored.id]
        assert tuple(update.prompt_logprobs[-ANSWER_TOKENS:]) == logprobs
        assert driver.pool.index


def test_a_full_pool_turns_over_and_its_hits_still_equal_cold_answers(build):
    engine = build(**SCALED_DOWN)
    request, updates = [pair for pair in turn_pool_over(engine) if pair[1][0].cached_tokens][-1]
    driver = Driver(engine)
    again = driver.run(request.prompt, namespace="cold", max_tokens=len(updates))
    assert driver.tokens(again) == [update.token for update in updates]
