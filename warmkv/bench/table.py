"""Prints one run, or several side by side."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from warmkv.bench.runs import Result, Run, side_by_side
from warmkv.bench.text import number, one_line


def print_run(run: Run) -> None:
    _print(f"{run.model} at {run.url}", list(run.results), list(run.results.values()))


def print_comparison(runs: Sequence[Run]) -> None:
    for name, results in side_by_side(runs).items():
        labels = [run.label for run, result in zip(runs, results, strict=True) if result]
        _print(name, labels, [result for result in results if result], with_speed=True)


def _print(title: str, headers: list[str], results: list[Result], with_speed: bool = False) -> None:
    columns = (Column(one_line(header), justify="right", overflow="fold") for header in headers)
    table = Table(Column(no_wrap=True), *columns, box=box.SIMPLE_HEAD)
    if with_speed:
        rates = [result.output_tokens_per_s for result in results]  # text answers vary in length
        table.add_row("Speed", *(f"{rate / rates[0]:.2f}x" for rate in rates))
    cells = [_cells(result) for result in results]
    for figure in cells[0]:
        table.add_row(figure, *(column[figure] for column in cells))
    console = Console(markup=False, emoji=False, highlight=False)  # labels are users' text
    console.print(one_line(title), style="bold", soft_wrap=True)
    console.print(table)


def _cells(result: Result) -> dict[str, str]:
    hit_rate = result.cache_hit_rate
    cells = {
        "Seconds, median": number(result.seconds),
        "Requests/s": number(result.requests_per_s),
        "Output tokens/s": number(result.output_tokens_per_s),
        "Prompt tokens/s": number(result.prompt_tokens_per_s),
        "Cache hit rate": "unknown" if hit_rate is None else f"{hit_rate:.1%}",
        "Tokens per chunk": number(result.tokens_per_chunk),
    }
    timings = {
        "Time to first token": result.ttft_s,
        "Time per output token": result.time_per_token_s,
        "Gap between chunks": result.chunk_gap_s,
        "Whole request": result.latency_s,
    }
    for name, times in timings.items():
        for rank in ("p50", "p90", "p99"):
            cells[f"{name}, {rank} ms"] = number(1000 * getattr(times, rank)) if times else "-"
    return cells
