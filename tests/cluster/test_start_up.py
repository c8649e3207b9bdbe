"""`warmkv serve` from start to stop, and what either command says when it cannot start."""

import os
import signal
import socket
import sys

import pytest

from tests.support.cluster import PATIENCE_S, RAYLET, ROOT, serve_run, wait_until, warmkv_serve
from tests.support.streams import Stream, new_prompt
from warmkv.cli.main import main

pytestmark = pytest.mark.cluster

LOOPBACK = {"127.0.0.1"}
DIRECT_PORTS = range(30_000, 31_000)  # on which an ingress speaks HTTP to HAProxy


def listeners(server, title):
    sockets = (it for process in server.processes(title) for it in process.net_connections())
    return [it.laddr for it in sockets if it.status == "LISTEN"]


def assert_ends(server, status, within_s=PATIENCE_S):
    """A process that Ray was just starting ends only once it has found the cluster gone."""
    assert server.process.wait(PATIENCE_S) == status, server.output
    wait_until(lambda: not server.processes(), "no process is left", within_s)


def test_it_says_where_it_is_ready_and_sigterm_lets_a_stream_finish(tiny_model):
    flags = ["--model", tiny_model, "--served-model-name", "tiny", "--kv-cache-fraction", 0.001]
    flags += ["--config", ROOT / "serve_config.yaml", "--block-size", 1024]
    with warmkv_serve(*flags) as server:
        server.wait_for_output(f"WarmKV is ready: tiny at {server.url}/v1")
        assert server.health()[0] == 200
        stream = Stream(server, prompt=new_prompt(10), max_tokens=300)
        assert stream.read()
        if sys.platform == "linux":
            for title in (r"\S*haproxy ", "ray::HAProxyManager", "ray::ProxyActor"):
                assert {
                    it.ip.removeprefix("::ffff:") for it in listeners(server, title)
                } == LOOPBACK
            ingress = listeners(server, "ray::ServeReplica:warmkv:Ingress")
            assert {it.ip for it in ingress if it.port in DIRECT_PORTS} == LOOPBACK
        server.process.terminate()
        assert stream.finish()[1] == "length"
        assert_ends(server, 0, within_s=10)
        assert "without API keys" not in server.output


def test_ctrl_c_during_start_up_leaves_no_process(tiny_model):
    with warmkv_serve("--model", tiny_model) as server:
        wait_until(lambda: server.processes(RAYLET), "Ray starts")
        os.killpg(server.process.pid, signal.SIGINT)
        assert_ends(server, 130)


def test_a_replica_that_cannot_start_ends_the_command_with_the_cause(tiny_model):
    with warmkv_serve("--model", tiny_model, "--kv-cache-tokens", 10**13) as server:
        assert_ends(server, 1)
        assert server.output.splitlines()[-1].startswith("warmkv: A KV pool of 10000000000000")
        assert "Traceback" not in server.output


def test_a_wrong_model_name_ends_the_command_with_the_cause():
    with warmkv_serve("--model", "./no/such/model") as server:
        assert_ends(server, 1)
        assert server.output.splitlines()[-1].startswith("warmkv: Model './no/such/model'")
        assert "Traceback" not in server.output


def test_a_port_that_is_taken_is_named_before_anything_starts(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--port", str(port)]) == 1
    assert f"Cannot listen on 127.0.0.1 port {port}" in capsys.readouterr().err


def test_serve_run_names_a_misspelt_setting():
    with serve_run(wait=False, max_replica=2) as server:
        server.wait_for_output("Unknown setting 'max_replica'. Did you mean 'max_replicas'?")
        assert "Traceback" not in server.output
