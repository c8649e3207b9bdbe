"""The offline class, on the real model."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.api import user
from tests.support.engines import assert_clean
from tests.support.models import SMOL
from warmkv import LLM, SamplingParams, StructuredOutputsParams
from warmkv.engine.errors import RequestError, StartupError

GREEDY = SamplingParams(temperature=0, max_tokens=8)
QUESTION = user("What is the capital of France?")


@pytest.fixture(scope="module")
def loaded():
    return LLM(SMOL, device="cpu", kv_cache_tokens=1024)


@pytest.fixture
def llm(loaded):
    yield loaded
    assert_clean(loaded._engine)


def test_a_chat_answers_as_transformers_does_and_is_cached_the_second_time(llm, capsys):
    [first], [second] = llm.chat(QUESTION, GREEDY), llm.chat([QUESTION], GREEDY, use_tqdm=False)
    tokenizer = llm.get_tokenizer()
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    reference = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    [tokens] = reference.generate(**prompt, do_sample=False, max_new_tokens=8).tolist()
    [output] = first.outputs
    assert first.prompt_token_ids + output.token_ids == tokens
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert "Paris" in output.text
    assert second.outputs == first.outputs
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 32)
    assert "1/1" in capsys.readouterr().err


def test_every_form_of_prompt_gives_the_same_answer(llm):
    text = "One, two, three,"
    tokens = llm.get_tokenizer().encode(text)
    results = llm.generate([text, {"prompt": text}, {"prompt_token_ids": tokens}, tokens], GREEDY)
    results += llm.generate(text, GREEDY) + llm.generate(tokens, GREEDY)
    assert [result.prompt for result in results] == [text, text, None, None, text, None]
    assert len({result.outputs[0].text for result in results}) == 1
    assert llm.generate([]) == []


def test_each_prompt_follows_its_own_parameters(llm):
    params = [
        SamplingParams(temperature=0, stop="five"),
        SamplingParams(temperature=0, stop_token_ids=llm.get_tokenizer().encode(",")),
        SamplingParams(n=2, seed=0, temperature=2, max_tokens=3, logprobs=2, prompt_logprobs=0),
    ]
    by_string, by_token, scored = llm.generate(["One, two, three,"] * 3, params)
    [output] = by_string.outputs
    assert (output.text, output.finish_reason, output.stop_reason) == (" four, ", "stop", "five")
    [output] = by_token.outputs
    assert (output.text, output.stop_reason) == (" four", output.token_ids[-1])

    assert scored.outputs[0].token_ids != scored.outputs[1].token_ids
    for output in scored.outputs:
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        assert output.cumulative_logprob == sum(at[token].logprob for token, at in pairs)
        assert all({1, 2} <= {entry.rank for entry in at.values()} for at in output.logprobs)
    assert scored.prompt_logprobs[0] is None
    spelled = [entry.decoded_token for at in scored.prompt_logprobs[1:] for entry in at.values()]
    assert "".join(spelled) == ", two, three,"
    assert [next(iter(at)) for at in scored.prompt_logprobs[1:]] == scored.prompt_token_ids[1:]


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        (["fine", "word " * 2000], "maximum context length is 1024"),
        (["fine", ""], "empty"),
        (["\ud800"], "surrogate"),
        ([{"text": "Hi"}], "prompt_token_ids"),
        ([None], "text or the model's token ids"),
    ],
)
def test_a_bad_prompt_is_named_and_leaves_nothing_queued(llm, prompts, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate(prompts)


def test_an_interrupted_call_leaves_the_engine_usable(llm, monkeypatch):
    def interrupt(plan):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.runner, "launch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["One", "Two"])
    assert llm.generate("One, two, three,", GREEDY)[0].outputs[0].text.startswith(" four")


def test_a_misspelt_setting_is_named():
    with pytest.raises(StartupError, match="Did you mean 'max_model_len'"):
        LLM(SMOL, max_model_length=100)


def test_a_token_that_arrives_with_the_one_that_ends_a_stop_string_is_dropped(llm, monkeypatch):
    [[whole]] = (result.outputs for result in llm.generate("One, two, three,", GREEDY))
    step = llm._engine.step

    def two_steps():  # as on a GPU, when a step in flight is collected with the next
        first, second = step(), step()
        return second._replace(updates=first.updates + second.updates)

    monkeypatch.setattr(llm._engine, "step", two_steps)
    params = SamplingParams(temperature=0, stop=whole.text[:2])
    assert llm.generate("One, two, three,", params)[0].outputs[0].finish_reason == "stop"


def test_structured_outputs_are_enforced_and_what_cannot_be_is_checked(llm):
    def answer(**form):
        params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(**form))
        return llm.chat(QUESTION, params)[0].outputs[0]

    assert answer(choice=["Lyon", "Nice"]).text in ("Lyon", "Nice")
    twice = answer(json={"const": [1, 1], "uniqueItems": True})
    assert twice.finish_reason == "error"
    assert "uniqueItems" in twice.stop_reason
    with pytest.raises(RequestError, match="unclosed character class"):
        answer(regex="[a")


def test_a_shared_context_is_scored_once_with_the_same_bits(llm):
    prompts = [[*range(500, 540), last] for last in (7, 8)]
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    _, shared = llm.generate(prompts, params)
    [alone] = llm.generate(prompts[1], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert (shared.num_cached_tokens, alone.num_cached_tokens) == (32, 0)
    for token, one, other in zip(
        prompts[1], shared.prompt_logprobs, alone.prompt_logprobs, strict=True
    ):
        assert (one and one[token].logprob) == (other and other[token].logprob)
