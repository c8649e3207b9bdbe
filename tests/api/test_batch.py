"""`warmkv batch` as a user runs it."""

import io
import json
import subprocess
import sys

import pytest

from tests.support.api import user
from warmkv.cli.batch_file import read_requests
from warmkv.cli.main import main
from warmkv.deployments.api.batch import BatchRunner

BODY = {"messages": user("Grüß dich\u2028"), "max_tokens": 4, "seed": 1, "n": 2}


def line(custom_id, body=BODY, url="/v1/chat/completions"):
    entry = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(entry, ensure_ascii=False).encode()


@pytest.fixture
def run_batch(chat_model, tmp_path):
    def run(contents, output="out.jsonl", flags=()):
        (tmp_path / "in.jsonl").write_bytes(contents)
        flags = [
            *flags,
            "--model",
            chat_model,
            "--kv-cache-tokens",
            2048,
            "--device",
            "cpu",
            "--threads",
            1,
        ]
        return main(
            list(map(str, ["batch", tmp_path / "in.jsonl", "-o", tmp_path / output, *flags]))
        )

    return run


def read_rows(folder):
    return [json.loads(row) for row in (folder / "out.jsonl").read_text().splitlines()]


def test_bad_lines_get_error_rows_and_the_rest_answer_as_the_server_does(
    run_batch, tmp_path, tiny, capsys
):
    lines = [
        b"\xef\xbb\xbf" + line("chat"),
        b"",
        b"  ",
        line("text", {"prompt": "Hi", "max_tokens": 2}, "/v1/completions"),
        b'{"custom_id": "cut',
        b'{"custom_id": "caf\xe9"}',
        line("chat"),
        line("hot", BODY | {"temperature": 9}),
        line("other", BODY | {"model": "gpt-4o"}),
        line("embedding", url="/v1/embeddings"),
        line(None),
    ]
    assert run_batch(b"\r\n".join(lines)) == 0
    rows = read_rows(tmp_path)
    good = {row["custom_id"]: row["response"] for row in rows if row["error"] is None}
    assert {name: response["status_code"] for name, response in good.items()} == {
        "chat": 200,
        "text": 200,
    }
    assert good["chat"]["body"]["choices"] == tiny.post("/v1/chat/completions", BODY)[1]["choices"]
    errors = dict(row["error"]["message"].split(": ", 1) for row in rows if row["error"])
    causes = ["valid JSON", "UTF-8", "Line 1 has", "temperature", "gpt-4o", "url", "custom_id"]
    assert len(errors) == len(causes)
    for number, cause in enumerate(causes, 5):
        assert cause in errors[f"Line {number}"]
    shown = capsys.readouterr().err
    assert "9/9" in shown
    assert "2 of 9 requests succeeded" in shown


def test_rows_are_on_disk_as_they_finish(run_batch, tmp_path, monkeypatch):
    row, seen_by_slow = BatchRunner._row, []

    async def watching_row(self, number, text):
        result = await row(self, number, text)
        if result["custom_id"] == "slow":
            seen_by_slow.extend(row["custom_id"] for row in read_rows(tmp_path))
        return result

    monkeypatch.setattr(BatchRunner, "_row", watching_row)
    slow = line("slow", {"prompt": [9], "max_tokens": 1000, "ignore_eos": True}, "/v1/completions")
    assert run_batch(slow + b"\n" + line("quick")) == 0
    assert seen_by_slow == ["quick"]


@pytest.mark.parametrize(
    ("contents", "output", "cause"),
    [
        (b"\n", "out.jsonl", "has no requests"),
        (line("a"), "in.jsonl", "overwrite the input"),
        (line("a"), "missing/out.jsonl", "No such file"),
        (line("a").decode().encode("utf-16"), "out.jsonl", "Save the file as UTF-8"),
        (b"[\n" + line("a") + b",\n]", "out.jsonl", "begins as a JSON array, but is not one"),
    ],
    ids=["empty", "same file", "no folder", "UTF-16", "broken array"],
)
def test_a_run_that_can_do_nothing_fails_with_the_cause(run_batch, capsys, contents, output, cause):
    assert run_batch(contents, output) == 1
    assert cause in capsys.readouterr().err


def test_a_batch_needs_neither_ray_nor_a_web_framework():
    code = (
        "import sys, warmkv.cli.batch, warmkv.deployments.api.batch;"
        "sys.exit(bool({'ray', 'fastapi'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_array_gives_what_lines_give_and_failures_can_have_openais_error_file(
    run_batch, tmp_path
):
    hot = line("hot", BODY | {"temperature": 9})
    asked = line("asked", {"input": "Hi", "max_output_tokens": 2}, "/v1/responses")
    assert run_batch(b"\n".join([line("chat"), hot, asked])) == 0
    plain = {row["custom_id"]: row for row in read_rows(tmp_path)}
    assert plain["asked"]["response"]["body"]["usage"]["output_tokens"] <= 2

    entries = [json.loads(it) | {"method": "post"} for it in (line("chat"), hot)]
    errors = tmp_path / "errors.jsonl"
    array = json.dumps(entries, indent=2).encode("utf-8-sig")
    assert run_batch(array, flags=["--error-file", errors]) == 0
    [good], [failed] = read_rows(tmp_path), map(json.loads, errors.read_text().splitlines())
    assert good["response"]["body"]["choices"] == plain["chat"]["response"]["body"]["choices"]
    assert (failed["error"], failed["response"]["status_code"]) == (None, 400)
    assert failed["response"]["body"] == plain["hot"]["response"]["body"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('\n[\n {"a": "]"},\n\n {\n"b": 1} ]', [(3, '{"a": "]"}'), (5, '{\n"b": 1}')]),
        ("[ ]", [(1, "[ ]")]),
        ("[\n]", []),
        ('[{"a": 1}]\n{"b": 2}', [(1, '[{"a": 1}]'), (2, '{"b": 2}')]),
    ],
)
def test_each_request_has_the_line_on_which_it_starts(text, expected):
    assert list(read_requests(io.StringIO(text))) == expected
