"""`warmkv doctor`: checks this machine, and prints a report to paste into a bug."""

import argparse
from contextlib import closing

from warmkv.cli.main import CommandError
from warmkv.doctor.child import Child
from warmkv.doctor.examination import examine
from warmkv.doctor.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="Whose kernels to check. auto takes a GPU if torch can use one.",
    )
    parser.add_argument("--no-benchmark", action="store_true", help="Check, but time nothing.")


def run(arguments: argparse.Namespace) -> None:
    with closing(Child()) as child:
        report = Report(child.run)
        examine(report, arguments.device, times=not arguments.no_benchmark)
    if report.failures:
        raise CommandError(f"These checks failed: {'; '.join(report.failures)}.")
    print("\nEvery check passed.")
