"""The shipped serve_config.yaml, under the real `serve run`, with two replicas of a real model."""

import os
import signal
import time
from pathlib import Path

import openai
import pytest

from tests.support.cluster import SMOL, cached_tokens, replica_of, serve_run, wait_until

pytestmark = pytest.mark.cluster

TOPICS = ["volcanoes", "the violin", "sourdough bread", "chess openings"]
QUEUE_TIMEOUT_S = 10


@pytest.fixture(scope="module")
def server():
    with serve_run(queue_timeout_s=QUEUE_TIMEOUT_S) as running:
        yield running


def chat(server, messages, **options):
    create = server.client().chat.completions.with_raw_response.create
    raw = create(model=SMOL, messages=messages, **{"temperature": 0, "max_tokens": 12} | options)
    return replica_of(raw), raw.parse()


def question(text):
    return {"role": "user", "content": text}


def test_the_official_client_streams_a_real_answer(server):
    messages = [question("What is the capital of France?")]
    _, whole = chat(server, messages)
    _, stream = chat(server, messages, stream=True)
    assert "Paris" in whole.choices[0].message.content
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert streamed == whole.choices[0].message.content


def test_unrelated_chats_use_both_replicas_and_each_returns_to_its_own(server):
    first_turns = []
    for topic in TOPICS:
        messages = [question(f"On {topic}. " + f"I would like to learn about {topic}. " * 20)]
        first_turns.append((messages, *chat(server, messages)))
    assert {replica for _, replica, _ in first_turns} == set(server.engine_pids())

    for messages, home, first in reversed(first_turns):
        answer = {"role": "assistant", "content": first.choices[0].message.content}
        replica, second = chat(server, [*messages, answer, question("Go on.")])
        assert replica == home
        assert cached_tokens(second) > first.usage.prompt_tokens - 16


def test_a_bad_request_gets_a_400_that_names_the_limit(server):
    with pytest.raises(openai.BadRequestError, match="8192"):
        server.client().completions.create(model=SMOL, prompt=[5] * 8192, stream=True)


def test_the_chosen_device_is_logged_and_no_warning_is_given_on_loopback(server):
    server.wait_for_output("on cpu", times=2)
    assert "without API keys" not in server.output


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
    replica, stream = chat(server, [question("Count.")], **options)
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
    replica, stream = chat(server, messages, stream=True, **options)
    pieces = [next(stream), next(stream)]
    os.kill(server.engine_pids()[replica], signal.SIGKILL)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in [*pieces, *stream])

    server.wait_for_output("lost its replica")
    assert text == chat(server, messages, **options)[1].choices[0].message.content
    wait_until(lambda: len(server.engine_pids()) == 3, "the replica is replaced")
