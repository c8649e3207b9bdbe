"""The fields and routes that programs written for vLLM use."""

import re

import openai
import pytest

from tests.support.api import chat_both_ways, user, wait_until
from tests.support.chat_model import END, MARKERS

THINK, THINK_CLOSE = 4, 5
CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"


def byte(character):
    return 8 + ord(character)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ["yes", "no way"], "yes|no way"),
        ("regex", r"^[0-9]{3}/[ab]$", "[0-9]{3}/[ab]"),
        ("json", '{"enum": [1, 2]}', "[12]"),
        ("grammar", 'root ::= "a" digit\ndigit ::= [0-9]', "a[0-9]"),
        ("grammar", 'start: "a" DIGIT\nDIGIT: /[0-9]/', "a[0-9]"),
    ],
)
def test_structured_outputs_and_the_guided_fields(tiny, kind, value, pattern):
    for fields in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
        assert re.fullmatch(pattern, tiny.complete("Hi", extra_body=fields).choices[0].text)
        reply = tiny.chat("Hi", logit_bias={THINK: -100}, extra_body=fields)
        assert re.fullmatch(pattern, reply.choices[0].message.content)


def test_token_ids_are_those_that_the_engine_saw_and_drew(scripted):
    script, extras = scripted.say("<think>Hm.</think> Hi"), {"return_token_ids": True}
    whole = scripted.chat("Hi", extra_body=extras)
    chunks = list(scripted.chat("Hi", stream=True, extra_body=extras))
    prompt = scripted.fleet.requests[0].prompt.tolist()
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == prompt
    assert not hasattr(chunks[1], "prompt_token_ids")
    streamed = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    assert whole.choices[0].token_ids == streamed == script
    [choice] = scripted.complete([5, 6], extra_body=extras).choices
    assert (choice.prompt_token_ids, choice.token_ids) == ([5, 6], script)


def test_reasoning_has_both_names_on_the_way_out_and_in(serve_tiny):
    template = "{% for m in messages %}({{ m.reasoning_content }}){% endfor %}"
    with serve_tiny(chat_template=template + "{{ reasoning_effort }} {{ enable_thinking }}") as api:
        api.fleet.script = [THINK, byte("a"), THINK_CLOSE, byte("b"), END]
        reply = api.chat([{"role": "assistant", "reasoning": "so"}], reasoning_effort="none")
        assert api.last_prompt() == "(so)none False"
        hidden = api.chat("Hi", extra_body={"include_reasoning": False}).choices[0].message
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("a", "a", "b")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3
    assert (hasattr(hidden, "reasoning"), hidden.content) == (False, "b")


@pytest.mark.parametrize("prefill", ["", MARKERS[0]])
@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("form", [{}, {"guided_choice": ["xx"]}], ids=["free", "in a grammar"])
def test_reasoning_ends_at_its_budget(tiny, prefill, budget, form):
    extras = {"thinking_token_budget": budget, "chat_template_kwargs": {"prefill": prefill}}
    reasoning, content, _, _ = chat_both_ways(
        tiny,
        "Hi",
        max_tokens=budget + 3 + (not prefill),
        logit_bias={THINK: -100 if prefill else 100, byte("x"): 60},
        extra_body=extras | form,
    )
    assert reasoning == ("x" if prefill or form else MARKERS[0]) * budget
    assert content == "xx" or not form


def test_only_allowed_tokens_are_drawn_and_no_bad_word(tiny):
    words = tiny.post("/tokenize", {"prompt": "xy", "add_special_tokens": False})[1]["tokens"][1:]
    fields = {"allowed_token_ids": [*words, END], "ignore_eos": True, "return_token_ids": True}
    free, barred = (
        tiny.complete("Hi", seed=1, max_tokens=99, extra_body=fields | more).choices[0]
        for more in ({}, {"bad_words": ["xy"], "min_tokens": 99, "ignore_eos": False})
    )
    assert set(free.token_ids) == {*words, END}
    assert "xy" in free.text
    assert re.fullmatch("y*x*", barred.text)
    assert len(barred.text) == 99


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("allowed", "fields", "other"),
    [
        (END, {"min_tokens": 1}, "min_tokens"),
        (byte("a"), {"guided_choice": ["b"], "bad_words": ["xyz"]}, "the schema or grammar"),
    ],
)
def test_restrictions_that_leave_no_token_are_named(tiny, allowed, fields, other, stream):
    with pytest.raises(openai.BadRequestError, match=f"because of allowed_token_ids and {other}"):
        tiny.complete("Hi", stream=stream, extra_body={"allowed_token_ids": [allowed], **fields})


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 192}, slice(-8000, None)),
    ],
)
def test_a_prompt_beyond_the_context_is_truncated(scripted, fields, kept):
    text = " ".join(map(str, range(30_000)))
    assert scripted.post(COMPLETION, {"prompt": text, **fields})[0] == 200
    tokens = scripted.post("/tokenize", {"prompt": text})[1]["tokens"]
    assert scripted.fleet.requests[0].prompt.tolist() == tokens[kept]


def test_fields_that_were_ignored_or_empty_are_still_served(scripted):
    empty = {"allowed_token_ids": [], "guided_json": {}, "reasoning_effort": "", "priority": "high"}
    messages = [{"role": "user", "content": "Hi", "reasoning": {"effort": 1}}]
    assert scripted.post(CHAT, {"messages": messages, "prompt_logprobs": False, **empty})[0] == 200
    scripted.chat("Hi", extra_body={"priority": -3})
    assert [it.priority for it in scripted.fleet.requests] == [0, -3]


@pytest.fixture
def scored_rows(tiny, monkeypatch):
    """How many prompt positions the engine has scored."""
    runner, rows = tiny.fleet.engine.loop.call(lambda engine: engine.runner).result(), []
    score = runner._score_prompt

    def counting(chunk, hidden):
        rows.append(len(hidden))
        return score(chunk, hidden)

    monkeypatch.setattr(runner, "_score_prompt", counting)
    return rows


def scores(tiny, prompts, **fields):
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0, **fields}
    return [it["logprobs"] for it in tiny.post(COMPLETION, body)[1]["choices"]]


def test_a_context_is_scored_once_for_all_its_choices_with_the_same_bits(tiny, scored_rows):
    context = [10 + n % 97 for n in range(250)]
    prompts = [[*context, 20 + n, 30] for n in range(4)]
    alone = [scores(tiny, it, cache_salt=f"alone {n}")[0] for n, it in enumerate(prompts)]
    assert sum(scored_rows) == 4 * 252
    for salt, batches in (("together", [prompts]), ("in turn", [[it] for it in prompts])):
        scored_rows.clear()
        assert [it for batch in batches for it in scores(tiny, batch, cache_salt=salt)] == alone
        assert sum(scored_rows) == 252 + 3 * 12
    scored_rows.clear()
    assert scores(tiny, prompts[0], n=64, cache_salt="many") == alone[:1] * 64
    assert sum(scored_rows) == 252


def test_a_reset_forgets_the_callers_scores_alone(tiny, scored_rows):
    def rows(key):
        scored_rows.clear()
        body = {"prompt": list(range(50, 90)), "max_tokens": 1, "prompt_logprobs": 0}
        assert tiny.post(COMPLETION, body, key=key)[0] == 200
        return sum(scored_rows)

    keys = ["key-of-alice", "key-of-bob"]
    first = [rows(key) for key in keys]
    wait_until(lambda: tiny.post("/reset_prefix_cache", b"")[1]["success"])
    assert [rows(key) for key in keys] == [first[0], 0]


def test_prompt_logprobs_have_vllms_shape_and_echos_values(tiny):
    reply = tiny.post(CHAT, {"messages": user("Hi"), "max_tokens": 1, "prompt_logprobs": 2})[1]
    prompt = tiny.post("/tokenize", {"messages": user("Hi")})[1]["tokens"]
    [echoed] = scores(tiny, prompt)
    first, *rest = reply["prompt_logprobs"]
    own = [at[str(token)]["logprob"] for token, at in zip(prompt[1:], rest, strict=True)]
    assert [first, *own] == echoed["token_logprobs"]
    assert all({1, 2} <= {entry["rank"] for entry in at.values()} for at in rest)


def test_small_routes(serve_tiny):
    with serve_tiny(model_aliases="gpt-4o") as api:
        assert api.fetch("/health", method="HEAD")[0] == 200
        assert re.fullmatch(r"\d+\.\d+.*", api.post("/version", None)[1]["version"])
        listed = api.post("/v1/models/", None)[1]["data"]
        assert [model["id"] for model in listed] == [api.model, "gpt-4o"]
        assert api.post("/tokenize", {"model": "gpt-4o", "prompt": "a"})[0] == 200
        assert "only generates" in api.post("/v1/embeddings", {})[1]["error"]["message"]


def test_only_allowed_origins_pass_the_preflight_and_can_read_errors(serve_tiny, monkeypatch):
    monkeypatch.setenv("WARMKV_API_KEY", "a-long-secret")
    with serve_tiny(allowed_origins='["https://app.example/"]') as api:

        def preflight(origin):
            asked = {"Access-Control-Request-Method": "POST", "Origin": origin}
            asked["Access-Control-Request-Headers"] = "authorization"
            return api.fetch(CHAT, key="", headers=asked, method="OPTIONS")[0]

        assert [preflight("https://app.example"), preflight("https://other.example")] == [200, 400]
        status, headers, _ = api.fetch(CHAT, {}, headers={"Origin": "https://app.example"})
        assert (status, headers["access-control-allow-origin"]) == (401, "https://app.example")
        assert api.post("/tokenize", {"prompt": "a"}, key="a-long-secret")[0] == 200


def test_credentials_are_allowed_only_when_asked_for(serve_tiny):
    for allows, header in ((False, None), (True, "true")):
        with serve_tiny(allowed_origins="https://app.example", allow_credentials=allows) as api:
            headers = api.fetch("/v1/models", headers={"Origin": "https://app.example"})[1]
            assert headers["access-control-allow-credentials"] == header


def test_a_root_path_may_reach_the_server_or_be_cut_by_its_proxy(serve_tiny, monkeypatch):
    monkeypatch.setenv("WARMKV_API_KEY", "a-long-secret")
    with serve_tiny(root_path="/llm/") as api:
        for root in ("", "/llm"):
            assert [api.fetch(root + it)[0] for it in ("/health", "/v1/models")] == [200, 401]
            assert api.fetch(f"{root}/v1/models", key="a-long-secret")[0] == 200
