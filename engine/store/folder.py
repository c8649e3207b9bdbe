"""A store's place in a file system: a private folder for each fingerprint, and a file for each run.

A file's name lists its blocks' hashes, so a listing is the whole index. Nothing is ever touched
whose name does not fit these patterns.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import stat
from array import array
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path

from warmkv.engine.store.run_file import VERSION

DESCRIPTION = "model.json"

_MODEL = re.compile(r"kv\d+-[0-9a-f]{32}")  # of any format version, so that old ones age out
_RUN = re.compile(r"[0-9a-f]{16}\.([\w-]{11,171})\.safetensors", re.ASCII)
_PARTIAL = re.compile(r"\.tmp\w+")  # safetensors names its own like this too


def model_folder_name(fingerprint: str) -> str:
    return f"kv{VERSION}-{fingerprint}"


def tenant_tag(tenant: str) -> str:
    """The start of the name of each of the tenant's files."""
    return sha256(tenant.encode(errors="surrogatepass")).hexdigest()[:16]


def run_name(tenant: str, hashes: Sequence[int]) -> str:
    packed = urlsafe_b64encode(array("Q", hashes)).decode().rstrip("=")
    return f"{tenant_tag(tenant)}.{packed}.safetensors"


def hashes_in(name: str) -> array[int]:
    packed = name.split(".")[1]
    with contextlib.suppress(ValueError):
        return array("Q", urlsafe_b64decode(packed + "=="))
    return array("Q")  # so that it only takes room, and ages out


def partial_name() -> str:
    return f".tmp{secrets.token_hex(8)}"


def model_folders(root: Path, *, of_others: bool = False) -> Iterator[Path]:
    """Those of this user. Where others may write to `root`, they can have their own beside them."""
    for path in root.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _MODEL.fullmatch(path.name) and _is_own_folder(path) != of_others:
                yield path


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The names of its runs, and of the files that are being written or were left unfinished."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 - a `Path` for each would take five times as long
    except FileNotFoundError:
        return [], []
    return list(filter(_RUN.fullmatch, names)), list(filter(_PARTIAL.fullmatch, names))


def make_private(folder: Path) -> None:
    """Whoever can write to it can change answers, and whoever can read it sees prompts."""
    folder.parent.mkdir(0o700, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    check_own(folder)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)


def check_own(folder: Path) -> None:
    if not _is_own_folder(folder):
        raise PermissionError(f"{folder} is a link, or belongs to another user")


def _is_own_folder(path: Path) -> bool:
    found = path.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
