"""`warmkv bench`: measures an OpenAI-compatible server, or compares saved runs."""

import argparse
import asyncio
import os
from dataclasses import asdict, dataclass, fields, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

from warmkv.bench import BenchError
from warmkv.bench.client import DEFAULT_URL, Client, api_root
from warmkv.bench.measure import play, summarize
from warmkv.bench.prompts import TEXT_WORKLOADS, TextWorkload, read_prompts
from warmkv.bench.runs import Result, Run, load_run
from warmkv.bench.table import print_comparison, print_run
from warmkv.bench.workloads import WARM_UP, WORKLOADS, Load, Workload
from warmkv.cli.destinations import check_destinations
from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.cli.main import CommandError
from warmkv.engine.settings import Settings, setting

STANDARD_OUTPUT = Path("-")
MAX_TOKENS = 2**20


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    model: str | None = setting(None, "The model to ask for. Default: the first in /v1/models.")
    label: str | None = setting(
        None, "The run's name in comparisons. Default: the --output file's name, or the host."
    )
    repeats: int = setting(3, "How often each workload runs.", at_least=1, at_most=1000)
    timeout: float = setting(600, "Most seconds for one request.", at_least=0.1, at_most=86400)


@dataclass(frozen=True, kw_only=True)
class Sizes(Settings):
    """Each one that is given replaces that size in every chosen workload."""

    users: int | None = setting(None, "Conversations at once.", at_least=1, at_most=4096)
    turns: int | None = setting(None, "Requests from each user.", at_least=1, at_most=10_000)
    system_tokens: int | None = setting(
        None, "Tokens that begin every prompt.", at_least=0, at_most=MAX_TOKENS
    )
    turn_tokens: int | None = setting(
        None, "New prompt tokens in each request.", at_least=1, at_most=MAX_TOKENS
    )
    output_tokens: int | None = setting(
        None, "Tokens in each answer.", at_least=1, at_most=MAX_TOKENS
    )

    def apply(self, workload: Workload | TextWorkload) -> Load:
        given = {name: size for name, size in asdict(self).items() if size is not None}
        if unfit := given.keys() - {declared.name for declared in fields(workload)}:
            raise BenchError(f"--{min(unfit).replace('_', '-')} does not apply to text workloads.")
        return replace(workload, **given)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The API key comes from OPENAI_API_KEY. A size applies to all chosen workloads."
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "url", nargs="?", help=f"The server, with or without /v1. Default: {DEFAULT_URL}."
    )
    source.add_argument(
        "--compare", nargs="+", type=Path, metavar="RUN", help="Show saved runs side by side."
    )
    parser.add_argument(
        "--workload",
        action="append",
        choices=[*WORKLOADS, *TEXT_WORKLOADS],
        help=f"A workload to run; may be given again. Default: {', '.join(WORKLOADS)}.",
    )
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="Run these requests: JSON, one a line."
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="Save the run as JSON; - prints it instead."
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="Draw a .png, .svg or .pdf.")
    add_setting_flags(parser, BenchSettings)
    add_setting_flags(parser, Sizes)


def run(arguments: argparse.Namespace) -> None:
    try:
        check_destinations(arguments.output, arguments.chart)
        runs = _compare(arguments) if arguments.compare else [asyncio.run(_measure(arguments))]
        if arguments.chart:
            from warmkv.bench.chart import draw  # matplotlib is slow to import

            draw(runs, arguments.chart)
    except (BenchError, OSError) as error:
        raise CommandError(str(error)) from None


def _compare(arguments: argparse.Namespace) -> list[Run]:
    given = given_settings(arguments, BenchSettings) | given_settings(arguments, Sizes)
    if given or arguments.workload or arguments.prompts or arguments.output:
        raise BenchError("--compare measures nothing, so --chart is the only flag that it takes.")
    runs = [load_run(path) for path in arguments.compare]
    if len({each.label for each in runs}) < len(runs):  # only the paths tell them apart
        named = zip(runs, arguments.compare, strict=True)
        runs = [each.model_copy(update={"label": str(path)}) for each, path in named]
    print_comparison(runs)
    return runs


async def _measure(arguments: argparse.Namespace) -> Run:
    settings = BenchSettings.parse(given_settings(arguments, BenchSettings))
    workloads = _chosen_workloads(arguments)
    root, output = api_root(arguments.url or DEFAULT_URL), arguments.output
    default_label = output.stem if output and output != STANDARD_OUTPUT else root.authority
    started = datetime.now(UTC).replace(microsecond=0)
    results: dict[str, Result] = {}
    api_key = os.environ.get("OPENAI_API_KEY", "").strip()
    async with Client(root, api_key, settings.timeout) as client:
        model = settings.model or await client.first_model()
        await play(client, model, WARM_UP)
        try:
            for name, workload in workloads.items():
                results[name] = await _repeat(client, model, name, workload, settings.repeats)
        finally:
            if results:  # what has finished outlives a failure or Ctrl-C
                measured = Run(
                    label=settings.label or default_label,
                    url=str(root),
                    model=model,
                    started=started,
                    warmkv_version=version("warmkv"),
                    results=results,
                )
                _report(measured, output)
    return measured


def _chosen_workloads(arguments: argparse.Namespace) -> dict[str, Load]:
    chosen = {name: (WORKLOADS | TEXT_WORKLOADS)[name] for name in arguments.workload or ()}
    if arguments.prompts:
        chosen["prompts"] = read_prompts(arguments.prompts)
    sizes = Sizes.parse(given_settings(arguments, Sizes))
    return {name: sizes.apply(workload) for name, workload in (chosen or WORKLOADS).items()}


async def _repeat(client: Client, model: str, name: str, workload: Load, times: int) -> Result:
    total = times * workload.requests
    # disable=None draws the bar only on a terminal.
    with tqdm(desc=name, total=total, unit="request", mininterval=0.5, disable=None) as bar:
        return summarize(
            workload, [await play(client, model, workload, bar.update) for _ in range(times)]
        )


def _report(measured: Run, output: Path | None) -> None:
    if output == STANDARD_OUTPUT:
        print(measured.to_json(), end="")
        return
    try:
        if output:  # first, because printing to a closed pipe ends the process
            output.write_text(measured.to_json())
    finally:
        print_run(measured)
