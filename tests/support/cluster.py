"""Real servers for tests, each on a Ray cluster of its own that binds 127.0.0.1."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import yaml
from huggingface_hub.constants import HF_HOME

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_S = 240
OPERATORS_KEY = "the-key-of-an-operator"
RAYLET = r"\S*/raylet "


def wait_until(condition, what, timeout_s=PATIENCE_S):
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting until {what}."
        time.sleep(0.1)
    return value


# Below the range from which the system hands ports to Ray while a server starts, and apart from
# those of other test processes.
_PORTS = itertools.count(20_000 + os.getpid() % 100 * 100)


def free_port():
    while True:
        port = next(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def ray_environment():
    """Variables under which Ray joins no other cluster and calls no cloud's metadata service."""
    # Ray's socket paths must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="kv", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": home,
            "HF_HOME": HF_HOME,
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": home,
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(PATIENCE_S),
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(PATIENCE_S),
            "RAY_DEDUP_LOGS": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # or any other work on the machine starves the replicas
            # Work that no test looks at.
            "RAY_enable_worker_prestart": "0",
            "RAY_task_events_report_interval_ms": "0",
            "RAY_event_stats": "0",
            "REPORTER_UPDATE_INTERVAL_MS": "600000",
        }


class Endpoint:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def client(self, api_key="unused"):
        import openai  # here, since every test replica imports this module

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def async_client(self, api_key="unused"):
        import openai

        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def health(self):
        """The status and body of /health; a status of None while nothing listens."""
        try:
            with urllib.request.urlopen(f"{self.url}/health", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None, ""


class Server(Endpoint):
    """A command that starts Ray and listens on `port`."""

    def __init__(self, command, port, environment):
        super().__init__(port)
        self._home = environment["HOME"]
        self._log = Path(self._home, "output.log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                cwd=self._home,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_output(self, text, times=1):
        def appeared():
            has_ended = self.process.poll() is not None
            output = self.output
            assert output.count(text) >= times or not has_ended, output
            return output.count(text) >= times

        wait_until(appeared, f"the server prints {text!r}")

    def engine_pids(self):
        """By name, every Engine replica that has been given traffic, even if it has since gone."""
        logs = Path(self._home).glob("ray/session_latest/logs/serve/controller_*.log")
        started = r"Replica\(id='(\w+)', deployment='Engine'.* started successfully .*PID: (\d+)"
        text = "".join(log.read_text() for log in logs)
        return {name: int(pid) for name, pid in re.findall(started, text)}

    def processes(self, title=""):
        """All that the command started and that still run, orphans included.

        `title` is a pattern for the start of their command lines.
        """
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_ours = os.getsid(process.pid) == self.process.pid
                is_alive = is_ours and process.status() != psutil.STATUS_ZOMBIE
                if is_alive and re.match(title, " ".join(process.cmdline())):
                    found.append(process)
        return found

    def assert_clean(self):
        """Wait until no replica has a request or a block in use, and audit each."""
        raylet = self.processes(RAYLET)[0]
        address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
        probe = subprocess.run(
            [sys.executable, "-m", "tests.support.fleet"],
            env=raylet.environ() | {"RAY_ADDRESS": address},
            capture_output=True,
            text=True,
        )
        assert probe.returncode == 0, probe.stderr

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def _running(command_for, variables):
    with ray_environment() as environment:
        port = free_port()
        server = Server(command_for(port, Path(environment["HOME"])), port, environment | variables)
        try:
            yield server
        finally:
            server.kill()
            print(server.output)  # pytest shows this when a test has failed


def warmkv_serve(*flags):
    """Start `warmkv serve`, without waiting for it."""
    return _running(
        lambda port, _: [BIN / "warmkv", "serve", "--port", str(port), *map(str, flags)], {}
    )


@contextlib.contextmanager
def serve_run(*, variables=None, wait=True, **settings):
    """Run the shipped serve_config.yaml with other settings: by default two replicas of SMOL."""
    defaults = {"model": SMOL, "min_replicas": 2, "max_replicas": 2, "kv_cache_tokens": 8192}
    settings = defaults | settings

    def command(port, home):
        config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
        config["http_options"]["port"] = port
        config["applications"][0]["args"] |= settings
        (home / "serve_config.yaml").write_text(yaml.safe_dump(config))
        return [BIN / "serve", "run", "serve_config.yaml"]

    with _running(command, variables or {}) as server:
        if wait:
            _wait_for_replicas(server, max(1, settings["min_replicas"]))
        yield server


def _wait_for_replicas(server, count):
    def are_ready():
        output = server.output
        assert server.process.poll() is None, output
        assert "cannot start" not in output, output
        assert "failed to start" not in output, output
        return len(server.engine_pids()) >= count and server.health()[0] == 200

    wait_until(are_ready, f"{count} replicas are ready")


def replica_of(raw_response):
    return raw_response.headers["x-warmkv-replica"]


def cached_tokens(response):
    return response.usage.prompt_tokens_details.cached_tokens
