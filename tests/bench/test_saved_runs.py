import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from warmkv.bench.runs import FORMAT_VERSION, load_run

# One file for each released format. They stand for users' files, so they are never rewritten.
RELEASED = Path(__file__).parent / "saved"
FIRST = RELEASED / "version-1.json"


def save(name, edit=lambda run: None, **fields):
    run = json.loads(FIRST.read_text()) | fields
    edit(run)
    Path(name).write_text(json.dumps(run))
    return name


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_opens(version):
    chat = load_run(RELEASED / f"version-{version}.json").results["chat"]
    assert chat.workload.users == 2
    assert chat.cache_hit_rate == pytest.approx(3 / 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_run_survives_saving_as_editors_and_shells_do(tmp_path, encoding):
    run = load_run(FIRST)
    (tmp_path / "a.json").write_text(run.to_json(), encoding=encoding, newline="\r\n")
    assert load_run(tmp_path / "a.json") == run


async def test_comparison_and_chart_show_every_run_with_its_label_as_text(bench):
    rate = load_run(FIRST).results["chat"].output_tokens_per_s

    def twice_as_fast_at_chat_alone(run):
        chat = run["results"]["chat"]
        chat |= {"seconds": chat["seconds"] / 2, "output_tokens_per_s": 2 * rate}
        run["results"] = {"chat": chat}

    label = r"_$\odd$ [/b] :smile:"
    other = save("b.json", twice_as_fast_at_chat_alone, label=label + "\x1b")
    printed = await bench("--compare", FIRST, other, "--chart", "a.svg")
    assert label in printed.out
    assert "\x1b" not in printed.out
    assert printed.out.count("2.00x") == 1
    texts = set(ElementTree.parse("a.svg").getroot().itertext())
    assert {"llama.cpp", label, f"{2 * rate:.1f} tokens/s", "n/a", "single", "chat"} <= texts


async def test_runs_with_one_label_are_told_apart_by_path(bench):
    printed = await bench("--compare", save("before.json"), save("after.json"))
    assert "before.json" in printed.out
    assert "after.json" in printed.out


async def test_unequal_work_is_not_compared(bench):
    other = save(
        "b.json", lambda run: run["results"]["chat"]["workload"].update(users=9), label="b"
    )
    error = (await bench("--compare", FIRST, other, fails=True)).err
    assert "in 'chat', users is 2 for 'llama.cpp' and 9 for 'b'" in error


async def test_compare_refuses_flags_that_it_would_ignore(bench):
    assert "only flag" in (await bench("--compare", FIRST, "--users", 2, fails=True)).err


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\x89PNG\r\n",
        b"[1]",
        b'{"a": 1}',
        b"[" * 99_999,
        b" " * 2**21,
        FIRST.read_bytes()[:99],
    ],
    ids=["empty", "binary", "list", "other", "deep", "huge", "cut"],
)
async def test_a_file_that_is_not_a_run_is_named(bench, content):
    Path("a.json").write_bytes(content)
    assert "a.json is not a run" in (await bench("--compare", "a.json", fails=True)).err


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda run: run.update(version=FORMAT_VERSION + 1), "needs a later WarmKV"),
        (lambda run: run.update(version="1"), "damaged at 'version'"),
        (lambda run: run.pop("version"), "damaged at 'version'"),
        (lambda run: run["results"].clear(), "damaged at 'results'"),
        (lambda run: run["results"]["chat"].pop("ttft_s"), "'results.chat.ttft_s'"),
        (lambda run: run["results"]["chat"].update(seconds=0), "'results.chat.seconds'"),
        (lambda run: run["results"]["chat"]["ttft_s"].update(p50=float("nan")), "ttft_s.p50"),
    ],
)
async def test_a_damaged_or_newer_run_says_what_is_wrong(bench, edit, expected):
    assert expected in (await bench("--compare", save("a.json", edit), fails=True)).err


async def test_a_missing_file_is_named(bench):
    assert "gone.json" in (await bench("--compare", "gone.json", fails=True)).err
