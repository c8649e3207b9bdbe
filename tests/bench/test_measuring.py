import asyncio
import json
import sys
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.mock_openai import event_stream, frame, text_frame, usage_frame
from warmkv.bench.client import Answer, api_root
from warmkv.bench.measure import Repeat, summarize
from warmkv.bench.runs import load_run
from warmkv.bench.workloads import Workload

ONCE = ("--workload", "single", "--repeats", 1)


async def measured(bench, server, *flags):
    (result,) = json.loads((await bench(server.url, "--output", "-", *flags)).out)[
        "results"
    ].values()
    return result


def always(response):
    async def intercept(request, body):
        return response

    return intercept


async def test_the_default_run_sends_the_four_documented_workloads(bench, server):
    printed = await bench(server.url, "--repeats", 1, "--output", "mine.json", "--chart", "a.png")

    sent = [(len(body["prompt"]), body["max_tokens"]) for body in server.bodies]
    assert sent[:39] == [(64, 8)] + [(64, 128)] * (3 + 32) + [(2048, 1)] * 3
    assert sorted(sent[39:]) == [(1088, 48)] * 16 + [(1152, 48)] * 16 + [(1216, 48)] * 16
    assert all(body["ignore_eos"] and body["model"] == "mock-model" for body in server.bodies)
    saved = load_run(Path("mine.json"))
    assert (saved.label, list(saved.results)) == ("mine", ["single", "batch", "prefill", "chat"])
    assert f"{saved.results['chat'].cache_hit_rate:.1%}" in printed.out
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


async def test_no_repeat_or_later_run_is_served_from_cache(bench, server):
    for _ in range(2):
        result = await measured(bench, server, "--workload", "single")
        assert (result["cache_hit_rate"], len(result["repeat_seconds"])) == (0, 3)


async def test_chat_shares_its_system_prompt_and_keeps_each_history(bench, server):
    sizes = ("--users", 2, "--turns", 2, "--system-tokens", 40, "--turn-tokens", 8)
    result = await measured(bench, server, "--workload", "chat", *sizes)
    assert result["cache_hit_rate"] == pytest.approx((0 + 40 + 48 + 48) / (2 * 48 + 2 * 56))


async def test_hit_rate_is_unknown_when_the_server_does_not_report_it(bench, server):
    server.reports_cache = False
    assert (await measured(bench, server, *ONCE))["cache_hit_rate"] is None
    assert "unknown" in (await bench(server.url, *ONCE)).out


async def test_every_user_is_connected_at_once(bench, server):
    everybody = asyncio.Barrier(120)  # more than aiohttp's default pool

    async def wait_for_everybody(request, body):
        if body["max_tokens"] == 2:
            await everybody.wait()

    server.intercept = wait_for_everybody
    sizes = ("--users", 120, "--turns", 1, "--output-tokens", 2)
    await bench(server.url, *ONCE, *sizes, "--timeout", 60)
    assert len(server.bodies) == 1 + 120


@pytest.mark.parametrize("merged", [1, 4, 128])
async def test_merged_tokens_show_and_the_closing_chunk_is_not_counted(bench, server, merged):
    server.tokens_per_chunk = merged
    result = await measured(bench, server, *ONCE)
    assert result["tokens_per_chunk"] == merged
    assert (
        (result["time_per_token_s"] is None) == (result["chunk_gap_s"] is None) == (merged == 128)
    )


async def test_first_token_time_waits_for_a_token_and_not_for_the_rest(bench, server):
    async def pause_around_the_first_token(request, body):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(frame(choices=[]))
        for data in (text_frame("x"), text_frame("y", "length") + usage_frame(8, 64)):
            await asyncio.sleep(0.05)
            await response.write(data)
        return response

    server.intercept = pause_around_the_first_token
    result = await measured(bench, server, *ONCE, "--turns", 1, "--output-tokens", 8)
    first_s, gap_s = result["ttft_s"]["p50"], result["chunk_gap_s"]["p50"]
    assert first_s >= 0.05
    assert 0.1 <= first_s + gap_s <= result["latency_s"]["p50"]


def test_figures_follow_their_definitions():
    workload = Workload(users=1, turns=1, system_tokens=0, turn_tokens=100, output_tokens=9)
    repeats = [
        Repeat(seconds, [Answer(100, cached, ttft_s, ttft_s + 0.8, [0.3, 0.5], 9)])
        for seconds, cached, ttft_s in [(50, None, 3), (2, 60, 1), (4, 30, 2)]
    ]
    result = summarize(workload, repeats)
    assert (result.seconds, result.requests_per_s) == (4, 0.25)
    assert (result.output_tokens_per_s, result.prompt_tokens_per_s) == (2.25, 25)
    assert (result.cache_hit_rate, result.tokens_per_chunk) == (0.3, 3)
    assert result.ttft_s.model_dump() == pytest.approx({"p50": 2, "p90": 2.8, "p99": 2.98})
    assert result.time_per_token_s.p99 == pytest.approx(0.1)
    assert (result.chunk_gap_s.p50, result.latency_s.p50) == pytest.approx((0.4, 2.8))


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
@pytest.mark.parametrize("start", ["", "http://"])
@pytest.mark.parametrize("base", ["127.0.0.1:8000", "127.0.0.1:8000/llm"])
def test_an_address_works_with_or_without_scheme_and_v1(start, base, ending):
    assert str(api_root(start + base + ending)) == f"http://{base}/v1"


async def test_the_key_is_sent_and_never_saved(bench, server, monkeypatch):
    server.key = "s3cret"
    assert "401: Wrong key. Set OPENAI_API_KEY" in (await bench(server.url, fails=True)).err
    monkeypatch.setenv("OPENAI_API_KEY", "s3cret\n")
    assert "s3cret" not in (await bench(server.url, *ONCE, "--output", "-")).out
    refusal = await bench(server.url.replace("//", "//me:s3cret@"), fails=True)
    assert "s3cret" not in refusal.err


async def test_a_server_that_lists_no_model_needs_the_flag(bench, server):
    server.models = []
    assert "--model" in (await bench(server.url, fails=True)).err
    await bench(server.url, *ONCE, "--model", "other")
    assert {body["model"] for body in server.bodies} == {"other"}


async def test_a_server_that_is_down_is_named(bench, server):
    await server.close()
    assert f"Cannot connect to {server.url}/v1" in (await bench(server.url, fails=True)).err


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (web.json_response({"error": {"message": "Too\nlong"}}, status=400), "400: Too long"),
        (web.Response(text="<h1>\n\x1b[2J" + "x" * 9999, status=502), "502: <h1>"),
        (web.Response(status=429), "429: Too Many Requests"),
        (event_stream(text_frame("x"), frame(error={"message": "Oh no"})), "answer: Oh no"),
        (event_stream(text_frame("x", "stop"), usage_frame(3)), "Asked for 8 tokens and got 3"),
        (event_stream(text_frame("x"), usage_frame(8, 32)), "64 tokens and the server counted 32"),
        (event_stream(text_frame("x")), "ended without usage"),
        (event_stream(b"data: {oops\n\n"), "not a chunk: {oops"),
        (event_stream(b"data: " + b"x" * 2**22), "broke off"),
        (web.json_response({"choices": []}), "streamed no completion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_answer_is_one_short_line(bench, server, response, expected):
    server.intercept = always(response)
    error = (await bench(server.url, fails=True)).err
    assert expected in error
    assert len(error) < 400


async def test_a_server_may_add_a_start_token_to_the_prompt(bench, server):
    async def count_one_more(request, body):
        return event_stream(text_frame("x"), usage_frame(body["max_tokens"], 64 + 1))

    server.intercept = count_one_more
    await bench(server.url, *ONCE)


async def test_a_stalled_server_times_out(bench, server):
    server.intercept = lambda request, body: asyncio.Event().wait()
    assert "Raise --timeout" in (await bench(server.url, "--timeout", 0.1, fails=True)).err


async def test_a_dropped_connection_ends_all_users_and_keeps_finished_workloads(bench, server):
    async def drop_one_and_stall_the_rest(request, body):
        if len(server.bodies) == 20:
            request.transport.close()
        if len(server.bodies) > 4:
            await asyncio.Event().wait()

    server.intercept = drop_one_and_stall_the_rest
    printed = await bench(server.url, "--repeats", 1, "--output", "a.json", fails=True)
    assert "broke off" in printed.err
    assert list(load_run(Path("a.json")).results) == ["single"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--users", 0), "'users' must be at least 1"),
        (("--output", "missing/a.json"), "no folder missing"),
        (("--output", "."), "it is a folder"),
        (("--chart", "a.txt"), "must end in"),
    ],
)
async def test_bad_flags_fail_before_any_load_is_sent(bench, server, flags, expected):
    assert expected in (await bench(server.url, *flags, fails=True)).err
    assert not server.bodies


async def test_measuring_loads_no_heavy_library(server):
    script = (
        "import sys; from warmkv.cli.main import main;"
        f"assert main(['bench', '{server.url}', '--workload', 'single']) == 0;"
        "heavy = {'matplotlib', 'numpy', 'ray', 'torch'} & set(sys.modules);"
        "assert not heavy, heavy"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script)
    assert await process.wait() == 0
