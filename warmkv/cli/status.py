"""`warmkv status`: a running fleet as a table, read from its /metrics."""

import argparse
import contextlib
import http.client
import time
from functools import partial
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from warmkv.bench import BenchError
from warmkv.bench.client import DEFAULT_URL, api_root
from warmkv.bench.text import one_line
from warmkv.cli.main import CommandError

PERIOD_S = 2.0  # between the two readings that a rate needs
TIMEOUT_S = 15.0
MAX_PAGE_BYTES = 64 * 2**20
_FIGURES = ("Run", "Wait", "Load", "KV in use", "KV cached", "Hit rate", "In tok/s", "Out tok/s")


class Reading:
    """One page of metrics. Names go without their prefix."""

    def __init__(self, page: str, at: float) -> None:
        self.at = at
        self._samples: dict[str, list[tuple[dict[str, str], float]]] = {}
        for family in text_string_to_metric_families(page):
            for name, labels, value, *_ in family.samples:
                self._samples.setdefault(name.removeprefix("warmkv_"), []).append((labels, value))

    def total(self, name: str, **labels: str) -> float:
        return sum(value for _, value in self._find(name, labels))

    def values_of(self, label: str, name: str, **labels: str) -> list[str]:
        return [found[label] for found, _ in self._find(name, labels)]

    def _find(self, name: str, labels: dict[str, str]) -> list[tuple[dict[str, str], float]]:
        samples = self._samples.get(name, [])
        if samples and "model" not in samples[0][0]:  # from release 0.1.0, which has one model
            labels = {label: value for label, value in labels.items() if label != "model"}
        return [it for it in samples if labels.items() <= it[0].items()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        nargs="?",
        default=DEFAULT_URL,
        help=f"The server, with or without /v1 or /metrics. Default: {DEFAULT_URL}.",
    )
    parser.add_argument("--watch", action="store_true", help="Keep the table up to date.")


def run(arguments: argparse.Namespace) -> None:
    try:
        url = str(api_root(arguments.url.removesuffix("/metrics")).parent / "metrics")
    except BenchError as error:
        raise CommandError(str(error)) from None
    console = Console(markup=False, emoji=False, highlight=False)  # names are users' text
    earlier = read(url)
    if not arguments.watch:
        time.sleep(PERIOD_S)
        console.print(describe(earlier, read(url)))
        return
    with Live(console=console, auto_refresh=False) as live:
        # Only a terminal can be redrawn. A file or a pipe gets one table after another.
        show = live.update if console.is_terminal else console.print
        while True:
            time.sleep(PERIOD_S)
            try:
                latest = read(url)
            except CommandError as error:  # the server may be restarting
                show(Text(str(error)))
            else:
                show(describe(earlier, latest))
                earlier = latest
            live.refresh()


def read(url: str) -> Reading:
    at = time.monotonic()  # replicas answer at once, though the page may wait for a silent one
    try:
        with urlopen(url, timeout=TIMEOUT_S) as response:
            page = response.read(MAX_PAGE_BYTES).decode(errors="replace")
            if response.length:  # what Content-Length still promises
                raise CommandError(f"Cannot read {url}: the page is incomplete.")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = one_line(str(getattr(error, "reason", error)))
        raise CommandError(f"Cannot read {url}: {cause}.") from error
    with contextlib.suppress(ValueError):  # not in Prometheus's format
        reading = Reading(page, at)
        models = reading.values_of("model", "model_info")
        if models and len(set(models)) == len(models):
            return reading
    raise CommandError(f"{url} does not show a WarmKV server's metrics.")


def describe(earlier: Reading, latest: Reading) -> Group:
    parts: list[RenderableType] = []
    for model in latest.values_of("model", "model_info"):
        if parts and not isinstance(parts[-1], Table):  # which ends with an empty line
            parts.append(Text())
        parts += _describe_model(earlier, latest, model)
    ingresses = latest.values_of("ingress", "ingress_up")
    if silent := [it for it in ingresses if not latest.total("ingress_up", ingress=it)]:
        parts.append(Text(f"Ingresses that do not answer: {one_line(', '.join(silent))}"))
    return Group(*parts)


def _describe_model(earlier: Reading, latest: Reading, model: str) -> list[RenderableType]:
    title = Text(one_line(model), style="bold")
    summary = Text("\n".join(_summary(latest, model)))
    figures = (Column(name.replace(" ", "\n", 1), justify="right") for name in _FIGURES)
    table = Table(
        Column("Replica", no_wrap=True),
        Column("Device", overflow="fold"),
        *figures,
        box=box.SIMPLE_HEAD,
        padding=0,
    )
    for replica in latest.values_of("replica", "replica_up", model=model):
        table.add_row(one_line(replica), *_cells(earlier, latest, replica))
    return [title, summary, table] if table.rows else [title, summary]


def _summary(latest: Reading, model: str) -> list[str]:
    total = partial(latest.total, model=model)
    replicas = "unknown, since Ray Serve's controller does not answer"
    if latest.total("controller_up"):
        states = ("running", "starting", "stopping")
        counts = (f"{total('replicas', state=state):.0f} {state}" for state in states)
        replicas = f"{', '.join(counts)}, at most {total('replicas_max'):.0f}"
    causes = filter(None, latest.values_of("cause", "model_failed", model=model))
    return [
        f"Replicas: {replicas}",
        f"Requests without a first token: {total('num_requests_unanswered'):.0f}",
        *(f"Cannot start as configured: {one_line(cause)}" for cause in causes),
    ]


def _cells(earlier: Reading, latest: Reading, replica: str) -> list[str]:
    def now(name: str, **labels: str) -> float:
        return latest.total(name, replica=replica, **labels)

    def share(part: float, whole: float) -> str:
        return f"{part / whole:.0%}" if whole else "-"

    def rate(name: str) -> str:
        if not earlier.total("replica_up", replica=replica):
            return "-"
        return (
            f"{(now(name) - earlier.total(name, replica=replica)) / (latest.at - earlier.at):,.0f}"
        )

    if not now("replica_up"):
        return ["no answer"]
    (device,) = latest.values_of("device", "replica_info", replica=replica)
    return [
        one_line(device),
        f"{now('num_requests_running'):.0f}",
        f"{now('num_requests_waiting'):.0f}",
        f"{now('replica_pressure'):.0%}",
        share(now("kv_blocks", state="in_use"), now("kv_blocks")),
        share(now("kv_blocks", state="cached"), now("kv_blocks")),
        share(now("prefix_cache_hits_total"), now("prefix_cache_queries_total")),
        rate("computed_tokens_total"),
        rate("sampled_tokens_total"),
    ]
