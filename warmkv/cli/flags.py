"""Turns a `Settings` class into command-line flags, and the parsed flags back into settings."""

import argparse
import json
from collections.abc import Collection
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from warmkv.engine.settings import Settings, Table, Tables, Texts, required_type


class _AddAdapters(argparse.Action):
    """Each word is `NAME=FOLDER`, vLLM's JSON with `name` and `path`, or the setting's own JSON."""

    def __call__(
        self, parser: Any, parsed: argparse.Namespace, words: Any, flag: Any = None
    ) -> None:
        modules = vars(parsed).setdefault(self.dest, {})
        for word in words:
            try:
                given = json.loads(word) if word.startswith("{") else dict([word.split("=", 1)])
            except ValueError:
                raise argparse.ArgumentError(
                    self, f"{word!r} is not NAME=FOLDER or JSON."
                ) from None
            if {"name", "path"} <= given.keys():
                given = {str(given["name"]): given["path"]}
            if twice := given.keys() & modules.keys():
                raise argparse.ArgumentError(self, f"{min(twice)!r} is given twice.")
            modules |= given


def add_setting_flags(
    parser: argparse.ArgumentParser, settings: type[Settings], only: Collection[str] = ()
) -> None:
    for declared in (it for it in fields(settings) if it.name in only or not only):
        kind, description = required_type(declared.type), declared.metadata["description"]
        options: dict[str, Any] = {"type": str if kind in (Texts, Table, Tables) else kind}
        if declared.name == "lora_modules":
            options = {"nargs": "+", "action": _AddAdapters, "metavar": "NAME=FOLDER"}
        elif kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(kind) is Literal:
            options = {"choices": get_args(kind)}
        if declared.default is not None:
            description += f" Default: {declared.default}."
        parser.add_argument(
            f"--{declared.name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            help=description.replace("%", "%%"),
            **options,
        )


def given_settings(arguments: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    """The settings that the user gave, ready for `Settings.parse`."""
    names = {declared.name for declared in fields(settings)}
    return {name: value for name, value in vars(arguments).items() if name in names}
