"""Reads metrics, directly or through a real Prometheus on 127.0.0.1."""

import contextlib
import json
import shutil
import subprocess
import time
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml
from prometheus_client import generate_latest

from tests.support.cluster import ROOT, free_port, wait_until
from warmkv.cli.status import Reading, read
from warmkv.deployments.metrics.scrape import Page

CONFIGS = ROOT / "configs"
SCRAPE_S = 5  # longer than the server waits for a silent process

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool on the PATH (Debian's package: prometheus)",
)


def reading_of(metrics):
    return Reading(generate_latest(Page([metrics])).decode(), at=0)


def scrape(server):
    return read(f"{server.url}/metrics")


def promtool(*arguments, stdin=None):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def dashboards():
    files = sorted(CONFIGS.glob("grafana/dashboards/*.json"))
    return [json.loads(file.read_text()) for file in files]


def panels():
    return [it for board in dashboards() for it in board["panels"] if it["type"] != "row"]


def alert_rules():
    (group,) = yaml.safe_load((CONFIGS / "prometheus/alerts.yaml").read_text())["groups"]
    return group["rules"]


class Prometheus:
    def __init__(self, address):
        self._address = address
        self._started_at = time.time()

    def now(self, query):
        """The value of each series."""
        return [float(it["value"][1]) for it in self.get("query", query=query)["result"]]

    def ever(self, query):
        """Every value that any series has had."""
        found = self.get(
            "query_range", query=query, start=self._started_at, end=time.time(), step=1
        )
        return [float(value) for series in found["result"] for _, value in series["values"]]

    def wait_for(self, query):
        wait_until(lambda: self.now(query), f"Prometheus finds {query}")

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.now("vector(1)")

    def get(self, endpoint, **parameters):
        url = f"http://{self._address}/api/v1/{endpoint}?{urlencode(parameters)}"
        with urlopen(url, timeout=60) as response:
            return json.load(response)["data"]


@contextlib.contextmanager
def run_prometheus(target, folder):
    """With the shipped config and alerts, but another target and a quicker pace."""
    shutil.copytree(CONFIGS / "prometheus", folder, dirs_exist_ok=True)
    file, address = folder / "prometheus.yaml", f"127.0.0.1:{free_port()}"
    config = yaml.safe_load(file.read_text())
    config["global"] = dict.fromkeys(config["global"], f"{SCRAPE_S}s")
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    file.write_text(yaml.safe_dump(config))
    flags = {"config.file": file, "storage.tsdb.path": folder / "data"}
    flags |= {"web.listen-address": address, "log.level": "warn"}
    with subprocess.Popen(["prometheus", *(f"--{k}={v}" for k, v in flags.items())]) as process:
        try:
            prometheus = Prometheus(address)
            wait_until(prometheus.is_ready, "Prometheus is ready")
            yield prometheus
        finally:
            process.kill()
