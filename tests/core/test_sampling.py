"""Sampling, through the whole engine, on tiny models."""

import math
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tests.support.engines import Driver, assert_clean, build_engine, make_request
from tests.support.models import TINY, edit_tensors, save_tiny_model

POISON = 9  # a token whose embedding is NaN
PROMPT = list(range(20, 39))
LOGITS = {10: 52.0, 11: 51.5, 12: 51.0, 13: 50.25, 14: 49.5, 15: 48.0}  # all others are 0


def save(folder, edit):
    save_tiny_model(folder, dtype=torch.bfloat16, tie_word_embeddings=False)
    edit_tensors(folder, edit)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][POISON] = torch.nan

    return save(tmp_path_factory.mktemp("model"), poison)


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """An engine whose logits are all 0, so that `logit_bias` sets the distribution exactly."""
    folder = save(tmp_path_factory.mktemp("flat"), lambda all: all["lm_head.weight"].zero_())
    return build_engine(folder, threads=1)


@pytest.fixture
def load(model):
    return lambda **settings: Driver(build_engine(model, threads=1, block_size=4, **settings))


def add(driver, prompt=PROMPT, *, logit_bias=None, **fields):
    """A request that never samples the poisoned token."""
    return driver.add(prompt, logit_bias={POISON: -100} | (logit_bias or {}), **fields)


def test_a_seed_gives_the_same_tokens_alone_among_others_chunked_and_preempted(load):
    seeded = {"temperature": 1.3, "seed": 42, "max_tokens": 30, "logprobs": 2}
    calm, alone = load(), []
    for choice in range(3):
        request = add(calm, choice=choice, **seeded)
        calm.drain()
        alone.append(calm.answer(request))
    assert alone[0] != alone[1] != alone[2] != alone[0]

    busy = load(kv_cache_tokens=96, max_num_batched_tokens=6)
    for seed in range(3):
        add(busy, [30 + seed], temperature=1, seed=seed, max_tokens=40)
    choices = [add(busy, choice=choice, **seeded) for choice in range(3)]
    busy.step_until(lambda: busy.tokens(choices[0]))
    busy.step_until(lambda: not busy.is_running(choices[0]))
    assert not busy.finish_reason(choices[0]), "it should have been preempted"
    busy.drain()
    assert [busy.answer(request) for request in choices] == alone


def test_every_temperature_mask_and_top_p_in_one_batch_leaves_a_token(load):
    driver = load(max_num_seqs=128)
    masked = list(range(3, TINY["vocab_size"]))
    mask = {"min_tokens": 8, "stop_token_ids": masked}
    requests = {
        (temperature, top_p, is_masked): add(
            driver,
            [20],
            temperature=temperature,
            top_p=top_p,
            seed=3,
            max_tokens=8,
            logprobs=1,
            **(mask if is_masked else {}),
        )
        for temperature in (0, 5e-324, 1e-40, 1e-7, 1e-5, 1e-4, 0.5, 1, 2)
        for top_p in (0, 1e-30, 1e-6, 1)
        for is_masked in (False, True)
    }
    assert len(driver.step().plan) == len(requests)
    driver.drain()
    for (temperature, top_p, is_masked), request in requests.items():
        tokens = driver.tokens(request)
        assert (len(tokens), driver.finish_reason(request)) == (8, "length")
        assert all(math.isfinite(entry.logprob) for _, entry in driver.answer(request))
        assert not (is_masked and set(tokens) & set(masked))
        if temperature <= 1e-4 or top_p < 1:
            assert tokens == driver.tokens(requests[0, 1, is_masked])
    assert driver.tokens(requests[2, 1, False]) != driver.tokens(requests[0, 1, False])


@pytest.mark.parametrize("compute_dtype", ["auto", "float32"])
def test_nan_in_slots_that_were_never_written_has_no_effect(load, compute_dtype):
    answers = []
    for filling in (0, 255):  # with all bits set, any float is NaN, as are the integers' scales
        driver = load(max_num_batched_tokens=16, compute_dtype=compute_dtype)
        driver.engine.runner.cache.keys.view(torch.uint8).fill_(filling)
        driver.engine.runner.cache.values.view(torch.uint8).fill_(filling)
        requests = [add(driver, PROMPT[length:], logprobs=3) for length in range(0, 19, 3)]
        driver.drain()
        assert {driver.finish_reason(request) for request in requests} == {"length"}
        answers.append([driver.answer(request) for request in requests])
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 1}, {"prompt_logprobs": 1, "max_tokens": 0}]
)
def test_nan_logits_fail_one_request_and_its_blocks_are_not_cached(load, fields):
    driver = load(max_num_batched_tokens=8, kv_cache_tokens=64)
    healthy = add(driver, PROMPT[:5], logprobs=3)
    poisoned = add(driver, [50, POISON, *PROMPT], **fields)
    driver.drain()
    assert (driver.finish_reason(poisoned), driver.tokens(poisoned)) == ("error", [])
    assert "logits" in driver.updates[poisoned.id][-1].error
    assert len(driver.kv.hashes) == (5 + 16 - 1) // 4  # only the healthy request's

    # These run on the blocks that the NaN was written to.
    again = [add(driver, PROMPT[:5], logprobs=3, namespace=namespace) for namespace in "abc"]
    driver.drain()
    assert [driver.answer(request) for request in again] == [driver.answer(healthy)] * 3
    assert driver.finish_reason(healthy) == "length"
    assert_clean(driver.engine)


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency"),
    [(1.03, 0, 0), (1, 1.1, 0), (1, 0, 0.7), (1.02, -0.3, 0.45)],
)
@pytest.mark.parametrize("shift", [0, -100])  # repetition treats negative logits otherwise
def test_penalties_follow_transformers_and_openais_formula(
    flat, shift, repetition, presence, frequency
):
    biases = torch.full([TINY["vocab_size"]], -100.0)
    biases[list(LOGITS)] = torch.tensor(list(LOGITS.values())) + shift
    prompt, expected = [10, 15, 10], []
    for _ in range(24):
        context = torch.tensor([prompt + expected])
        [logits] = RepetitionPenaltyLogitsProcessor(float(repetition))(context, biases[None])
        for token, count in Counter(expected).items():
            logits[token] -= presence + frequency * count
        expected.append(int(logits.argmax()))
    assert expected != [int(biases.argmax())] * 24

    driver = Driver(flat)
    asked = {
        "logit_bias": dict(enumerate(biases.tolist())),
        "repetition_penalty": repetition,
        "presence_penalty": presence,
        "frequency_penalty": frequency,
        "max_tokens": 24,
    }
    whole, resumed = driver.add(prompt, **asked), driver.add(prompt, output=expected[:9], **asked)
    driver.drain()
    assert (driver.tokens(whole), driver.tokens(resumed)) == (expected, expected[9:])


def distribution(tokens, temperature):
    weights = {token: math.exp(LOGITS[token] / temperature) for token in tokens}
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


def assert_frequencies(draws, probabilities):
    """Pearson's test, which a right sampler fails once in 10,000 choices of seeds."""
    counts, total = Counter(draws), len(draws)
    assert set(counts) == set(probabilities)
    statistic = sum(
        (counts[key] - p * total) ** 2 / (p * total) for key, p in probabilities.items()
    )
    halves = torch.tensor([len(probabilities) - 1, statistic], dtype=torch.float64) / 2
    assert torch.special.gammaincc(*halves) > 1e-4


def draw(engine, keys, length, **params):
    driver = Driver(engine)
    requests = [
        driver.add([1], max_tokens=length, logit_bias=LOGITS, **key, **params) for key in keys
    ]
    driver.drain()
    return [driver.tokens(request) for request in requests]


@pytest.mark.parametrize(
    ("params", "kept"),
    [
        ({"temperature": 1}, 6),
        ({"temperature": 2}, 6),
        ({"temperature": 0.7, "top_k": 4}, 4),
        ({"temperature": 1, "top_p": 0.8}, 3),  # running sums: 0.44, 0.71, 0.88
        ({"temperature": 1, "min_p": 0.05}, 5),  # the last two have 0.08 and 0.02 of the greatest
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, 2),  # of the top three: 0.51, 0.81
    ],
)
def test_frequencies_match_the_distribution(flat, params, kept):
    answers = draw(flat, [{"seed": seed} for seed in range(64)], 100, **params)
    expected = distribution(list(LOGITS)[:kept], params["temperature"])
    assert_frequencies([token for answer in answers for token in answer], expected)


@pytest.mark.parametrize("neighbours", ["positions", "seed", "choice"])
def test_draws_are_independent_between_neighbouring(flat, neighbours):
    name = "seed" if neighbours == "positions" else neighbours
    answers = draw(flat, [{name: value} for value in range(64)], 100, temperature=1, top_k=3)
    runs = answers if neighbours == "positions" else zip(*answers, strict=True)
    pairs = [pair for run in runs for pair in zip(run[::2], run[1::2], strict=True)]
    single = distribution(list(LOGITS)[:3], 1)
    assert_frequencies(pairs, {(a, b): single[a] * single[b] for a in single for b in single})


def test_a_request_that_fails_in_its_grammar_leaves_its_blocks_cached_unless_they_are_nan(load):
    class Broken:
        def allowed_tokens(self, output, draft):
            raise ValueError("The grammar is too complex.")

    driver = load()
    for prompt, cached_blocks in ([POISON, *PROMPT], 0), (PROMPT, len(PROMPT) // 4):
        request = make_request(prompt)
        driver.scheduler.add(request, Broken())
        driver.drain()
        cause = "grammar is too complex" if cached_blocks else "no usable logits"
        assert cause in driver.updates[request.id][-1].error
        assert len(driver.pool.cached) == cached_blocks
    assert driver.cached_tokens(driver.run(PROMPT, max_tokens=1)) == 16
