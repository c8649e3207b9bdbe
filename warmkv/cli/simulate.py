"""`warmkv simulate`: replay a request trace through a simulated fleet."""

import argparse
import json
from itertools import product
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from tqdm import tqdm

from warmkv.cli.destinations import check_destinations
from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.cli.main import CommandError
from warmkv.deployments.simulator.fleet import simulate
from warmkv.deployments.simulator.policies import POLICIES
from warmkv.deployments.simulator.results import Figures, measured_window, summarize
from warmkv.deployments.simulator.settings import PRESETS, SimulationSettings
from warmkv.deployments.simulator.trace import TracedRequest, TraceError, read_trace

MAX_SIZES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="A JSON Lines file in Mooncake's format.")
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")
    parser.add_argument(
        "--chart",
        type=Path,
        metavar="FILE",
        help="Draw replicas, hit rate and TTFT over time, or hit rate against the sizes.",
    )
    parser.add_argument(
        "--policy", action="append", choices=POLICIES, help="Run this one. May be repeated."
    )
    parser.add_argument(
        "--preset", choices=PRESETS, help="Start from the server's own limits on this GPU."
    )
    sweeps = parser.add_mutually_exclusive_group()
    for part, flag in (("pool", "--pool-sizes"), ("store", "--store-sizes")):
        description = f"Run once for each of these tokens in a replica's {part}."
        sweeps.add_argument(flag, type=_sizes, metavar="N,N,...", help=description)
    add_setting_flags(parser, SimulationSettings)


def run(arguments: argparse.Namespace) -> None:
    given = PRESETS.get(arguments.preset, {}) | given_settings(arguments, SimulationSettings)
    check_destinations(chart=arguments.chart)
    try:
        if sizes := arguments.pool_sizes:
            _sweep(arguments, given, "kv_cache_tokens", sizes, "Tokens in each pool")
        elif sizes := arguments.store_sizes:
            _sweep(arguments, given, "kv_store_tokens", sizes, "Tokens in each store")
        else:
            _compare(arguments, SimulationSettings.parse(given))
    except (TraceError, OSError) as error:
        raise CommandError(str(error)) from error


def _compare(arguments: argparse.Namespace, settings: SimulationSettings) -> None:
    trace = _read(arguments.trace, settings)
    window = measured_window(trace, settings)
    runs, figures = {}, {}
    for name in tqdm(_policies(arguments), unit="policy", leave=False, disable=None):
        runs[name] = simulate(trace, name, settings)
        figures[name] = summarize(runs[name], window, settings)
    if arguments.json:
        print(json.dumps({name: it._asdict() for name, it in figures.items()}, indent=2))
    else:
        _print_table(figures, has_store=settings.store_blocks > 0)
        # No check can tell a trace whose timestamps are seconds, but its owner can, from this.
        span_s, counted = trace[-1].at_s, window.stop - window.start
        print(f"The trace has {len(trace):,} requests in {span_s:,.1f} s; {counted:,} are counted.")
    if arguments.chart:
        from warmkv.deployments.simulator.chart import draw  # matplotlib is slow to import

        draw(runs, settings.speed, _title(arguments, settings), arguments.chart)


def _sweep(
    arguments: argparse.Namespace, given: dict[str, Any], setting: str, sizes: list[int], label: str
) -> None:
    fleets = {size: SimulationSettings.parse(given | {setting: size}) for size in sizes}
    smallest, policies = fleets[sizes[0]], _policies(arguments)
    trace = _read(arguments.trace, smallest)
    window = measured_window(trace, smallest)
    figures: dict[str, dict[int, Figures]] = {name: {} for name in policies}
    for name, size in tqdm(list(product(policies, sizes)), unit="run", leave=False, disable=None):
        figures[name][size] = summarize(simulate(trace, name, fleets[size]), window, fleets[size])
    rates = {name: {size: row[size].hit_rate for size in sizes} for name, row in figures.items()}
    if arguments.json:
        rows = {
            name: {size: row[size]._asdict() for size in sizes} for name, row in figures.items()
        }
        print(json.dumps(rows, indent=2))
    else:
        table = Table(*(Column(header, justify="right") for header in (label, *policies)), box=None)
        for size in sizes:
            table.add_row(f"{size:,}", *(f"{rates[name][size]:.1%}" for name in policies))
        Console().print(table)
    if arguments.chart:
        from warmkv.deployments.simulator.chart import draw_sweep

        draw_sweep(rates, label, _title(arguments, smallest), arguments.chart)


def _sizes(text: str) -> list[int]:
    sizes = text.split(",")
    if len(sizes) > MAX_SIZES or not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(
            f"expected up to {MAX_SIZES} whole numbers, as in 262144,524288, not {text!r}"
        )
    return sorted(set(map(int, sizes)))


def _policies(arguments: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(arguments.policy or POLICIES))


def _read(path: Path, settings: SimulationSettings) -> list[TracedRequest]:
    return read_trace(path, settings.block_size, settings.pool_blocks * settings.block_size)


def _title(arguments: argparse.Namespace, settings: SimulationSettings) -> str:
    return f"{arguments.trace.name} at {settings.speed:g}x"


def _print_table(figures: dict[str, Figures], *, has_store: bool) -> None:
    headers = ["Hit rate", "Mean TTFT", "p99 TTFT", "Token gap", "Replicas", "Load"]
    headers += ["From store"] * has_store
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
            *[f"{it.store_hit_rate:.1%}"] * has_store,
        )
    Console().print(table)
