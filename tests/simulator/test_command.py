import json

import pytest
from matplotlib.image import imread

from tests.support.traces import chat_rows, write_rows
from warmkv.cli.main import main

GOOD = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}


@pytest.fixture
def trace(tmp_path):
    return write_rows(tmp_path / "trace.jsonl", chat_rows(6, seconds=10))


@pytest.fixture
def simulate(capsys):
    def run(*arguments, status=0):
        assert main(["simulate", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        assert not (out if status else err)
        return err if status else out

    return run


def test_json_is_all_that_is_printed_beside_a_chart_and_is_repeatable(simulate, trace, tmp_path):
    printed = simulate(trace, "--replicas", 4, "--json", "--chart", tmp_path / "chart.png")
    figures = json.loads(printed)

    assert list(figures) == ["warmkv", "round_robin", "two_choices", "pooled"]
    assert 0 < figures["round_robin"]["hit_rate"] < figures["warmkv"]["hit_rate"] < 1
    assert (figures["pooled"]["requests"], figures["pooled"]["mean_replicas"]) == (20, 4)
    assert imread(tmp_path / "chart.png").std() > 0
    assert simulate(trace, "--replicas", 4, "--json") == printed


def test_the_table_shows_the_chosen_policy_under_the_users_cost_model(simulate, tmp_path):
    trace = write_rows(tmp_path / "one.jsonl", [GOOD])
    _, row, _ = simulate(trace, "--policy", "pooled", "--step-ms", 1000).splitlines()
    assert row.split()[:4] == ["pooled", "0.0%", "1.02", "s"]


def test_the_table_states_the_traces_length_which_betrays_timestamps_in_seconds(simulate, tmp_path):
    rows = [GOOD | {"timestamp": second} for second in range(0, 3601, 400)]
    printed = simulate(write_rows(tmp_path / "hour.jsonl", rows), "--policy", "pooled")
    assert printed.endswith("The trace has 10 requests in 3.6 s; 8 are counted.\n")


@pytest.mark.parametrize("speed", [1, 1.76, 3.3, 49])
def test_a_window_holds_its_first_second_and_not_its_last_at_any_speed(simulate, tmp_path, speed):
    rows = [GOOD | {"timestamp": 1000 * second} for second in (0, 1, 1, 1, 2, 15, 15, 16)]
    flags = f"--jitter-s 0 --speed {speed} --measure-from-s 1 --measure-until-s 15 --policy pooled"
    printed = simulate(write_rows(tmp_path / "a.jsonl", rows), "--json", *flags.split())
    assert json.loads(printed)["pooled"]["requests"] == 4


def test_a_bom_blank_lines_crlf_floats_epoch_times_and_disorder_change_nothing(simulate, trace):
    clean = simulate(trace, "--json")
    rows = [json.loads(line) for line in trace.read_text().splitlines()]
    rows = [row | {"timestamp": row["timestamp"] + 1.7e12, "note": "é"} for row in rows[::-1]]
    rows[0]["input_length"] *= 1.0
    trace.write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    assert simulate(trace, "--json") == clean


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"timestamp": 5, "input', "JSON object"),
        ("12", "JSON object"),
        (json.dumps([GOOD], indent=2), "not an array"),
        ('{"timestamp": 5}', "input_length: Field required."),
        (GOOD | {"timestamp": "1,500"}, "timestamp: Input should be a valid number, not '1,500'."),
        (GOOD | {"timestamp": float("nan")}, "timestamp"),
        (GOOD | {"timestamp": 1e15}, "milliseconds"),
        (GOOD | {"input_length": 0}, "input_length"),
        (GOOD | {"output_length": True}, "output_length"),
        (GOOD | {"hash_ids": [0, None]}, "hash_ids"),
        (GOOD | {"hash_ids": list(range(38))}, "--block-size"),
        (GOOD | {"output_length": 10**9}, "--kv-cache-tokens"),
    ],
)
def test_a_malformed_row_is_reported_with_its_line_and_cause(simulate, tmp_path, row, cause):
    path = tmp_path / "bad.jsonl"
    path.write_text(f"{json.dumps(GOOD)}\n\n{row if isinstance(row, str) else json.dumps(row)}\n")
    message = simulate(path, status=1)
    assert "bad.jsonl, line 3:" in message
    assert cause in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--replicas 0", "'replicas'"),
        ("--replicas 1000 --block-size 1", "KV blocks"),
        ("--speed nan", "'speed'"),
        ("--resize-to 3", "'resize_at_s'"),
        ("--max-replicas 4", "'max_replicas'"),
        ("--measure-from-s 9999", "between 'measure_from_s' and the end"),
        ("--measure-from-s 9 --measure-until-s 5", "'measure_from_s' and 'measure_until_s'"),
        ("--measure-until-s 1", "the end of 'warmup_share'"),
        ("--chart nowhere/chart.png", "no folder nowhere"),
    ],
)
def test_a_bad_flag_is_named_before_any_run(simulate, trace, monkeypatch, flags, cause):
    monkeypatch.setattr("warmkv.cli.simulate.simulate", lambda *_: pytest.fail("It ran."))
    assert cause in simulate(trace, *flags.split(), status=1)


def test_a_missing_or_empty_trace_is_named(simulate, tmp_path):
    assert "none.jsonl" in simulate(tmp_path / "none.jsonl", status=1)
    assert "no requests" in simulate(write_rows(tmp_path / "empty.jsonl", []), status=1)


@pytest.mark.parametrize("flag", ["--pool-sizes", "--store-sizes"])
def test_a_sweep_shows_and_draws_the_hit_rate_at_each_size(simulate, trace, tmp_path, flag):
    flags = [trace, "--replicas", 1, "--kv-cache-tokens", 12288, flag, "65536,12288"]
    printed = simulate(*flags, "--json", "--chart", tmp_path / "chart.png")
    (small, less), (large, more) = json.loads(printed)["warmkv"].items()
    assert (small, large) == ("12288", "65536")
    assert less["hit_rate"] < more["hit_rate"]
    assert imread(tmp_path / "chart.png").std() > 0
    assert f"{more['hit_rate']:.1%}" in simulate(*flags).splitlines()[2]


def test_a_preset_changes_the_defaults_and_flags_change_the_preset(simulate, tmp_path):
    row = {"timestamp": 0, "input_length": 512_000, "output_length": 1, "hash_ids": [0] * 1000}
    flags = [write_rows(tmp_path / "long.jsonl", [row]), "--policy", "warmkv"]
    assert "a pool of 450560 tokens" in simulate(*flags, "--preset", "h100", status=1)
    assert simulate(*flags, "--preset", "h100", "--kv-cache-tokens", 600_000)
