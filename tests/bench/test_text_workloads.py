import json
from pathlib import Path

import pytest

from warmkv.bench import prompts
from warmkv.bench.runs import load_run

ASK = {"role": "user", "content": "Où est la gare\u2028?"}
ROWS = [
    {"messages": [ASK], "temperature": 1, "model": "another", "stream": False},
    {
        "prompt": "Once",
        "max_tokens": 5,
        "cache_salt": "mine",
        "messages": None,
        "temperature": None,
    },
    {"custom_id": "a", "body": {"messages": [ASK] * 3, "max_completion_tokens": 9}},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"


async def run_file(bench, server, content, *flags):
    Path("p.jsonl").write_bytes(content.encode())
    await bench(server.url, "--prompts", "p.jsonl", "--output", "run.json", *flags)
    (result,) = load_run(Path("run.json")).results.values()
    return result


async def test_a_files_requests_are_sent_as_written_and_counted_as_answered(bench, server):
    result = await run_file(bench, server, CLEAN, "--repeats", 2)
    first, second = server.bodies[1:4], server.bodies[4:]
    assert [(it["temperature"], it["max_tokens"]) for it in first] == [(1, 256), (0, 5), (0, 9)]
    assert all(it["stream"] and it["model"] == "mock-model" for it in first)
    assert first[0]["messages"] == [ASK]
    assert result.output_tokens_per_s == pytest.approx((1 + 5 + 3) / result.seconds)
    assert result.tokens_per_chunk == 1, "neither the role nor the end counts as a chunk"

    salts = [it["cache_salt"] for it in first]
    assert salts[0] == salts[2] != salts[1]
    assert {it["cache_salt"] for it in second}.isdisjoint(salts)


@pytest.mark.parametrize(("users", "requests"), [(2, 3), (5, 5)])
async def test_users_share_the_requests_out(bench, server, users, requests):
    flags = ("--repeats", 1, "--users", users, "--output-tokens", 2)
    await run_file(bench, server, CLEAN, *flags)
    assert [body["max_tokens"] for body in server.bodies[1:]] == [2] * requests
    assert len({json.dumps(body) for body in server.bodies[1:]}) == requests


async def test_a_file_as_people_save_it_is_the_same_workload(bench, server):
    clean = await run_file(bench, server, CLEAN)
    for saved in ("\ufeff\n" + CLEAN, "\r\n".join(LINES), "\r".join(LINES), f"\n \n{CLEAN}\n\n"):
        assert (await run_file(bench, server, saved)).workload == clean.workload


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no requests"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode() + b'{"prompt": "cut', "Line 4 of p.jsonl is not JSON"),
        (b'{"text": "Hi"}', 'Line 1 of p.jsonl should be an object with "messages"'),
        (b" " * 2000, "larger than 1,999 bytes"),
    ],
)
async def test_a_bad_file_is_named_before_anything_is_sent(
    bench, server, monkeypatch, content, cause
):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 1999)
    Path("p.jsonl").write_bytes(content)
    assert cause in (await bench(server.url, "--prompts", "p.jsonl", fails=True)).err
    assert not server.bodies


async def test_runs_of_different_prompts_are_not_compared(bench, server):
    await run_file(bench, server, CLEAN)
    Path("run.json").rename("first.json")
    await run_file(bench, server, CLEAN.replace("Once", "Twice"))
    assert "unequal work" in (await bench("--compare", "first.json", "run.json", fails=True)).err


@pytest.mark.parametrize("name", ["edit", "document", "agent", "extract", "open-chat"])
async def test_a_built_in_text_workload_asks_different_questions(bench, server, name):
    await bench(server.url, "--workload", name, "--repeats", 1)
    questions = [body["messages"][-1]["content"] for body in server.bodies[1:]]
    assert len(set(questions)) == len(questions) >= 3
    refusal = await bench(server.url, "--workload", name, "--turn-tokens", 4, fails=True)
    assert "--turn-tokens does not apply" in refusal.err
