"""`warmkv cache`: what a KV store holds, and clearing it."""

import argparse
import contextlib
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from warmkv.cli.main import CommandError
from warmkv.engine.errors import StartupError
from warmkv.engine.models.checkpoint import read_json
from warmkv.engine.paths import expanded
from warmkv.engine.store import folder


class _Usage(NamedTuple):
    model: str
    arithmetic: str
    folder: str
    files: int
    bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="The server's kv_store_dir.")
    parser.add_argument("--clear", action="store_true", help="Remove the stored KV.")
    parser.add_argument("--tenant", help="Show or clear only this tenant's part.")
    parser.add_argument("--json", action="store_true", help="Print the sizes as JSON.")


def run(arguments: argparse.Namespace) -> None:
    root = expanded(arguments.dir)
    try:
        models = sorted(folder.model_folders(root))
        usages = [_visit(it, arguments.tenant, clear=arguments.clear) for it in models]
        others = sorted(folder.model_folders(root, of_others=True))
    except OSError as error:
        raise CommandError(f"{error.filename}: {error.strerror}.") from error
    usages = [usage for usage in usages if usage.files]
    size_bytes, files = sum(it.bytes for it in usages), sum(it.files for it in usages)
    total = f"{size_bytes / 1e9:.3f} GB in {files:,} files"
    if arguments.json:
        print(json.dumps([usage._asdict() for usage in usages], indent=2))
    elif arguments.clear:
        print(f"Removed {total}. Running replicas still have their pools, and may store from them.")
    else:
        if usages:
            _print_table(usages)
        print(f"In all: {total}.")
    if others:
        raise CommandError(f"{others[0]} was left out. Run this as the user who owns it.")


def _visit(model: Path, tenant: str | None, *, clear: bool) -> _Usage:
    sizes = []
    for path in _files(model, tenant):
        with contextlib.suppress(FileNotFoundError):  # a server may be running
            sizes.append(path.stat().st_size)
            if clear:
                path.unlink()
    about = {}
    with contextlib.suppress(StartupError):
        about = read_json(model / folder.DESCRIPTION)
    name, arithmetic = (str(about.get(key, "unknown")) for key in ("model", "arithmetic"))
    return _Usage(name, arithmetic, model.name, len(sizes), sum(sizes))


def _files(model: Path, tenant: str | None) -> Iterator[Path]:
    """An unfinished file may be any tenant's."""
    runs, partials = folder.list_folder(model)
    tag = "" if tenant is None else folder.tenant_tag(unicodedata.normalize("NFC", tenant))
    return (model / name for name in (*runs, *partials) if name in partials or name.startswith(tag))


def _print_table(usages: list[_Usage]) -> None:
    numbers = (Column(header, justify="right") for header in ("Files", "GB"))
    table = Table(Column("Model", overflow="fold"), "Arithmetic", *numbers, box=None)
    for it in usages:
        table.add_row(Text(it.model), Text(it.arithmetic), f"{it.files:,}", f"{it.bytes / 1e9:.3f}")
    Console().print(table)
