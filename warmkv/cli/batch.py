"""`warmkv batch`: a file of requests in and a file of responses out, without a server."""

import argparse
import asyncio
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.cli.main import CommandError
from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.settings import EngineSettings


@dataclass
class _Tally:
    rows: int = 0
    successes: int = 0
    first_error: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.jsonl", help="One request a line.")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT.jsonl",
        help="Gets one row a request, in the order in which they finish. It is overwritten.",
    )
    parser.add_argument(
        "--served-model-name", help="The model that the requests name. Default: --model."
    )
    add_setting_flags(parser, EngineSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = ApiSettings.parse(given_settings(arguments, ApiSettings))
    source, target = arguments.input, arguments.output
    try:
        if target.is_file() and target.samefile(source):
            raise CommandError("The output would overwrite the input.")
        with source.open(encoding="utf-8-sig", errors="surrogateescape") as requests:
            total = _count(requests)
            if total == 0:
                raise CommandError(f"{source} has no requests.")
            target.open("a").close()  # fails before the model loads, yet spares earlier results
            tally = asyncio.run(_run(settings, requests, target, total))
    except OSError as error:
        raise CommandError(f"{error.filename or target}: {error.strerror}.") from error
    summary = f"{tally.successes} of {tally.rows} requests succeeded; see {target}."
    if tally.first_error:
        summary += f" The first error: {tally.first_error}"
    if not tally.successes:
        raise CommandError(summary)
    print(summary, file=sys.stderr)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, line in enumerate(file, 1) if (text := line.strip()))


def _count(file: TextIO) -> int | None:
    if not file.seekable():
        return None
    total = sum(1 for _ in _lines(file))
    file.seek(0)
    return total


async def _run(settings: ApiSettings, requests: TextIO, target: Path, total: int | None) -> _Tally:
    # Imported late, so that --help and a wrong path are answered at once.
    from warmkv.deployments.api.batch import BatchRunner
    from warmkv.deployments.api.jobs import ServedModel
    from warmkv.deployments.api.local_fleet import LocalFleet
    from warmkv.engine.frontend.async_engine import AsyncEngine
    from warmkv.engine.models.config import read_spec
    from warmkv.engine.startup import load_engine

    spec, tally = read_spec(settings), _Tally()
    loaded = load_engine(settings, spec)
    engine = loaded.engine
    model = ServedModel(settings, spec, lambda: engine.scheduler.limits)
    fleet = LocalFleet(AsyncEngine(engine, model.grammars))
    try:
        with target.open("w") as results, tqdm(total=total, unit="request") as bar:

            def write(row: dict[str, Any]) -> None:
                print(json.dumps(row), file=results, flush=True)
                tally.rows += 1
                tally.successes += row["error"] is None
                tally.first_error = tally.first_error or (row["error"] or {}).get("message")
                bar.update()

            at_once = 2 * engine.scheduler.max_sequences  # so that a free slot is taken at once
            await BatchRunner(model, fleet).run(_lines(requests), write, at_once=at_once)
    finally:
        if fleet.engine.loop.close() and loaded.store:
            loaded.store.flush_and_close()
    return tally
