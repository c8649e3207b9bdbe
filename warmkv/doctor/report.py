"""Runs checks and prints their results, with nothing in them that names a person or a machine."""

import contextlib
import getpass
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Check = Callable[[], str]  # returns what it found, or raises

LABEL_WIDTH = 29
_MESSAGE_CHARACTERS = 1200
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_PATH = re.compile(r"(?<![\w/])/[^\s'\",:;()]+")
_SOURCE_OR_LIBRARY = re.compile(r"[^/]+\.(py|c|h|so[.\d]*)$")


class CheckError(Exception):
    """A check's own verdict, which needs no traceback."""


class Outcome(NamedTuple):
    passed: bool
    text: str


def attempt(check: Check) -> Outcome:
    try:
        return Outcome(True, check())
    except CheckError as error:
        return Outcome(False, str(error))
    except Exception as error:
        return Outcome(False, f"{_place(error)}: {type(error).__name__}: {error}")


def _place(error: Exception) -> str:
    """The innermost line of ours, by its module."""
    place, trace = "", error.__traceback__
    while trace:
        if (module := trace.tb_frame.f_globals.get("__name__", "")).startswith("warmkv."):
            place = f"{module}, line {trace.tb_lineno}"
        trace = trace.tb_next
    return place


class Report:
    """Each line is printed at once, so a report that is interrupted is still of use."""

    def __init__(self, run: Callable[[Check], Outcome] = attempt) -> None:
        self._run = run
        self.failures: list[str] = []

    def section(self, title: str) -> None:
        print(f"\n{title}", flush=True)

    def check(self, label: str, check: Check) -> str | None:
        """What it found, or None if it failed."""
        passed, text = self._run(check)
        if not passed:
            self.failures.append(label)
            text = _shortened(redact(text))
        first, *rest = text.strip().splitlines() or [""]
        print(f"  {'ok' if passed else 'FAILED':7}{label:{LABEL_WIDTH}}{first}".rstrip())
        print("".join(f"{'':9}{line}\n" for line in rest), end="", flush=True)
        return text if passed else None


def _shortened(text: str) -> str:
    """A compiler's message may run to pages, and has its cause at either end."""
    half = _MESSAGE_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"


def redact(text: str) -> str:
    """For text that is not ours. Of a path it keeps only a source file's or a library's name."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            for part in re.findall(r"[^\s,:]{6,}", value):
                text = text.replace(part, "<secret>")
    text = re.sub(r"\w+://\S+", "<url>", text)
    with contextlib.suppress(RuntimeError):
        if len(home := str(Path.home())) > 1:  # it may have spaces, at which a path would end
            text = text.replace(home, "/home")
    text = _PATH.sub(_file_name, text)
    names = {platform.node(): "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, mask in names.items():
        text = re.sub(rf"\b{re.escape(name)}\b", mask, text) if name else text
    return text


def _file_name(path: re.Match[str]) -> str:
    file = _SOURCE_OR_LIBRARY.search(path[0])
    return f"<path>/{file[0]}" if file else "<path>"
