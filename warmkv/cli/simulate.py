"""`warmkv simulate`: replay a request trace through a simulated fleet."""

import argparse
import json
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from tqdm import tqdm

from warmkv.cli.destinations import check_destinations
from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.cli.main import CommandError
from warmkv.deployments.simulator.fleet import simulate
from warmkv.deployments.simulator.policies import POLICIES
from warmkv.deployments.simulator.results import Figures, measured_window, summarize
from warmkv.deployments.simulator.settings import SimulationSettings
from warmkv.deployments.simulator.trace import TraceError, read_trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="A JSON Lines file in Mooncake's format.")
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="Draw replicas, hit rate and TTFT over time."
    )
    parser.add_argument(
        "--policy", action="append", choices=POLICIES, help="Run this one. May be repeated."
    )
    add_setting_flags(parser, SimulationSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = SimulationSettings.parse(given_settings(arguments, SimulationSettings))
    chart: Path | None = arguments.chart
    check_destinations(chart=chart)
    try:
        pool_tokens = settings.pool_blocks * settings.block_size
        trace = read_trace(arguments.trace, settings.block_size, pool_tokens)
    except (TraceError, OSError) as error:
        raise CommandError(str(error)) from error

    window = measured_window(trace, settings)
    runs, figures = {}, {}
    for name in tqdm(
        dict.fromkeys(arguments.policy or POLICIES), unit="policy", leave=False, disable=None
    ):
        runs[name] = simulate(trace, name, settings)
        figures[name] = summarize(runs[name], window, settings)
    if arguments.json:
        print(json.dumps({name: it._asdict() for name, it in figures.items()}, indent=2))
    else:
        _print_table(figures)
        # No check can tell a trace whose timestamps are seconds, but its owner can, from this.
        span_s, counted = trace[-1].at_s, window.stop - window.start
        print(f"The trace has {len(trace):,} requests in {span_s:,.1f} s; {counted:,} are counted.")
    if chart:
        from warmkv.deployments.simulator.chart import draw  # matplotlib is slow to import

        try:
            draw(runs, settings.speed, f"{arguments.trace.name} at {settings.speed:g}x", chart)
        except OSError as error:
            raise CommandError(str(error)) from error


def _print_table(figures: dict[str, Figures]) -> None:
    headers = ("Hit rate", "Mean TTFT", "p99 TTFT", "Token gap", "Replicas", "Load")
    table = Table("Policy", *(Column(header, justify="right") for header in headers), box=None)
    for name, it in figures.items():
        table.add_row(
            name,
            f"{it.hit_rate:.1%}",
            f"{it.mean_ttft_s:.2f} s",
            f"{it.p99_ttft_s:.2f} s",
            f"{it.mean_token_gap_s * 1000:.1f} ms",
            f"{it.mean_replicas:.1f}",
            f"{it.prefill_load:.0%}",
        )
    Console().print(table)
