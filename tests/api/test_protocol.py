"""Responses have the shapes, and requests the meanings, that OpenAI's clients expect."""

import json
import math
import shutil

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.api import join_chat, user
from warmkv.deployments.api.contract import UnavailableError
from warmkv.engine.errors import OverloadedError, RequestError

ENDLESS = {"ignore_eos": True}
ROUTES = [("/v1/chat/completions", {"messages": user("Hi")}), ("/v1/completions", {"prompt": "Hi"})]


@pytest.mark.parametrize(("path", "body"), ROUTES)
@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}, {"include_usage": True}])
def test_a_stream_has_one_finish_reason_then_usage_if_asked_then_done(
    scripted, path, body, options
):
    _, headers, text = scripted.fetch(path, body | {"stream": True, "stream_options": options})
    *events, done, rest = text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, rest) == ("data: [DONE]", "")
    assert headers["content-type"].startswith("text/event-stream")
    assert headers["x-warmkv-replica"] == "scripted"
    assert all(chunk["id"].endswith(headers["x-request-id"]) for chunk in chunks)
    if options and options["include_usage"]:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    assert not any(chunk.get("usage") for chunk in chunks)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 3 + ["stop"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("failure", "status"),
    [
        (RequestError("No."), 400),
        (OverloadedError("Full."), 429),
        (UnavailableError("Gone."), 503),
        (KeyError("secret"), 500),
    ],
)
def test_a_failure_before_the_first_token_is_a_real_status(scripted, stream, failure, status):
    scripted.fleet.script = [failure]
    with pytest.raises(openai.APIStatusError) as raised:
        scripted.chat("Hi", stream=stream)
    assert raised.value.status_code == status
    assert raised.value.request_id
    assert raised.value.response.headers.get("retry-after") == ("1" if status == 429 else None)
    assert set(raised.value.body) == {"message", "type", "param", "code"}
    assert "secret" not in raised.value.message


def test_a_failure_after_three_tokens_makes_the_sdk_raise(scripted):
    scripted.say("one two three")[-1] = UnavailableError("Every replica is gone.")
    chunks = iter(scripted.chat("Hi", stream=True))
    assert [next(chunks).choices[0].delta.content for _ in range(3)] == ["one", " two", " three"]
    with pytest.raises(openai.APIError, match="Every replica is gone"):
        next(chunks)


def test_health_and_models(scripted):
    assert scripted.post("/health", None) == (200, {"status": "ok"})
    scripted.fleet.health = UnavailableError("No replica can start.")
    status, body = scripted.post("/health", None)
    assert (status, body["error"]["message"]) == (503, "No replica can start.")
    [model] = scripted.client.models.list()
    assert (model.id, model.max_model_len) == (scripted.model, 8192)
    assert scripted.client.models.retrieve(scripted.model) == model
    with pytest.raises(openai.NotFoundError, match=scripted.model):
        scripted.client.completions.create(model="gpt-4o", prompt="Hi")
    assert scripted.post("/v1/completions", None)[0] == 405
    assert scripted.post("/v1/embeddings", {})[1]["error"]["message"].endswith("/v1/embeddings")


def test_every_sampling_field_reaches_the_engine(scripted):
    fields = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "seed": -3,
        "min_tokens": 2,
        "presence_penalty": 0.25,
        "frequency_penalty": -0.5,
        "repetition_penalty": 1.5,
        "logit_bias": {9: -100},
        "stop_token_ids": [11],
        "ignore_eos": True,
    }
    scripted.chat("Hi", max_tokens=9, max_completion_tokens=8, extra_body=fields)
    [request] = scripted.fleet.requests
    assert {name: getattr(request.params, name) for name in fields} == fields
    assert (request.params.max_tokens, request.seed) == (8, -3)


def test_null_and_absent_fields_take_the_models_defaults_and_unknown_ones_are_ignored(serve_tiny):
    nulls = dict.fromkeys(["temperature", "n", "stop", "tools", "stream", "logit_bias", "suffix"])
    harmless = {"user": "me", "store": False, "metadata": {"a": "b"}, "best_of": 1, "zzz": [1]}
    with serve_tiny() as api:
        api.fleet.script = [2]
        for fields in ({}, nulls, harmless, {"temperature": 0, "top_k": -1}):
            api.chat("Hi", extra_body=fields)
        absent, null, unknown, given = (request.params for request in api.fleet.requests)
        assert len({request.seed for request in api.fleet.requests}) == 4
    assert absent == null == unknown
    assert (absent.temperature, absent.top_k) == (0.75, 200)
    assert (absent.top_p, absent.min_p, absent.repetition_penalty) == (0.999, 1e-4, 1.001)
    assert (given.temperature, given.top_k) == (0, -1)


def test_the_tokens_that_a_model_suppresses_are_its_default_logit_bias(
    serve_tiny, chat_model, tmp_path
):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [9, 7, 10**6]}))
    with serve_tiny(model=str(folder)) as api:
        api.fleet.script = [2]
        api.chat("Hi")
        api.chat("Hi", logit_bias={9: 1})
        biases = [request.params.logit_bias for request in api.fleet.requests]
    assert biases == [{7: -100, 9: -100}, {9: 1}]


def test_choices_differ_repeat_with_their_seed_and_count_their_prompt_once(tiny):
    fields = {"n": 3, "seed": 5, "max_tokens": 8, "extra_body": ENDLESS}
    whole = tiny.chat("Count us once. " * 4, **fields)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert whole.usage.completion_tokens == 24

    chunks = list(tiny.chat("Count us once. " * 4, stream=True, **fields))
    own = [[chunk for chunk in chunks if chunk.choices[0].index == index] for index in range(3)]
    assert [join_chat(stream)[1] for stream in own] == texts
    assert all(stream[0].choices[0].delta.role == "assistant" for stream in own)
    alone = tiny.chat("Count us once. " * 4, **fields | {"n": 1})
    assert alone.choices[0].message.content == texts[0]
    assert alone.usage.prompt_tokens == whole.usage.prompt_tokens


def test_choices_compute_their_prompts_blocks_once(tiny, monkeypatch):
    runner, computed = tiny.fleet.engine.loop.call(lambda engine: engine.runner).result(), []
    launch = runner.launch

    def counting_launch(plan):
        computed.extend(chunk.stop - chunk.start for chunk in plan)
        return launch(plan)

    monkeypatch.setattr(runner, "launch", counting_launch)
    tiny.complete(list(range(20, 20 + 8 * 16 + 1)), n=4, max_tokens=1)
    assert sum(computed) == 8 * 16 + 4


@pytest.mark.parametrize("prompts", [["one", "three"], [[20, 21], [22, 23, 24]]])
def test_a_list_of_prompts_gives_n_choices_for_each_in_order(tiny, prompts):
    fields = {"n": 2, "seed": 1, "max_tokens": 4, "echo": True}
    together = tiny.complete(prompts, **fields)
    apart = [tiny.complete(prompt, **fields) for prompt in prompts]
    assert [choice.index for choice in together.choices] == [0, 1, 2, 3]
    assert [c.text for c in together.choices] == [c.text for one in apart for c in one.choices]
    assert together.usage.prompt_tokens == sum(one.usage.prompt_tokens for one in apart)


def test_chat_logprobs_spell_the_answer_and_stay_finite_under_a_mask(tiny):
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": "é🦙"}}}
    fields = {"logprobs": True, "top_logprobs": 20, "response_format": schema, "seed": 0}
    fields["logit_bias"] = {4: -100}  # no reasoning
    [choice] = tiny.chat("Hi", **fields).choices
    *spelled, _ = entries = choice.logprobs.content
    assert bytes(byte for entry in spelled for byte in entry.bytes).decode() == '"é🦙"'
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert values == sorted(values, reverse=True)
        assert len(values) == 20
        assert all(map(math.isfinite, [entry.logprob, *values]))
    chunks = tiny.chat("Hi", stream=True, **fields)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


def test_logprobs_of_zero_still_reports_the_chosen_tokens(tiny):
    [choice] = tiny.complete("Hi", logprobs=0, max_tokens=3, extra_body=ENDLESS).choices
    scores = choice.logprobs
    pairs = zip(scores.tokens, scores.token_logprobs, strict=True)
    assert scores.top_logprobs == [{token: logprob} for token, logprob in pairs]
    assert len(scores.tokens) == 3
    assert tiny.complete("Hi", max_tokens=1).choices[0].logprobs is None
    [entry] = tiny.chat("Hi", logprobs=True, max_tokens=1).choices[0].logprobs.content
    assert entry.top_logprobs == []


def test_echo_scores_a_prompt_as_transformers_does_cold_and_warm(tiny, chat_model):
    text = "Score this prompt, naïvely and at some length."
    fields = {"echo": True, "logprobs": 2, "max_tokens": 0}
    cold = tiny.complete(text, **fields)
    assert tiny.complete(text, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 0
    [choice] = cold.choices
    assert tiny.complete(text, **fields).choices == [choice]
    [chunk] = tiny.complete(text, stream=True, **fields)
    assert chunk.choices == [choice]
    assert (choice.text, choice.finish_reason, cold.usage.completion_tokens) == (text, "length", 0)

    tokens = torch.tensor(tiny.post("/tokenize", {"prompt": text})[1]["tokens"])
    logits = AutoModelForCausalLM.from_pretrained(chat_model)(tokens[None]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, tokens[1:, None]).view(-1).tolist()
    scores = choice.logprobs
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected, abs=0.02)
    for token, offset in list(zip(scores.tokens, scores.text_offset, strict=True))[2:]:
        assert token.startswith("bytes:") or text.startswith(token, offset)
