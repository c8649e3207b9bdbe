"""The official SDK against `serve run`, on the real model."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.api import HERMES_TEMPLATE, WEATHER, join_chat, user
from tests.support.cluster import cached_tokens, serve_run

pytestmark = pytest.mark.cluster

GREEDY = {"model": "smol", "temperature": 0}
QUESTION = user("What is the capital of France?")


class Capital(pydantic.BaseModel):
    city: Literal["Lyon", "Paris", "Nice"]
    is_coastal: bool


@pytest.fixture(scope="module")
def server():
    with serve_run(
        variables={"WARMKV_API_KEYS": "alice:key-of-alice,bob:key-of-bob"},
        served_model_name="smol",
        chat_template=HERMES_TEMPLATE,
        min_replicas=1,
        max_replicas=1,
    ) as running:
        yield running
        running.assert_clean()
        assert "key-of-" not in running.output
        assert "capital of France" not in running.output


@pytest.fixture
def chat(server):
    with server.client("key-of-alice") as client:
        yield client.chat.completions


def test_a_streamed_chat_equals_a_whole_one_and_is_logged_under_its_id(server, chat):
    whole = chat.create(messages=QUESTION, max_completion_tokens=12, **GREEDY)
    [choice] = whole.choices
    assert "Paris" in choice.message.content
    chunks = chat.create(messages=QUESTION, max_completion_tokens=12, stream=True, **GREEDY)
    assert join_chat(chunks) == ("", choice.message.content, [], choice.finish_reason)
    server.wait_for_output(f"request={whole._request_id} response={whole.id.split('-')[1]} ")


def test_the_parse_helper_gets_its_model(chat):
    response = chat.parse(messages=QUESTION, response_format=Capital, **GREEDY)
    assert response.choices[0].message.parsed.city == "Paris"


def test_a_tool_round_trip(chat):
    messages = user("What is the weather in Oslo?")
    forced = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    usage = {"include_usage": True}
    with chat.stream(messages=messages, stream_options=usage, **forced, **GREEDY) as stream:
        first = stream.get_final_completion()
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] == "Oslo"

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow."}]
    answer = chat.create(messages=messages, tools=[WEATHER], max_tokens=8, **GREEDY)
    assert answer.choices[0].message.content
    # The call is rendered as the model wrote it, so the hit reaches past the first prompt.
    assert cached_tokens(answer) > first.usage.prompt_tokens


async def test_the_async_client_gets_the_same_choices_at_once_as_alone(server):
    fields = {"model": "smol", "n": 2, "seed": 7, "max_tokens": 6, "logprobs": 1, "echo": True}
    prompts = ["Once upon a time", "def main():"]
    async with server.async_client("key-of-alice") as client:
        create = client.completions.create
        together, *apart = await asyncio.gather(
            *(create(prompt=prompt, **fields) for prompt in (prompts, *prompts))
        )
        texts = [""] * 4
        async for chunk in await create(prompt=prompts, stream=True, **fields):
            texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in together.choices]
    expected = [choice.logprobs for one in apart for choice in one.choices]
    assert [choice.logprobs for choice in together.choices] == expected


def test_tenants_share_no_cache_and_strangers_get_nothing(server):
    def cached(key):
        create = server.client(key).chat.completions.create
        return cached_tokens(create(messages=user("Our plan. " * 20), max_tokens=1, **GREEDY))

    assert [cached(key) > 0 for key in ("key-of-alice", "key-of-alice", "key-of-bob")] == [0, 1, 0]
    with pytest.raises(openai.AuthenticationError):
        cached("wrong")


def test_a_bad_streamed_request_is_a_real_400(chat):
    with pytest.raises(openai.BadRequestError) as raised:
        chat.create(messages=QUESTION, stream=True, top_p=3, **GREEDY)
    assert raised.value.param == "top_p"
