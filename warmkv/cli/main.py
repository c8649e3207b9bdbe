"""Parses the command line and hands over to a subcommand."""

import argparse
import importlib
import sys
from importlib.metadata import version

from warmkv.cli.abbreviations import spell_out
from warmkv.engine.errors import StartupError

COMMANDS = {
    "serve": "Start the server.",
    "check": "Say whether a model loads and what it needs, without downloading its weights.",
    "doctor": "Check this machine's driver, libraries, kernels and speed, for a bug report.",
    "status": "Show a running server's replicas.",
    "batch": "Run a file of requests in OpenAI's batch format, without a server.",
    "cache": "Show the size of a KV store, or clear it.",
    "bench": "Measure any OpenAI-compatible server, or compare saved runs.",
    "simulate": "Replay a request trace through a simulated fleet.",
}


class CommandError(Exception):
    """Ends a command with its message and a non-zero status, and without a traceback."""


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="warmkv", description="An LLM inference server.")
    parser.add_argument("--version", action="version", version=version("warmkv"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if arguments[:1] == [name]:  # some take seconds to import, so only the chosen one is
            module = importlib.import_module(f"warmkv.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
            respell = getattr(module, "respell", list)
            arguments = [name, *respell(spell_out(name, arguments[1:]))]
    parsed = parser.parse_args(arguments)
    try:
        parsed.run(parsed)
    except (CommandError, StartupError) as error:
        print(f"warmkv: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
