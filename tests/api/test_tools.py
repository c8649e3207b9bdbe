"""Tool calls, reasoning and JSON: parsed from scripted tokens, and forced on a random model."""

import json

import jsonschema
import openai
import pytest

from tests.support.api import LLAMA3_TEMPLATE, WEATHER, chat_both_ways, user
from tests.support.chat_model import END, MARKERS

OSLO = '{"city": "Oslo", "note": "} </tool_call> \\" é"}'
HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
THINK, THINK_CLOSE = 4, 5
PLAN = {
    "$defs": {"step": {"type": "integer", "minimum": 1, "maximum": 9}},
    "type": "object",
    "properties": {
        "steps": {"type": "array", "items": {"$ref": "#/$defs/step"}, "maxItems": 3},
        "title": {"type": "string", "maxLength": 4},
    },
    "required": ["steps", "title"],
    "additionalProperties": False,
}
PLAN_FORMAT = {"type": "json_schema", "json_schema": {"name": "plan", "schema": PLAN}}
TOOLS = [
    WEATHER,
    {"type": "function", "function": {"name": "plan", "parameters": PLAN}},
    {"type": "function", "function": {"name": "now"}},
]
SCHEMAS = {"weather": WEATHER["function"]["parameters"], "plan": PLAN, "now": {"const": {}}}


def assert_calls_fit(calls):
    assert calls
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


def test_auto_sorts_reasoning_content_and_parallel_calls(scripted):
    scripted.say(f"<think>\nHm.\n</think>\n\nLet me look.\n{HERMES_CALL}\n{HERMES_CALL}")
    calls = [("weather", OSLO)] * 2
    reply = chat_both_ways(scripted, "Hi", tools=TOOLS)
    assert reply == ("Hm.", "Let me look.", calls, "tool_calls")
    assert chat_both_ways(scripted, "Hi", tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
    assert not any(request.grammar for request in scripted.fleet.requests)


def test_none_leaves_a_call_as_text(scripted):
    scripted.say(HERMES_CALL)
    reply = chat_both_ways(scripted, "Hi", tools=TOOLS, tool_choice="none")
    assert reply == ("", HERMES_CALL, [], "stop")


def test_a_call_cut_at_any_token_ends_with_length(scripted):
    tokens = scripted.say(HERMES_CALL)[:-1]
    for length in range(1, len(tokens) + 1):
        _, content, calls, reason = chat_both_ways(scripted, "Hi", tools=TOOLS, max_tokens=length)
        assert reason == "length"
        if calls:
            [(name, arguments)] = calls
            assert (name, content) == ("weather", "")
            assert OSLO.startswith(arguments)
        else:
            assert content == scripted.tokenizer.decode(tokens[:length])
    assert calls == [("weather", OSLO)]


def test_a_stop_string_waits_for_the_end_of_a_call(scripted):
    scripted.say(f"{HERMES_CALL}To Oslo, then.")
    reply = chat_both_ways(scripted, "Hi", tools=TOOLS, stop="Oslo")
    assert reply == ("", "To ", [("weather", OSLO)], "tool_calls")


def test_a_call_that_the_model_leaves_unfinished_is_an_incomplete_item(scripted):
    scripted.say(HERMES_CALL[: HERMES_CALL.index("Oslo")])
    tools = [{"type": "function", **WEATHER["function"]}]
    [item] = scripted.post("/v1/responses", {"input": "Hi", "tools": tools})[1]["output"]
    assert (item["type"], item["status"]) == ("function_call", "incomplete")


def test_tools_with_more_keys_than_the_context_has_tokens_are_not_rendered(scripted):
    parameters = {"properties": dict.fromkeys(map(str, range(9000)), True)}
    with pytest.raises(openai.BadRequestError, match=r"alone have \d+ keys") as raised:
        scripted.chat("Hi", tools=[{"function": {"name": "f", "parameters": parameters}}])
    assert raised.value.code == "context_length_exceeded"


def test_a_template_may_open_the_reasoning_itself(scripted):
    scripted.say("Hm.</think>Yes.")
    variables = {"chat_template_kwargs": {"prefill": "<think>\n"}}
    assert chat_both_ways(scripted, "Hi", extra_body=variables) == ("Hm.", "Yes.", [], "stop")


def test_llama_3_calls_are_bare_objects(serve_tiny):
    with serve_tiny(chat_template=LLAMA3_TEMPLATE) as api:

        def reply_to(text):
            api.fleet.script = [*(8 + byte for byte in text.encode()), END]
            return chat_both_ways(api, "Hi", tools=TOOLS)[1:]

        call = f'{{"name": "weather", "parameters": {OSLO}}}'
        assert reply_to(call) == ("", [("weather", OSLO)], "tool_calls")
        assert reply_to('{"name": "Ada"}') == ('{"name": "Ada"}', [], "stop")


def test_an_object_that_no_grammar_has_held_is_not_a_strict_tools_call(serve_tiny):
    text = '{"parameters": {}, "name": "weather"}'
    with serve_tiny(chat_template=LLAMA3_TEMPLATE) as api:
        api.fleet.script = [*(8 + byte for byte in text.encode()), END]
        assert chat_both_ways(api, "Hi", tools=[WEATHER])[1:3] == ("", [("weather", "{}")])
        assert chat_both_ways(api, "Hi", tools=[strict(WEATHER)])[1:3] == (text, [])


def test_several_llama_3_calls_can_be_sent_back_with_their_results(serve_tiny):
    with serve_tiny(chat_template=LLAMA3_TEMPLATE) as api:
        calls = "; ".join(f'{{"name": "weather", "parameters": {{"n": {n}}}}}' for n in range(3))
        api.fleet.script = [*(8 + byte for byte in calls.encode()), END]
        message = api.chat("Hi", tools=TOOLS).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": message.tool_calls[n].id, "content": f"result {n}"}
            for n in (1, 0)
        ]
        api.chat([*user("Hi"), message, *results, *user("And?")], tools=TOOLS)
        _, prompt = api.post("/detokenize", {"tokens": api.fleet.requests[-1].prompt.tolist()})
    assert prompt["prompt"].endswith(
        '[user]Hi[assistant]{"n": 1}[tool]result 1[assistant]{"n": 0}[tool]result 0'
        '[assistant]{"n": 2}[user]And?[assistant]'
    )


@pytest.mark.parametrize("listing", ["", "[AVAILABLE_TOOLS]{{ tools | tojson if tools }}"])
def test_a_template_without_known_calls_gets_tools_calls_and_results_as_text(serve_tiny, listing):
    template = listing + "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    with serve_tiny(chat_template=template) as api:
        api.fleet.script = [*(8 + byte for byte in HERMES_CALL.encode()), END]
        messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
        answer = api.chat(messages, tools=TOOLS).choices[0].message
        first = api.last_prompt()
        assert api.fleet.requests[-1].grammar
        results = [{"role": "tool", "content": it} for it in ("rain", "sun")]
        api.chat([*messages, answer, *results], tools=TOOLS)
        second = api.last_prompt()
    assert answer.tool_calls[0].function.arguments == OSLO
    assert "[system]Be brief.\n\nYou can call these tools:\n" + '{"name": "weather"' in first
    assert second.replace(" ", "") == (  # this tokenizer has a space after each marker
        f"{first}[assistant]{HERMES_CALL}[user]<tool_response>\nrain\n</tool_response>\n"
        "<tool_response>\nsun\n</tool_response>"
    ).replace(" ", "")


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


@pytest.mark.parametrize("seed", range(3))
def test_strict_arguments_fit_under_auto_and_plain_text_stays_possible(tiny, seed):
    fields = {"tools": list(map(strict, TOOLS)), "seed": seed, "parallel_tool_calls": False}
    _, _, calls, reason = chat_both_ways(tiny, "Hi", logit_bias={6: 100}, **fields)
    assert reason == "tool_calls"
    assert_calls_fit(calls)
    letter = {8 + ord("x"): 100}
    assert chat_both_ways(tiny, "Hi", logit_bias=letter, max_tokens=3, **fields)[1] == "xxx"


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_restrict_the_calls_and_leave_the_prompt_alone(tiny, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "now"}}]}
    fields = {"tools": list(map(strict, TOOLS)), "parallel_tool_calls": False}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = tiny.chat("Hi", tool_choice=choice, logit_bias={6: 100}, **fields)
    assert [it.function.name for it in reply.choices[0].message.tool_calls] == ["now"]
    assert reply.usage.prompt_tokens == tiny.chat("Hi", max_tokens=1, **fields).usage.prompt_tokens


@pytest.mark.parametrize(
    ("parameters", "fields", "named"),
    [
        ({"properties": {"a": {"uniqueItems": True, "format": "path"}}}, {}, "format, uniqueItems"),
        ({"required": 1}, {}, "parameters"),
        ({}, {"min_tokens": 1}, "parameters"),
        (PLAN, {}, None),
    ],
)
def test_a_strict_tool_that_cannot_be_enforced_is_served_and_says_so(
    scripted, parameters, fields, named
):
    tool = strict({"function": {"name": "f", "parameters": parameters}})
    for stream in (False, True):
        body = {"messages": user("Hi"), "tools": [tool], "stream": stream, **fields}
        status, headers, _ = scripted.fetch("/v1/chat/completions", body)
        assert (status, headers["x-warmkv-unenforced"]) == (200, named)


@pytest.mark.parametrize("seed", range(4))
def test_required_and_named_calls_fit_their_schemas(tiny, seed):
    fields = {"tools": TOOLS, "seed": seed, "stop": '"', "logit_bias": {THINK: -100, END: 5}}
    _, content, calls, reason = chat_both_ways(tiny, "Hi", tool_choice="required", **fields)
    assert (content, reason) == ("", "tool_calls")
    assert_calls_fit(calls)
    name = list(SCHEMAS)[seed % 3]
    named = {"type": "function", "function": {"name": name}}
    calls = chat_both_ways(tiny, "Hi", tool_choice=named, **fields)[2]
    assert [call[0] for call in calls] == [name]
    assert_calls_fit(calls)


@pytest.mark.parametrize("prefill", ["", MARKERS[0]])
def test_a_model_may_think_before_its_json(tiny, prefill):
    reasoning, content, _, reason = chat_both_ways(
        tiny,
        "Hi",
        response_format=PLAN_FORMAT,
        seed=3,
        logit_bias={THINK: 100, THINK_CLOSE: 3},
        extra_body={"chat_template_kwargs": {"prefill": prefill}},
    )
    assert reasoning
    assert reason == "stop"
    jsonschema.validate(json.loads(content), PLAN)


def test_with_tools_and_a_format_the_answer_is_a_call_or_fits_the_format(tiny):
    fields = {"tools": TOOLS, "response_format": PLAN_FORMAT, "parallel_tool_calls": False}
    [call] = tiny.chat("Hi", logit_bias={6: 100}, **fields).choices[0].message.tool_calls
    assert_calls_fit([(call.function.name, call.function.arguments)])
    message = tiny.chat("Hi", logit_bias={6: -100, THINK: -100}, **fields).choices[0].message
    jsonschema.validate(json.loads(message.content), PLAN)


def test_json_object_gives_an_object_even_when_end_tokens_are_ignored(tiny):
    closing = {8 + ord("}"): 100}
    extras = {"response_format": {"type": "json_object"}, "ignore_eos": True}
    [choice] = tiny.complete("Hi", logit_bias=closing, extra_body=extras).choices
    assert (choice.text, choice.finish_reason) == ("{}", "length")


def test_a_schema_in_a_forced_call_is_checked_at_once(tiny):
    broken = {"type": "function", "function": {"name": "f", "parameters": {"required": 1}}}
    with pytest.raises(openai.BadRequestError, match="tools: The schema cannot be enforced"):
        tiny.chat("Hi", tools=[broken], tool_choice="required", stream=True)
