"""A command that worked in a release means the same in every later one."""

import argparse
import importlib
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest

from warmkv.cli import drain
from warmkv.cli.abbreviations import ABBREVIABLE, spell_out
from warmkv.cli.main import main
from warmkv.deployments import ray_compat
from warmkv.deployments.settings import ServerSettings

SHIPPED = Path(__file__).parents[1] / "serve_config.yaml"


def flags_of(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"warmkv.cli.{command}").add_arguments(parser)
    return {flag for flag in parser._option_string_actions if flag.startswith("--")}


@pytest.fixture
def parse(monkeypatch):
    def parse(*arguments):
        parsed = []
        monkeypatch.setattr(f"warmkv.cli.{arguments[0]}.run", parsed.append)
        main(list(arguments))
        return parsed[0]

    return parse


@pytest.mark.parametrize(
    ("command", "count"),
    [("serve", 34), ("status", 2), ("batch", 22), ("bench", 14), ("simulate", 40)],
)
def test_released_flags_remain_and_no_new_flag_is_taken_for_one_of_them(command, count):
    flags = sorted(flags_of(command))
    assert len(set(ABBREVIABLE[command]) & set(flags)) == len(ABBREVIABLE[command]) == count
    assert spell_out(command, flags) == flags


def test_a_released_prefix_keeps_its_meaning_beside_a_new_flag_that_shares_it(parse):
    parsed = parse("serve", "--c", "a=b", "--s=name", "--no-ex", "--compute-dtype", "float32")
    assert (parsed.chat_template, parsed.model_names) == ("a=b", ["name"])
    assert (parsed.exact, parsed.compute_dtype) == (False, "float32")


@pytest.mark.parametrize("flag", ["--compute", "--stream-interval", "--max"])
def test_a_prefix_of_a_new_flag_or_of_several_old_ones_is_refused(parse, capsys, flag):
    with pytest.raises(SystemExit):
        parse("serve", flag, "1")
    assert f"unrecognized arguments: {flag}" in capsys.readouterr().err


def test_what_is_no_flag_stays_as_it_is(parse):
    parsed = parse("batch", "--o", "-", "--model", "", "--", "--rev")
    assert (str(parsed.output), parsed.model, str(parsed.input)) == ("-", "", "--rev")


@pytest.fixture
def start(monkeypatch):
    """Runs `warmkv serve` up to the start of Ray, and returns what it would start."""

    def start(*flags):
        with mock.patch.dict(os.environ), mock.patch("warmkv.cli.serve._start") as started:
            started.side_effect = KeyboardInterrupt
            monkeypatch.setattr("warmkv.cli.serve.own_processes", nullcontext)
            monkeypatch.setattr("warmkv.cli.serve._check_address", lambda host, port: host)
            main(["serve", *map(str, flags)])
            return started.call_args and (*started.call_args.args, dict(os.environ))

    return start


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_serve_takes_the_shipped_config_as_editors_save_it_and_flags_override_it(
    start, tmp_path, encoding
):
    text = SHIPPED.read_text().replace("port: 8000", "port: 8123").replace('S: "0.5"', 'S: "0.7"')
    (file := tmp_path / "config.yaml").write_text(text, encoding, newline="\r\n")
    settings, _, front, port, variables = start("--config", file, "--min-replicas", 0)
    assert (front.serve_host, port) == ("127.0.0.1", 8123)
    assert (settings.model, settings.min_replicas) == ("HuggingFaceTB/SmolLM2-360M-Instruct", 0)
    assert variables["RAY_SERVE_CONTROL_LOOP_INTERVAL_S"] == "0.7"
    assert start("--config", file, "--port", 9000)[3] == 9000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "the file: Input should be"),
        ("applications:\n\t- name: a", "line 2"),
        ("grpc_options: {port: 9000}", "grpc_options: Extra inputs are not permitted. `serve run`"),
        ("applications: [{}, {}]", "applications: Tuple should have at most 1 item"),
        ("applications: [{args: {max_replica: 2}}]", "Did you mean 'max_replicas'?"),
    ],
)
def test_a_config_that_serve_cannot_apply_is_refused_in_a_line(
    start, tmp_path, capsys, text, message
):
    if text is not None:
        (tmp_path / "config.yaml").write_text(text)
    assert not start("--config", tmp_path / "config.yaml")
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_command_line_for_vllm_starts_the_same_server_and_says_what_it_leaves_out(start, capsys):
    command = """org/model --api-key sk-one!x sk-two --served-model-name a b --dtype half
        -tp 1 -dp 2
        --max_model_len=32k --gpu-memory-utilization 0.8 --kv-cache-dtype fp8 -q awq
        --enable-auto-tool-choice --tool-call-parser hermes --trust-remote-code
        --mamba-cache-mode align --mamba-ssm-cache-dtype float16
        --allowed-origins ["*"] --speculative-config {"method":"ngram"} --download-dir /models"""
    settings, _, _, _, variables = start(*command.split())
    assert settings == ServerSettings(
        model="org/model",
        served_model_name="a",
        model_aliases=("b",),
        dtype="float16",
        min_replicas=2,
        max_replicas=2,
        max_model_len=32_000,
        gpu_memory_utilization=0.8,
        kv_cache_dtype="int8",
        allowed_origins=("*",),
        enable_speculation=True,
    )
    assert (variables["WARMKV_API_KEY"], variables["HF_HUB_CACHE"]) == (
        "sk-one!x sk-two",
        "/models",
    )
    notices = capsys.readouterr().err
    assert "--tool-call-parser has no effect: the formats" in notices
    assert "--mamba-ssm-cache-dtype has no effect: a recurrent state is always float32" in notices
    assert "sk-" not in notices


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tensor-parallel-size 2", "a model runs on one GPU"),
        ("--ssl-keyfile a", "TLS"),
        ("--no-enable-chunked-prefill", "always computed in chunks"),
        ("one --model other", "given twice"),
        ("--api-key ./missing.txt", "no such file"),
        ("--api-key keys.txt", "no such file"),
        ("--api-key /run/missing/keys", "no such file"),
        ("--api-key missing/keys", "no such file"),
        ("--api-key secret gpt2", "Name the model first"),
        ("--api-key secret org/a --served-model-name a org/b", "Name the model first"),
        ("--kv-cache-memory-bytes 4G", "--kv-cache-tokens"),
        ("--hf-overrides.rope_theta 5", "edit its config.json"),
        ("--api-key=", "empty"),
        ('--speculative-config {"method":"eagle"}', "'eagle' is not supported"),
    ],
)
def test_a_flag_of_vllms_that_cannot_be_honoured_says_why(start, capsys, flags, cause):
    assert not start(*flags.split())
    assert cause in capsys.readouterr().err


def test_an_api_key_that_names_a_file_keeps_its_released_meaning(start, tmp_path, capsys):
    (file := tmp_path / "keys").write_text("ann:a-long-key")
    settings, *_, variables = start("--api-key", file)
    assert (settings.api_keys_file, variables.get("WARMKV_API_KEY")) == (str(file), None)
    assert "read as --api-keys-file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "name", "aliases", "keys"),
    [
        ("--api-key k org/M", None, None, "k"),
        ("--served-model-name n org/M", "n", None, None),
        ("--api-key k l org/M --served-model-name n o", "n", ("o",), "k l"),
        ("org/M --served-model-name n org/alias", "n", ("org/alias",), None),
        (
            "--hf-token org/M --api-key /x7Qa/bC9+dE2fG4hJ6kL8m=",
            None,
            None,
            "/x7Qa/bC9+dE2fG4hJ6kL8m=",
        ),
    ],
)
def test_the_model_may_follow_a_flag_that_takes_any_number_of_values(
    start, flags, name, aliases, keys
):
    settings, *_, variables = start(*flags.split())
    assert settings == ServerSettings(model="org/M", served_model_name=name, model_aliases=aliases)
    assert variables.get("WARMKV_API_KEY") == keys
    assert variables.get("HF_TOKEN") == os.environ.get("HF_TOKEN")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-O3 -O 2 -O.level=1 -cc.mode 3 --compilation-config.level=3 --hf-token", {}),
        ("--hf-token --dtype half --attention-backend FLASH_ATTN", {"dtype": "float16"}),
        ("--attention-backend=TRITON_ATTN", {"attention_backend": "triton"}),
        ("--allow-credentials --root-path /llm", {"allow_credentials": True, "root_path": "/llm"}),
        (
            "--speculative_config.model org/d --speculative-config.num_speculative_tokens=3",
            {"enable_speculation": True, "draft_model": "org/d"},
        ),
        (
            "--default-chat-template-kwargs.a_b=false --default-chat-template-kwargs.c.d low",
            {"default_chat_template_kwargs": {"a_b": False, "c": {"d": "low"}}},
        ),
    ],
)
def test_vllms_other_spellings(start, flags, expected):
    assert start("org/M", *flags.split())[0] == ServerSettings(model="org/M", **expected)


def test_the_hub_is_imported_only_once_its_folder_is_known(tmp_path):
    program = """if True:
        from warmkv.cli import main, serve

        def stop(host, port):
            from huggingface_hub import constants
            raise SystemExit(constants.HF_HUB_CACHE)

        serve._check_address = stop
        main.main(["serve", "--download-dir", "models"])"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=tmp_path)
    assert ended.stderr.decode().strip() == str(tmp_path / "models")


async def test_a_stop_ends_long_requests_so_that_the_store_is_written(monkeypatch):
    """A stand-in for Serve, which lists no replica once it has begun to delete them."""
    states = {"Engine": ray_compat.DeploymentState(1, {"busy": "RUNNING"}, None)}
    tell = mock.AsyncMock()
    for name, effect in {
        "deployment_states": lambda app: dict(states),
        "begin_deletion": lambda app: states.clear(),
        "has_application": lambda app: not tell.called,
    }.items():
        monkeypatch.setattr(ray_compat, name, mock.AsyncMock(side_effect=effect))
    monkeypatch.setattr(drain.SideChannel, "tell", tell)
    monkeypatch.setattr(drain, "DRAIN_S", 0)
    await drain.drain("app", has_store=True)
    tell.assert_awaited_once_with("busy", mock.ANY)
