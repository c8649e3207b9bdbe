"""The official SDK against `serve run serve_config.yaml`, with two replicas of a real model."""

import asyncio
import json
import os
import signal
import time
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.api import HERMES_TEMPLATE, WEATHER, join_chat, user
from tests.support.cluster import cached_tokens, replica_of, serve_run, wait_until

pytestmark = pytest.mark.cluster

TOPICS = ["volcanoes", "the violin", "sourdough bread", "chess openings"]
QUEUE_TIMEOUT_S = 10
KEY = "key-of-alice"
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
        queue_timeout_s=QUEUE_TIMEOUT_S,
    ) as running:
        yield running
        running.assert_clean()
        assert "key-of-" not in running.output
        assert "capital of France" not in running.output


@pytest.fixture
def chat(server):
    with server.client(KEY) as client:
        yield client.chat.completions


def ask(server, messages, **options):
    create = server.client(KEY).chat.completions.with_raw_response.create
    raw = create(messages=messages, **GREEDY | {"max_tokens": 12} | options)
    return replica_of(raw), raw.parse()


def question(text):
    return {"role": "user", "content": text}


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
    async with server.async_client(KEY) as client:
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


def test_unrelated_chats_use_both_replicas_and_each_returns_to_its_own(server):
    first_turns = []
    for topic in TOPICS:
        messages = [question(f"On {topic}. " + f"I would like to learn about {topic}. " * 20)]
        first_turns.append((messages, *ask(server, messages)))
    assert {replica for _, replica, _ in first_turns} == set(server.engine_pids())

    for messages, home, first in reversed(first_turns):
        answer = {"role": "assistant", "content": first.choices[0].message.content}
        replica, second = ask(server, [*messages, answer, question("Go on.")])
        assert replica == home
        assert cached_tokens(second) > first.usage.prompt_tokens - 16


def test_a_bad_request_gets_a_400_that_names_the_limit(server):
    with pytest.raises(openai.BadRequestError, match="8192"):
        server.client(KEY).completions.create(model="smol", prompt=[5] * 8192, stream=True)


def test_the_chosen_device_and_the_ready_server_are_logged(server):
    server.wait_for_output("on cpu", times=2)
    server.wait_for_output(f"WarmKV is ready: smol at {server.url}/v1")
    assert server.output.count("WarmKV is ready") == 1


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_of_rays_actors_only_the_engines_load_torch(server):
    def loads_torch(kind):
        return [
            "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()
            for process in server.processes(f"ray::{kind}")
        ]

    assert loads_torch("ServeReplica:warmkv:Engine") == [True, True]
    for kind in ("ServeController", "ProxyActor", "ServeReplica:warmkv:Ingress"):
        assert loads_torch(kind) == [False]


def test_an_answer_may_last_longer_than_the_deadline_for_its_start(server):
    options = {"stream": True, "max_tokens": 96, "extra_body": {"ignore_eos": True}}
    replica, stream = ask(server, [question("Count.")], **options)
    pid = server.engine_pids()[replica]
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(QUEUE_TIMEOUT_S + 1)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_killing_a_replica_changes_nothing_in_a_sampled_answer(server):
    messages = [question("Write a long story about a lighthouse.")]
    options = {"temperature": 0.9, "seed": 7, "max_tokens": 96, "extra_body": {"ignore_eos": True}}
    replica, stream = ask(server, messages, stream=True, **options)
    pieces = [next(stream), next(stream)]
    os.kill(server.engine_pids()[replica], signal.SIGKILL)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in [*pieces, *stream])

    server.wait_for_output("lost its replica")
    assert text == ask(server, messages, **options)[1].choices[0].message.content
    wait_until(lambda: len(server.engine_pids()) == 3, "the replica is replaced")
