"""Draws runs side by side: a row for each workload, a column for each measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from warmkv.bench.runs import Percentiles, Result, Run, side_by_side
from warmkv.bench.text import number, one_line

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
HEADINGS = (
    "Throughput (higher is better)\nmedian; line: range of repeats",
    "Time to first token (lower is better)\np50; line: up to p99",
    "Time per output token (lower is better)\np50; line: up to p99",
)


@dataclass(frozen=True)
class _Bar:
    value: float
    low: float
    high: float
    text: str


def draw(runs: Sequence[Run], path: Path) -> None:
    """Write the chart in the format that the path's suffix names."""
    workloads = side_by_side(runs)
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):  # labels stay text
        height = 0.6 + len(workloads) * (0.35 + 0.3 * len(runs))
        figure = Figure(figsize=(12, height), layout="constrained")
        grid = figure.subplots(len(workloads), len(HEADINGS), sharey="row", squeeze=False)
        for axes, heading in zip(grid[0], HEADINGS, strict=True):
            axes.set_title(heading, loc="left", fontsize=10)
        for row, (name, results) in zip(grid, workloads.items(), strict=True):
            row[0].set_ylabel(name, fontweight="bold", rotation=0, ha="right", va="center")
            row[0].yaxis.labelpad = 12
            row[0].set_yticks(range(len(runs)), [one_line(run.label) for run in runs])
            row[0].set_ylim(len(runs) - 0.3, -0.7)
            _draw_panel(row[0], [_throughput(each) if each else None for each in results])
            _draw_panel(row[1], [_timing(each.ttft_s) if each else None for each in results])
            _draw_panel(
                row[2], [_timing(each.time_per_token_s) if each else None for each in results]
            )
        figure.savefig(path, dpi=150)


def _throughput(result: Result) -> _Bar:
    rate, unit = result.output_tokens_per_s, "tokens/s"
    if result.workload.output_tokens == 1:  # the work is all in the prompt
        rate, unit = result.prompt_tokens_per_s, "prompt tokens/s"
    rates = [rate * result.seconds / seconds for seconds in result.repeat_seconds]
    return _Bar(rate, min(rates), max(rates), f"{number(rate)} {unit}")


def _timing(times: Percentiles | None) -> _Bar | None:
    if times is None:
        return None
    p50_ms, p99_ms = 1000 * times.p50, 1000 * times.p99
    return _Bar(p50_ms, p50_ms, p99_ms, f"{number(p50_ms)} ms (p99 {number(p99_ms)})")


def _draw_panel(axes: Axes, bars: list[_Bar | None]) -> None:
    """One bar a run. Each panel has a scale of its own, from zero, so bars carry their values."""
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    widest = max((bar.high for bar in bars if bar), default=0) or 1
    axes.set_xlim(0, 2 * widest)  # leaves room for the text
    for place, bar in enumerate(bars):
        text, end = "n/a", 0.0
        if bar:
            axes.barh(place, bar.value, height=0.75, color=COLOURS[place % len(COLOURS)])
            axes.hlines(place, bar.low, bar.high, color="black", linewidth=1)
            text, end = bar.text, bar.high
        axes.text(end + 0.03 * widest, place, text, va="center", color="black" if bar else "grey")
