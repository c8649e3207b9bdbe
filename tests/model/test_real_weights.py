"""SmolLM2-135M-Instruct against transformers in float32. `pytest -s` prints the figures."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.accuracy import RUNS, errors, save_with_outliers
from tests.support.kernels import needs_integers
from tests.support.logits import load_decoder, logits_of, perplexity
from tests.support.models import MODEL_DATA, SMOL
from warmkv.engine.models.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def folder():
    return Checkpoint.find(SMOL).folder(with_weights=True)


@pytest.fixture(scope="module")
def tokens(folder):
    text = (MODEL_DATA / "alice.txt").read_text()
    return torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text)[:2000])


@pytest.fixture(scope="module")
def expected(folder, tokens):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")(tokens[None]).logits[0]


@pytest.fixture(scope="module")
def decoder():
    return load_decoder(SMOL, threads=2)


def compare(label, logits, expected, tokens):
    """The greatest difference of a logit, and the relative rise in perplexity."""
    error = (logits - expected).abs_().max().item()
    before, after = perplexity(expected, tokens), perplexity(logits, tokens)
    print(f"\n{label}: logits within {error:.2g}; perplexity {before:.4f} -> {after:.4f}")
    return error, after / before - 1


@pytest.mark.parametrize("length", [12, 2000])
def test_with_a_float32_cache_every_logit_is_within_a_thousandth(decoder, tokens, expected, length):
    logits = logits_of(decoder, tokens[:length])
    assert len(logits) == length
    error, _ = compare(f"float32 cache, {length}", logits, expected[:length], tokens[:length])
    assert error < 1e-3


def test_a_float16_cache_leaves_perplexity_as_it_is(decoder, tokens, expected):
    _, rise = compare("float16 cache", logits_of(decoder, tokens, torch.float16), expected, tokens)
    assert abs(rise) < 1e-3


def test_int8_raises_perplexity_by_under_one_percent(tokens, expected):
    logits = logits_of(load_decoder(SMOL, threads=2, quantization="int8"), tokens, torch.float16)
    error, rise = compare("int8", logits, expected, tokens)
    assert error > 0.1, "the weights were not rounded"
    assert rise < 0.01


@needs_integers
def test_the_default_has_under_half_the_error_of_bfloat16_even_with_outliers(
    folder, tokens, expected, tmp_path
):
    """The outliers are powers of two, which change no result in floating point."""
    text, wanted = tokens[:320], expected[:320]
    theirs = errors(RUNS["transformers-bfloat16"](folder, text), wanted, text)
    plain = errors(RUNS["int16"](folder, tokens), expected, tokens)
    spiked = errors(RUNS["int16"](save_with_outliers(folder, tmp_path), text), wanted, text)
    print(f"\nbfloat16: {theirs}\nint16: {plain}\nint16 with outliers: {spiked}")
    assert 0 < plain.logprob < theirs.logprob / 2
    assert 0 < spiked.logprob < theirs.logprob / 2


@needs_integers
def test_w8a8_is_no_further_from_the_model_than_q8_0(folder, tokens, expected):
    text, wanted = tokens[:640], expected[:640]
    ours, theirs = (errors(RUNS[name](folder, text), wanted, text) for name in ("w8a8", "q8_0"))
    print(f"\nw8a8: {ours}\nQ8_0: {theirs}")
    assert theirs.kl / 2 < ours.kl <= theirs.kl
