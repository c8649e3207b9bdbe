"""Checks the files that a command will write, before minutes of work and not after."""

from pathlib import Path

from warmkv.cli.main import CommandError

CHART_SUFFIXES = (".png", ".svg", ".pdf")


def check_destinations(output: Path | None = None, chart: Path | None = None) -> None:
    if chart and chart.suffix.lower() not in CHART_SUFFIXES:
        raise CommandError(f"--chart must end in one of {', '.join(CHART_SUFFIXES)}.")
    for path in (output, chart):
        if path and path.is_dir():
            raise CommandError(f"Cannot write {path}: it is a folder.")
        if path and not path.parent.is_dir():
            raise CommandError(f"Cannot write {path}: there is no folder {path.parent}.")
