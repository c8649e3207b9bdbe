"""`warmkv batch`: a file of requests in and a file of responses out, without a server."""

import argparse
import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from warmkv.cli.batch_file import read_requests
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
    parser.add_argument(
        "input", type=Path, metavar="IN.jsonl", help="One request a line, or an array."
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT.jsonl",
        help="Gets one row a request, in the order in which they finish. It is overwritten.",
    )
    parser.add_argument(
        "--error-file",
        type=Path,
        metavar="ERRORS.jsonl",
        help="Gets the failed requests' rows instead, exactly as OpenAI's error file has them.",
    )
    parser.add_argument(
        "--served-model-name", help="The model that the requests name. Default: --model."
    )
    add_setting_flags(parser, EngineSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = ApiSettings.parse(given_settings(arguments, ApiSettings))
    source, target = arguments.input, arguments.output
    targets = [target, arguments.error_file] if arguments.error_file else [target]
    try:
        if any(it.is_file() and it.samefile(source) for it in targets):
            raise CommandError("The output would overwrite the input.")
        with source.open(encoding="utf-8-sig", errors="surrogateescape") as requests:
            total = _count(requests)
            if total == 0:
                raise CommandError(f"{source} has no requests.")
            for path in targets:
                path.open("a").close()  # fails before the model loads, yet spares earlier results
            if arguments.error_file and target.samefile(arguments.error_file):
                raise CommandError("--error-file and --output are the same file.")
            tally = asyncio.run(_run(settings, read_requests(requests), targets, total))
    except OSError as error:
        raise CommandError(f"{error.filename or target}: {error.strerror}.") from error
    summary = f"{tally.successes} of {tally.rows} requests succeeded; see {target}."
    if tally.first_error:
        summary += f" The first error: {tally.first_error}"
    if not tally.successes:
        raise CommandError(summary)
    print(summary, file=sys.stderr)


def _count(file: TextIO) -> int | None:
    if not file.seekable():
        return None
    total = sum(1 for _ in read_requests(file))
    file.seek(0)
    return total


async def _run(
    settings: ApiSettings,
    requests: Iterator[tuple[int, str]],
    targets: list[Path],
    total: int | None,
) -> _Tally:
    # Imported late, so that --help and a wrong path are answered at once.
    from warmkv.deployments.api.batch import BatchRunner
    from warmkv.deployments.api.catalog import Catalog, Target
    from warmkv.deployments.api.jobs import ServedModel
    from warmkv.deployments.api.local_fleet import LocalFleet
    from warmkv.deployments.api.score_sharing import ScoreSharingFleet
    from warmkv.engine.adapters.catalog import AdapterCatalog
    from warmkv.engine.frontend.async_engine import AsyncEngine
    from warmkv.engine.models.config import read_spec
    from warmkv.engine.startup import load_engine

    spec, tally = read_spec(settings), _Tally()
    AdapterCatalog(settings, spec).check()
    loaded = load_engine(settings, spec)
    engine = loaded.engine
    model = ServedModel(settings, spec, lambda: engine.scheduler.limits)
    weights = loaded.weights.first_version
    fleet = LocalFleet(AsyncEngine(engine, model.tokenizer.grammars, first_weights=weights))
    target = Target(model, ScoreSharingFleet(fleet) if settings.enable_prefix_caching else fleet)
    runner = BatchRunner(Catalog([target]))
    try:
        with ExitStack() as files, tqdm(total=total, unit="request") as bar:
            results, *errors = (files.enter_context(path.open("w")) for path in targets)

            def write(row: dict[str, Any]) -> None:
                if row["error"] and errors:  # OpenAI sets `error` only where there is no response
                    print(json.dumps(row | {"error": None}), file=errors[0], flush=True)
                else:
                    print(json.dumps(row), file=results, flush=True)
                tally.rows += 1
                tally.successes += row["error"] is None
                tally.first_error = tally.first_error or (row["error"] or {}).get("message")
                bar.update()

            at_once = 2 * engine.scheduler.max_sequences  # so that a free slot is taken at once
            await runner.run(requests, write, at_once=at_once)
    finally:
        if fleet.engine.loop.close() and loaded.store:
            loaded.store.flush_and_close()
    return tally
