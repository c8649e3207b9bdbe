"""The Responses API through OpenAI's SDK, with every event held to its type."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

from tests.support.api import WEATHER, user
from warmkv.deployments.api.contract import UnavailableError
from warmkv.deployments.api.response_store import Bounds, MemoryResponseStore, StoredResponse

PATH = "/v1/responses"
OSLO = '{"city": "Oslo", "metric": true}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
TOOLS = [{"type": "function", **WEATHER["function"]}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def events_of(api, **fields):
    frames = api.fetch(PATH, {"input": "Hi", "stream": True, **fields})[2].split("\n\n")[:-1]
    events = []
    for frame in frames:
        name, data = frame.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def essence(response):
    hidden = {"id", "call_id", "parsed_arguments"}
    items = [it.model_dump(exclude=hidden, exclude_none=True) for it in response.output]
    return response.status, response.usage.output_tokens, items


def respond(api, **fields):
    """Asserts that the streamed response equals the whole one, and returns that."""
    status, body = api.post(PATH, {"input": "Hi", **fields})
    assert status == 200, body
    whole = Response.model_validate(body)
    assert essence(events_of(api, **fields)[-1].response) == essence(whole)
    return whole


def create(api, **fields):
    return api.client.responses.create(model=api.model, **fields)


def test_reasoning_text_and_calls_stream_in_order(scripted):
    scripted.say(f"<think>Hm, so.</think>Let me look.\n{CALL}\n{CALL}")
    events = events_of(scripted, tools=TOOLS)
    kinds = [event.type.removeprefix("response.") for event in events]
    order = [kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    parts = [*text("reasoning_text"), *text("output_text"), *call, *call]
    assert order == ["created", "in_progress", *parts, "completed"]
    for index, expected in enumerate(["Hm, so.", "Let me look.", OSLO, OSLO]):
        own = [it for it in events if it.type.endswith(".delta") and it.output_index == index]
        assert "".join(it.delta for it in own) == expected
        assert {it.item_id for it in own} == {events[-1].response.output[index].id}

    with scripted.client.responses.stream(model=scripted.model, input="Hi", tools=TOOLS) as stream:
        final = stream.get_final_response()
    assert final.output_text == respond(scripted, tools=TOOLS).output_text == "Let me look."
    assert 0 < final.usage.output_tokens_details.reasoning_tokens < final.usage.output_tokens


def test_a_message_has_the_logprobs_of_its_own_text_streamed_or_whole(scripted):
    def spelled(logprobs):
        return "".join(it.token for it in logprobs)

    fields = {"tools": TOOLS, "include": ["message.output_text.logprobs"]}
    scripted.say(f"<think>Hm, so </think>Let me look.\n{CALL} Or not")
    _, first, _, last = respond(scripted, **fields).output
    assert spelled(first.content[0].logprobs).removeprefix(">") == "Let me look."
    assert spelled(last.content[0].logprobs).endswith("Or not")
    deltas = [it for it in events_of(scripted, **fields) if it.type == "response.output_text.delta"]
    for message, index in ((first, 1), (last, 3)):
        streamed = [one for it in deltas if it.output_index == index for one in it.logprobs]
        assert spelled(streamed) == spelled(message.content[0].logprobs)


def test_allowed_tools_are_echoed_with_their_mode(scripted):
    choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}]}
    assert respond(scripted, tools=TOOLS, tool_choice=choice).tool_choice.mode == "auto"


def test_an_answer_cut_at_any_token_is_incomplete(scripted):
    for length in range(1, len(scripted.say(f"<think>Hm</think>So\n{CALL}"))):
        response = respond(scripted, tools=TOOLS, max_output_tokens=length)
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.output[-1].status == "incomplete"


def test_every_way_of_sending_an_answer_back_continues_its_very_tokens(serve_tiny):
    template = (
        '{# <tool_call> "arguments" <think> #}{{ tools | tojson }}'
        "{% for m in messages %}|{{ m.role }}|"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}\n\n<tool_call>\n{{ c.function | tojson }}\n"
        "</tool_call>{% endfor %}{% endfor %}|assistant|"
    )
    text = f"<think>Hm.</think>Let me look.\n{CALL}"
    with serve_tiny(chat_template=template) as api:
        api.fleet.script = [*(8 + byte for byte in text.encode()), 2]
        first = create(api, input="Hi", tools=TOOLS)
        expected = f"{api.last_prompt()}{text}|tool|rain|assistant|"
        result = {"type": "function_call_output", "call_id": first.output[2].call_id}
        result["output"] = "rain"
        references = [{"type": "item_reference", "id": it.id} for it in first.output]
        for fields in (
            {"input": [result], "previous_response_id": first.id},
            {"input": [*user("Hi"), *first.output, result]},
            {"input": [*user("Hi"), *references, result]},
        ):
            create(api, tools=TOOLS, **fields)
            assert api.last_prompt().replace("> ", ">") == expected


def test_instructions_are_not_carried_over_but_all_earlier_turns_are(scripted):
    first = create(scripted, input="One", instructions="Be brief.")
    assert "system\nBe brief." in scripted.last_prompt()
    second = create(scripted, input="Two", previous_response_id=first.id)
    scripted.client.responses.delete(first.id)
    third = create(scripted, input="Three", previous_response_id=second.id)
    assert [it in scripted.last_prompt() for it in ("One", "Two", "brief")] == [True, True, False]
    listed = scripted.client.responses.input_items.list(third.id, limit=2, order="asc")
    texts = [item.content[0].text for item in listed]
    assert texts == ["One", "Hello there.", "Two", "Hello there.", "Three"]
    ResponseItemList.model_validate(scripted.post(f"{PATH}/{third.id}/input_items", None)[1])
    assert scripted.post(f"{PATH}/{third.id}/input_items?limit=0", None)[0] == 400


def test_a_response_is_its_tenants_alone_and_its_id_is_in_no_log(tiny, log_lines):
    kept = create(tiny, input="Hi", max_output_tokens=20)
    unkept = create(tiny, input="Hi", max_output_tokens=1, store=False)
    assert tiny.client.responses.retrieve(kept.id) == kept
    follow = {"input": "And?", "max_output_tokens": 1}
    assert create(
        tiny, previous_response_id=kept.id, **follow
    ).usage.input_tokens_details.cached_tokens
    for key, lost in (("key-of-bob", kept.id), ("key-of-alice", unkept.id)):
        assert tiny.fetch(f"{PATH}/{lost}", key=key)[0] == 404
        assert tiny.fetch(f"{PATH}/{lost}", key=key, method="DELETE")[0] == 404
        status, body = tiny.post(PATH, follow | {"previous_response_id": lost}, key=key)
        assert (status, body["error"]["code"]) == (400, "previous_response_not_found")
    assert tiny.post(PATH, {"input": [{"id": kept.output[0].id}]}, key="key-of-bob")[0] == 404
    assert any("route=/v1/responses/{response_id} " in line for line in log_lines())
    assert kept.id.removeprefix("resp_")[:16] not in "".join(log_lines())


async def test_the_store_is_bounded_by_bytes_at_the_largest_tenants_cost_and_by_age():
    store, entry = MemoryResponseStore(), StoredResponse(b"x" * 1000, b"[]")
    bounds = Bounds(4.5 * entry.size_bytes, 3600)
    await store.put("quiet", "kept", entry, bounds)
    for number in range(9):
        assert await store.put("busy", str(number), entry, bounds)
    assert [n for n in range(9) if await store.get("busy", str(n))] == [6, 7, 8]
    assert not await store.put("busy", "huge", StoredResponse(b"x" * 10**4, b""), bounds)
    assert await store.get("quiet", "kept") == entry
    await store.put("quiet", "kept", entry, bounds._replace(age_s=0))
    await asyncio.sleep(0.01)
    assert await store.get("quiet", "kept") is None


def test_custom_tools_and_namespaces(scripted):
    calls = [{"name": "patch", "arguments": {"input": 'a\n"b"'}}, {"name": "web.weather"}]
    calls[1]["arguments"] = json.loads(OSLO)
    scripted.say("\n".join(f"<tool_call>\n{json.dumps(it)}\n</tool_call>" for it in calls))
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "web", "description": "", "tools": TOOLS},
    ]
    patch, weather = respond(scripted, tools=tools).output
    assert (patch.type, patch.input) == ("custom_tool_call", 'a\n"b"')
    assert (weather.namespace, weather.name) == ("web", "weather")
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "done"}
    create(scripted, input=[*user("Hi"), patch, weather, result], tools=tools)
    assert all(json.dumps(call) in scripted.last_prompt() for call in calls)


def test_text_format_forced_calls_and_logprobs_on_a_real_engine(tiny):
    class Answer(pydantic.BaseModel):
        sure: bool

    extras = {"logit_bias": {4: -100}, "seed": 1}
    parsed = tiny.client.responses.parse(
        model=tiny.model, input="Hi", text_format=Answer, extra_body=extras
    )
    assert isinstance(parsed.output_parsed.sure, bool)
    named = {"type": "function", "name": "weather"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        [call] = respond(tiny, **fields, **extras).output
        assert json.loads(call.arguments)["city"] in ("Oslo", "Lima")
    scored = respond(tiny, top_logprobs=2, max_output_tokens=3, ignore_eos=True, **extras)
    assert [len(it.top_logprobs) for it in scored.output[0].content[0].logprobs] == [2] * 3


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "hosts no tools"),
        ({"tools": [WEATHER]}, "tools", "needs a name"),
        ({"input": user([{"type": "input_image"}])}, "input", "'input_image'"),
        ({"input": [{"type": "computer_call"}]}, "input", "'computer_call'"),
        ({"input": None}, "input", "missing"),
        ({"input": "word " * 9000}, "input", "maximum context length"),
        ({"background": True}, "background", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema is missing"),
    ],
)
def test_what_is_not_supported_is_named(scripted, fields, param, cause):
    status, body = scripted.post(PATH, {"input": "Hi", **fields})
    assert (status, body["error"]["param"]) == (400, param)
    assert cause in body["error"]["message"]


def test_a_failure_in_mid_stream_raises_in_the_sdk_and_stores_nothing(scripted):
    scripted.say("One two three four")[3] = UnavailableError("Gone.")
    *_, error, failed = events_of(scripted)
    assert (error.message, failed.response.error.message) == ("Gone.", "Gone.")
    assert scripted.fetch(f"{PATH}/{failed.response.id}")[0] == 404
    with pytest.raises(openai.APIError, match="Gone"):
        list(create(scripted, input="Hi", stream=True))
