"""`warmkv status`, against a server that shows prepared pages."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest

from tests.support.cluster import free_port
from warmkv.cli import status
from warmkv.cli.main import main

MODEL = "[red]tiny\x1b[2J"
FLEET = f"""\
warmkv_controller_up 1
warmkv_ingress_up{{ingress="x"}} 1
warmkv_ingress_up{{ingress="y"}} 1
warmkv_model_info{{model="{MODEL}"}} 1
warmkv_model_failed{{model="{MODEL}",cause=""}} 0
warmkv_replicas_max{{model="{MODEL}"}} 4
warmkv_num_requests_unanswered{{model="{MODEL}",ingress="x"}} 2
warmkv_num_requests_unanswered{{model="{MODEL}",ingress="y"}} 1
"""


def replica(name, tokens, model=MODEL):
    label = f'model="{model}",replica="{name}"'
    return f"""\
warmkv_replica_up{{{label}}} 1
warmkv_replica_info{{{label},device="H100"}} 1
warmkv_num_requests_running{{{label}}} 7
warmkv_num_requests_waiting{{{label}}} 3
warmkv_replica_pressure{{{label}}} 1.25
warmkv_kv_blocks{{{label},state="free"}} 10
warmkv_kv_blocks{{{label},state="cached"}} 60
warmkv_kv_blocks{{{label},state="in_use"}} 30
warmkv_prefix_cache_queries_total{{{label}}} 1000
warmkv_prefix_cache_hits_total{{{label}}} 800
warmkv_computed_tokens_total{{{label}}} {10 * tokens}
warmkv_sampled_tokens_total{{{label}}} {tokens}
"""


@pytest.fixture
def show(capsys):
    """Runs the command on pages (None is a 503) and a virtual clock. Then comes Ctrl-C."""

    def run(pages, *flags, path="/v1/", last_page_s=0, missing_bytes=0):
        spans_s = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                page = (pages.pop(0) or "").encode()
                spans_s.append(0 if pages else last_page_s)
                self.send_response_only(200 if page and self.path == "/metrics" else 503)
                self.send_header("Content-Length", str(len(page) + missing_bytes))
                self.end_headers()
                self.wfile.write(page)

        def sleep(seconds):
            if not pages:
                raise KeyboardInterrupt
            spans_s.append(seconds)

        clock = mock.Mock(sleep=sleep, monotonic=lambda: sum(spans_s))
        with (
            HTTPServer(("127.0.0.1", 0), Handler) as server,
            mock.patch.object(status, "time", clock),
        ):
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                code = main(["status", f"127.0.0.1:{server.server_port}{path}", *flags])
            finally:
                server.shutdown()
        captured = capsys.readouterr()
        return code, [" ".join(it.split()) for it in (captured.out + captured.err).splitlines()]

    return run


def test_each_replica_gets_a_row_whether_old_new_or_silent(show):
    silent = f'warmkv_replica_up{{model="{MODEL}",replica="silent"}} 0\n'
    later = FLEET + replica("old", 700) + replica("new", 50) + silent
    code, lines = show([FLEET + replica("old", 100), later])
    assert code == 0
    assert lines[0] == "[red]tiny [2J"
    assert "Requests without a first token: 3" in lines
    assert "old H100 7 3 125% 30% 60% 80% 3,000 300" in lines
    assert "new H100 7 3 125% 30% 60% 80% - -" in lines
    assert "silent no answer" in lines


def test_each_model_has_its_own_counts_replicas_and_fault(show):
    page = FLEET + replica("a", 0) + replica("b", 0, model="big")
    page += """\
warmkv_model_info{model="broken"} 1
warmkv_model_failed{model="broken",cause="No such folder."} 1
warmkv_model_info{model="big"} 1
warmkv_replicas{model="big",state="running"} 1
warmkv_replicas_max{model="big"} 2
"""
    _, lines = show([page, page])
    broken, big = lines.index("broken"), lines.index("big")
    assert lines[broken + 3 : big] == ["Cannot start as configured: No such folder.", ""]
    assert lines[big + 1 : big + 3] == [
        "Replicas: 1 running, 0 starting, 0 stopping, at most 2",
        "Requests without a first token: 0",
    ]
    rows = [(line[0], number > big) for number, line in enumerate(lines) if "H100" in line]
    assert rows == [("a", False), ("b", True)]


def test_a_server_of_the_first_release_names_its_model_only_once(show):
    page = FLEET.replace(f'{{model="{MODEL}"}} 4', " 4") + replica("a", 0)
    page = page.replace(f'model="{MODEL}",', "")
    _, lines = show([page, page])
    assert lines[1].endswith("at most 4")
    assert "a H100 7 3 125% 30% 60% 80% 0 0" in lines


@pytest.mark.parametrize("path", ["", "/", "/v1", "/metrics"])
def test_a_sleeping_fleet_is_no_error_at_any_of_its_addresses(show, path):
    code, lines = show([FLEET, FLEET], path=path)
    assert (code, lines[1]) == (0, "Replicas: 0 running, 0 starting, 0 stopping, at most 4")
    assert len(lines) == 3


def test_a_silent_controller_or_ingress_does_not_look_like_sleep(show):
    page = FLEET.replace("controller_up 1", "controller_up 0").replace('y"} 1', 'y"} 0')
    _, lines = show([page, page])
    assert lines[1] == "Replicas: unknown, since Ray Serve's controller does not answer"
    assert lines[3] == "Ingresses that do not answer: y"


def test_a_page_that_waited_for_a_silent_process_does_not_lower_the_rates(show):
    _, lines = show([FLEET + replica("a", 0), FLEET + replica("a", 20)], last_page_s=3)
    assert "a H100 7 3 125% 30% 60% 80% 100 10" in lines


def test_a_page_that_breaks_off_is_not_shown(show):
    code, (line,) = show([FLEET], missing_bytes=500)
    assert code == 1
    assert line.endswith("the page is incomplete.")


def test_watching_outlasts_a_failed_reading(show):
    pages = [FLEET + replica("a", 0), FLEET + replica("a", 20), None, FLEET + replica("a", 100)]
    code, lines = show(pages, "--watch")
    assert code == 130
    assert [line.split()[-1] for line in lines if line.startswith("a ")] == ["10", "20"]
    assert any(line.startswith("Cannot read") for line in lines)


@pytest.mark.parametrize(
    "page",
    ["<html>Welcome</html>", "up 1\n", FLEET + 'warmkv_replica_up{replica="a', 2 * FLEET],
    ids=["html", "other metrics", "garbled", "two fleets"],
)
def test_another_kind_of_server_is_named_as_such(show, page):
    code, (line,) = show([page])
    assert code == 1
    assert line.endswith("does not show a WarmKV server's metrics.")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://127.0.0.1:{}", "refused"),
        ("127.0.0.1:port", "port"),
        ("file:///tmp", "a URL like"),
        ("me:s3cret@127.0.0.1:{}", "holds a user or password"),
    ],
)
def test_a_wrong_address_ends_the_command_with_the_cause(url, cause, capsys):
    assert main(["status", url.format(free_port())]) == 1
    assert cause in capsys.readouterr().err
