"""Anthropic's Messages API through its SDK, with every event held to its type."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from tests.support.api import WEATHER, user
from warmkv.deployments.api.contract import UnavailableError

PATH = "/v1/messages"
OSLO = {"city": "Oslo", "metric": True}
CALL = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': OSLO})}\n</tool_call>"
TOOL = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def client_of(api, key=None):
    return anthropic.Anthropic(base_url=api.url, api_key=key or api.key, max_retries=0)


def essence(message):
    hidden = {"id", "parsed_output"}
    blocks = [it.model_dump(exclude=hidden, exclude_none=True) for it in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def ask(api, messages="Hi", **fields):
    """Asserts that the SDK builds the whole message from the stream too, and returns that."""
    messages = user(messages) if isinstance(messages, str) else messages
    fields = {"model": api.model, "messages": messages, "max_tokens": 16_000} | fields
    with client_of(api) as client:
        raw = client.messages.with_raw_response.create(**fields)
        whole = Message.model_validate(json.loads(raw.http_response.read()))
        with client.messages.stream(**fields) as stream:
            assert essence(stream.get_final_message()) == essence(whole)
    return whole


def test_thinking_text_and_calls_stream_as_blocks_in_order(scripted):
    scripted.say(f"<think>Hm, so.</think>Let me look.\n{CALL}")
    message = ask(scripted, tools=[TOOL])
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, call.input) == ("Hm, so.", "Let me look.", OSLO)
    assert thinking.signature
    assert message.stop_reason == "tool_use"

    body = {"messages": user("Hi"), "tools": [TOOL], "max_tokens": 99, "stream": True}
    order = []
    for frame in scripted.fetch(PATH, body)[2].split("\n\n")[:-1]:
        name, data = frame.split("\n")
        event = EVENT.validate_json(data.removeprefix("data: "))
        assert name == f"event: {event.type}"
        order.append((event.type.removeprefix("content_block_"), getattr(event, "index", None)))
    blocks = [(kind, index) for index in range(3) for kind in ("start", "delta", "stop")]
    ends = [("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys(order)) == [("message_start", None), *blocks, *ends]


def test_a_call_cut_at_any_token_is_a_valid_message(scripted):
    for length in range(1, len(scripted.say(CALL))):
        assert ask(scripted, tools=[TOOL], max_tokens=length).stop_reason == "max_tokens"


def test_a_number_beyond_a_float_does_not_fail_the_message(scripted):
    scripted.say('<tool_call>\n{"name": "weather", "arguments": {"days": 1e999}}\n</tool_call>')
    with client_of(scripted) as client:
        fields = {"model": scripted.model, "messages": user("Hi"), "max_tokens": 200}
        message = client.messages.create(**fields, tools=[TOOL])
    assert message.content[0].input == {"days": None}


def test_a_stop_sequence_and_a_prefill(scripted):
    message = ask(
        scripted, [*user("Hi"), {"role": "assistant", "content": "Oh"}], stop_sequences=["th"]
    )
    assert essence(message)[:3] == ([{"type": "text", "text": "Hello "}], "stop_sequence", "th")
    assert scripted.last_prompt().endswith("assistant\nOh")


def test_the_next_turn_continues_the_last_whatever_billing_line_it_has(scripted):
    def system(digest):
        line = f"x-anthropic-billing-header: cc_version=2.1.3.{digest}; cch={digest};"
        return [{"type": "text", "text": text} for text in (line, "Be brief.")]

    scripted.say(CALL)
    [call] = ask(scripted, system=system("a1"), tools=[TOOL]).content
    expected = f"{scripted.last_prompt()}{CALL}<|im_end|>\n<|im_start|>tool\nError: closed"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "closed", "is_error": True}
    turns = [
        {"role": "assistant", "content": [call]},
        *user([result, {"type": "text", "text": "?"}]),
    ]
    ask(scripted, [*user("Hi"), *turns], system=system("b2"), tools=[TOOL])
    assert scripted.last_prompt().startswith(f"{expected}<|im_end|>\n<|im_start|>user\n?")
    assert "system\nBe brief.<" in expected


def test_a_deferred_tool_is_described_where_it_is_found_and_callable_from_then_on(scripted):
    scripted.say(CALL)
    tools = [{"name": "search", "input_schema": {}}, TOOL | {"defer_loading": True}]
    assert ask(scripted, tools=tools).stop_reason == "end_turn"
    first = scripted.last_prompt()
    search = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    turns = [*user("Hi"), {"role": "assistant", "content": [search]}, *user([result])]
    assert ask(scripted, turns, tools=tools).stop_reason == "tool_use"
    assert "Lima" not in first
    assert "Lima" in scripted.last_prompt().removeprefix(first)
    assert scripted.last_prompt().startswith(first)


def test_usage_counts_and_forced_answers_on_a_real_engine(tiny):
    extras = {"extra_body": {"seed": 1}, "thinking": {"type": "enabled", "budget_tokens": 2}}
    first, second = (
        ask(tiny, "Count my tokens, please.", max_tokens=2, **extras) for _ in range(2)
    )
    with client_of(tiny) as client:
        count = client.messages.count_tokens(
            model=tiny.model, messages=user("Count my tokens, please.")
        )
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (
        count.input_tokens,
        0,
    )
    assert second.usage.cache_read_input_tokens == (count.input_tokens - 1) // 16 * 16
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == count.input_tokens

    forced = ask(tiny, tools=[TOOL], tool_choice={"type": "tool", "name": "weather"}, **extras)
    assert forced.content[-1].input["city"] in ("Oslo", "Lima")
    form = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    assert ask(tiny, output_config=form, **extras).content[-1].text == "[1]"
    endless = {"format": {"type": "json_schema", "schema": {"const": "x" * 99}}}
    cut = ask(tiny, "y" * 970, output_config=endless, **extras)
    assert cut.stop_reason == "model_context_window_exceeded"


def test_keys_models_and_errors_are_in_anthropics_shapes(tiny):
    with client_of(tiny) as client, client_of(tiny, "wrong") as stranger:
        [model] = client.models.list()
        assert ModelInfo.model_validate(model.to_dict()).id == tiny.model
        image = {"type": "image", "source": {}}
        for sender, fields, kind, cause in [
            (stranger, {}, "authentication_error", "x-api-key"),
            (client, {"model": "claude"}, "not_found_error", tiny.model),
            (client, {"messages": user([image])}, "invalid_request_error", "'image'"),
            (
                client,
                {"messages": user("long " * 999)},
                "invalid_request_error",
                "prompt is too long",
            ),
            (
                client,
                {"tools": [{"type": "web_search_1"}]},
                "invalid_request_error",
                "web_search_1",
            ),
        ]:
            body = {"model": tiny.model, "messages": user("Hi"), "max_tokens": 1} | fields
            with pytest.raises(anthropic.APIStatusError, match=cause) as raised:
                sender.messages.create(**body)
            assert ErrorResponse.model_validate(raised.value.body).error.type == kind
            assert raised.value.request_id


def test_a_failure_in_mid_stream_raises_in_the_sdk(scripted):
    scripted.say("One two three four")[3] = UnavailableError("Gone.")
    fields = {"model": scripted.model, "messages": user("Hi"), "max_tokens": 9, "stream": True}
    with client_of(scripted) as client, pytest.raises(anthropic.APIStatusError, match="Gone"):
        list(client.messages.create(**fields))
