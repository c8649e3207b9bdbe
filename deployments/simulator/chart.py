"""Draws replicas, hit rate and TTFT over time, or hit rate against cache size."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from warmkv.deployments.simulator.policies import POLICIES
from warmkv.deployments.simulator.results import Outcome, Run, hit_rate

MAX_POINTS = 40
REQUESTS_PER_POINT = 20


def draw(runs: Mapping[str, Run], speed: float, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 8), layout="constrained")
    replicas, hits, ttft = figure.subplots(3, sharex=True)
    for name, run in runs.items():
        style = _style(name)
        sizes = [*run.sizes, (max(it.finished_at for it in run.outcomes), run.sizes[-1][1])]
        times = [time * speed for time, _ in sizes]
        replicas.step(times, [size for _, size in sizes], where="post", label=name, **style)
        groups = _by_time(run.outcomes)
        times = [fmean(it.arrived_at for it in group) * speed for group in groups]
        hits.plot(times, [hit_rate(group) for group in groups], marker=".", **style)
        ttft.plot(
            times, [fmean(it.ttft_s for it in group) for group in groups], marker=".", **style
        )
    replicas.set(ylabel="Replicas", ylim=(0, replicas.dataLim.ymax + 1))
    replicas.yaxis.set_major_locator(MaxNLocator(integer=True))
    hits.set(ylabel="Token hit rate", ylim=(0, None))
    hits.yaxis.set_major_formatter(PercentFormatter(1))
    ttft.set(ylabel="Mean TTFT (s)", xlabel="Trace seconds", yscale="log")
    ttft.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ttft.yaxis.set_major_formatter("{x:g}")
    ttft.yaxis.set_minor_formatter(NullFormatter())
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(runs), frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)


def draw_sweep(
    rates: Mapping[str, Mapping[int, float]], label: str, title: str, path: Path
) -> None:
    """`rates` are hit rates by policy, then by size in tokens."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    sizes = sorted(next(iter(rates.values())))
    for name, by_size in rates.items():
        axes.plot([by_size[size] for size in sizes], marker="o", label=name, **_style(name))
    axes.set_xticks(range(len(sizes)), [f"{size:,}" for size in sizes])
    axes.set(xlabel=label, ylabel="Token hit rate", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(rates), frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)


def _style(policy: str) -> dict[str, Any]:
    rank = list(POLICIES).index(policy)
    dashes = "--" if POLICIES[policy].shares_pool else "-"
    return {"color": f"C{rank}", "linestyle": dashes, "linewidth": 1.3 if rank else 2.5}


def _by_time(outcomes: list[Outcome]) -> list[list[Outcome]]:
    points = min(MAX_POINTS, len(outcomes) // REQUESTS_PER_POINT + 1)
    width = outcomes[-1].arrived_at / points or 1
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[min(outcome.arrived_at // width, points - 1)].append(outcome)
    return list(groups.values())
