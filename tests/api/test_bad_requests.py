"""A bad request gets a quick 4xx that names its cause, and disturbs no other."""

import gzip
import json
import zlib
from urllib.request import Request, urlopen

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from tests.support.api import WEATHER, serve_api, user
from warmkv.deployments.api.jobs import MAX_LOGPROB_ENTRIES, MAX_TOKENIZED
from warmkv.deployments.api.schemas import MAX_BODY_BYTES
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.request import TokenLimits

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": user("Hi")}, COMPLETION: {"prompt": "Hi"}}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


BAD_ANYWHERE = {
    "temperature": [-0.1, 2.1, "hot", [1]],
    "top_p": [-1, 1.5],
    "top_k": [-2, 2**40, 1.5],
    "min_p": [2],
    "n": [0, 129],
    "seed": [2**64, "x"],
    "max_tokens": [-1, 1024, 10**30],
    "min_tokens": [-1, 10**6],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [{"9": 101}, {"-1": 1}, {"999": 1}, {"x": 1}, dict.fromkeys(range(1025), 0)],
    "stop": ["", [1], ["x"] * 33, "x" * 1025],
    "stop_token_ids": [[999], [-1], [1] * 1025, 2],
    "stream_options": [1],
    "cache_salt": [1, "x" * 1025],
    "response_format": [
        {"type": "yaml"},
        {"type": "json_schema"},
        json_schema({"type": "colour"}),
        json_schema({"$ref": "#/$defs/missing"}),
        json_schema({"type": "integer", "minimum": 2, "maximum": 1}),
        json_schema({"description": "x" * 2**18}),
    ],
    "suffix": ["end"],
    "best_of": [2],
    "prompt_logprobs": [-1, 21],
    "guided_json": ["{", "[]", {"type": "colour"}],
    "guided_regex": ["[a"],
    "guided_grammar": ["root ::= (", "start: missing"],
    "structured_outputs": [
        {"regex": "a", "choice": ["a"]},
        {"choice": []},
        {"structural_tag": "a"},
    ],
    "use_beam_search": [True],
    "thinking_token_budget": [-2, 1.5],
    "allowed_token_ids": [[999], [-1], 1],
    "bad_words": [[""], ["x"] * 129, "x", ["x" * 257]],
    "truncate_prompt_tokens": [0, -2],
}
BAD = {
    CHAT: {
        "messages": [
            None,
            [],
            "Hi",
            [{"role": "king", "content": "Hi"}],
            user(5),
            user([{"type": "image_url", "image_url": {"url": "data:,"}}]),
            user([{"type": "text"}]),
            user("") * 4097,
            user("long " * 300),
        ],
        "max_completion_tokens": [0, 1024],
        "top_logprobs": [21, 1],
        "tools": [
            [WEATHER, WEATHER],
            [tool(name='"')],
            [{"type": "web_search"}],
            [WEATHER] * 513,
        ],
        "tool_choice": ["required", "any", tool()],
        "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}, {"tokenize": True}],
        "chat_template": ["{{ 1 }}"],
        "functions": [[WEATHER["function"]]],
        "echo": [True],
        "reasoning_effort": ["great"],
    },
    COMPLETION: {
        "prompt": [None, [], [[]], [-1], [999], [2**40], [1.5], [True], [1, "a"], ["a"] * 257],
        "logprobs": [-1, 21],
    },
}


@pytest.mark.parametrize("path", [CHAT, COMPLETION])
def test_each_bad_field_is_named_and_leaves_a_running_stream_alone(tiny, path):
    def healthy(**fields):
        return tiny.complete(
            "Hi", seed=1, max_tokens=200, extra_body={"ignore_eos": True}, **fields
        )

    stream = healthy(stream=True)
    for name, values in (BAD_ANYWHERE | BAD[path]).items():
        for value in values:
            status, body = tiny.post(path, GOOD[path] | {name: value, "stream": True})
            assert (status, body["error"]["param"]) == (400, name), (value, body)
    assert "".join(chunk.choices[0].text for chunk in stream) == healthy().choices[0].text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (rb'{"prompt": "\ud800"}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": 1e999}', "temperature must be"),
        (b'{"prompt": "Hi", "x": ' + b"[" * 201 + b"]" * 201 + b"}", "recursion limit"),
        ({"prompt": ["a"] * 3, "n": 128}, "Prompts times n"),
        ({"prompt": [[1]] * 256, "max_tokens": 1000, "logprobs": 20}, "logprobs; the limit"),
        ({"prompt": "Hi", "min_tokens": 2, "response_format": {"type": "json_object"}}, "min_tok"),
    ],
    ids=range(10),
)
def test_a_malformed_or_excessive_body_says_what_is_wrong(tiny, body, cause):
    status, response = tiny.post(COMPLETION, body)
    assert status == 400
    assert cause in response["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, COMPLETION])
def test_more_choices_than_the_queue_could_ever_hold_are_a_400_and_no_429(chat_model, path):
    settings = ServerSettings(model=str(chat_model), max_queued_requests=3)
    spec = read_spec(settings)
    with serve_api(settings, spec, TokenLimits(spec.vocab_size, 1024)) as api:
        status, response = api.post(path, GOOD[path] | {"n": 4})
    assert (status, response["error"]["param"]) == (400, "n")
    assert "must not exceed 3" in response["error"]["message"]


def test_a_body_over_the_limit_is_refused_before_it_is_sent(tiny):
    with tiny.connect(COMPLETION, {}, length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_chunked_body_is_refused_once_it_passes_the_limit(scripted):
    parts = iter([b" " * MAX_BODY_BYTES, b" "])
    with pytest.raises(OSError, match="413") as raised:
        urlopen(Request(scripted.url + COMPLETION, parts))
    assert "larger than the limit" in json.load(raised.value)["error"]["message"]


def test_a_prompt_of_megabytes_is_refused_from_its_beginning(scripted):
    status, body = scripted.post(COMPLETION, {"prompt": "word " * 1_500_000})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert "in its first 66048 characters" in body["error"]["message"]


def test_a_text_of_megabytes_is_not_tokenized_for_counting(scripted):
    status, body = scripted.post("/tokenize", {"prompt": "1" * (MAX_TOKENIZED + 1)})
    assert (status, body["error"]["param"]) == (400, "prompt")


def test_a_chat_with_no_length_is_cut_to_the_logprobs_limit_and_not_refused(serve_tiny):
    with serve_tiny(limits=TokenLimits(512, 131_072)) as api:
        api.fleet.script = [RuntimeError("The request got as far as the fleet.")]
        api.post(CHAT, GOOD[CHAT] | {"n": 2, "logprobs": True, "top_logprobs": 20})
        assert api.fleet.requests[0].params.max_tokens == MAX_LOGPROB_ENTRIES // (2 * 21)


def test_a_long_text_of_few_tokens_is_served(scripted):
    assert scripted.complete(" " * 100_000).usage.prompt_tokens < 8192


@pytest.mark.parametrize(
    "path", [CHAT, COMPLETION, "/tokenize", "/detokenize", "/v1/responses", "/v1/messages"]
)
@pytest.mark.parametrize("mode", list(GenerationMode))
def test_generated_requests_find_no_server_error(tiny, path, mode):
    description = schemathesis.openapi.from_dict(tiny.post("/openapi.json", None, key="")[1])
    statuses = []

    @seed(0)
    @settings(
        max_examples=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(description[path]["POST"].as_strategy(generation_mode=mode))
    def send(case):
        if isinstance(case.body, dict):
            # Otherwise nearly every request would end at the model's name, or run to the limit.
            case.body.pop("model", None)
            if path == "/v1/responses" and len(statuses) % 2:
                kept = ("instructions", "metadata", "stream", "text", "reasoning", "include")
                case.body = {"input": "Hi"} | {k: v for k, v in case.body.items() if k in kept}
            limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
            if case.body.get(limit) is None or path == "/v1/messages":
                case.body[limit] = 8
        headers = {"Authorization": f"Bearer {tiny.key}"}
        response = case.call(base_url=tiny.url, headers=headers, timeout=240)
        case.validate_response(response, checks=[not_a_server_error])
        assert 'data: {"error"' not in response.text
        assert "event: error" not in response.text
        statuses.append(response.status_code)

    send()
    assert (200 if mode == GenerationMode.POSITIVE else 400) in statuses


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 1280}, "from 1 to 128, not 1280"),
        ({"logit_bias": dict.fromkeys(range(10240), 0)}, "10240 entries; the limit is 1024"),
        ({"messages": user("") * 5000}, "5000 entries; the limit is 4096"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [0] * 512}] * 600},
            "307200 parts and tool calls in all; the limit is 16384",
        ),
        (
            {"response_format": json_schema({"properties": {"a": {"pattern": "(?<=a)b"}}})},
            "at #/properties/a cannot be enforced: regex parse error: (?<=a)b error: look-around",
        ),
        (
            {"response_format": json_schema({"items": {"pattern": "[a"}})},
            "at #/items cannot be enforced: regex parse error: [a error: unclosed character class",
        ),
        (
            {"response_format": json_schema({"properties": dict.fromkeys(range(5000), True)})},
            "response_format: The object at # has 5000 optional properties; the limit is 1000",
        ),
    ],
    ids=range(7),
)
def test_a_refusal_has_the_real_limit_or_the_whole_reason(scripted, fields, message):
    status, body = scripted.post(CHAT, GOOD[CHAT] | fields)
    assert status == 400
    assert message in body["error"]["message"]


def test_a_text_for_counting_is_limited_by_its_bytes(scripted):
    text = json.dumps({"prompt": "漢" * 2_000_000}, ensure_ascii=False).encode()
    assert "6000000 bytes; the limit is" in scripted.post("/tokenize", text)[1]["error"]["message"]


@pytest.mark.parametrize(
    ("encoding", "pack", "status", "cause"),
    [
        ("gzip", gzip.compress, 200, ""),
        ("Deflate", zlib.compress, 200, ""),
        ("utf-8", bytes, 200, ""),
        ("gzip", lambda text: gzip.compress(text + b" " * MAX_BODY_BYTES), 413, "larger than"),
        ("gzip", lambda text: gzip.compress(text)[:-9], 400, "cut short"),
        ("gzip", bytes, 200, ""),
        ("gzip", lambda text: text[1:], 400, "not valid gzip"),
        ("gzip", lambda text: gzip.compress(text[:9]) + gzip.compress(text[9:]) + b"\0", 200, ""),
        ("gzip", lambda text: gzip.compress(b" " * (MAX_BODY_BYTES // 2)) * 3, 413, "larger than"),
        ("gzip", lambda text: gzip.compress(text) + gzip.compress(b"") * 999, 400, "members"),
        ("br", gzip.compress, 415, "'br' is not supported"),
    ],
)
def test_a_compressed_body_is_read_or_refused_by_name(scripted, encoding, pack, status, cause):
    body = pack(json.dumps(GOOD[CHAT]).encode())
    found, _, text = scripted.fetch(CHAT, body, headers={"Content-Encoding": encoding})
    assert found == status
    assert cause in text
