"""Which adapter a name stands for at this moment. Imports no torch.

A name is looked up, in `lora_modules` and in a listing of `lora_dir`. It is never a path.
"""

import contextlib
import logging
import os
import threading
import time
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from warmkv.engine.errors import AdapterError, RequestError, StartupError
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.models.peft_config import CONFIG
from warmkv.engine.models.peft_files import FILES, PeftReader
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.paths import expanded
from warmkv.engine.scheduler.request import Adapter
from warmkv.engine.settings import EngineSettings, is_adapter_name

logger = logging.getLogger(__name__)

MAX_LISTED = 10_000  # entries of `lora_dir`
# A file system's clock may tick this slowly, so a change just after a read may leave no trace.
SETTLING_S = 2.0

Stamp = list[tuple[int, int, int, int]]  # of each file: its inode, size and times


@dataclass
class _Entry:
    """One name, and what its files held when they were last read."""

    source: str
    is_folder: bool = False  # if not, it may be on the hub
    lock: threading.Lock = field(default_factory=threading.Lock)
    folder: Path | None = None
    commit: str | None = None
    stamp: Stamp | None = None
    read_again_at: float | None = None
    found: Adapter | str = ""  # or why there is none


class AdapterCatalog:
    """Its methods read files, so a server calls them on threads."""

    def __init__(self, settings: EngineSettings, spec: ModelSpec) -> None:
        self._reader = PeftReader(spec, settings.max_lora_rank)
        self._named = {name: _Entry(it) for name, it in (settings.lora_modules or {}).items()}
        self._folder = _absolute(settings.lora_dir) if settings.lora_dir else None
        self._listed: dict[str, _Entry] = {}  # replaced as a whole, and never changed
        self._listing = threading.Lock()
        self._given: dict[str, _Entry] = {}  # by source
        self.is_configured = bool(self._named or self._folder)

    def check(self) -> None:
        """Raise `StartupError` for what the settings name. Entries of `lora_dir` may be broken."""
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"Setting 'lora_dir' is {str(self._folder)!r}, which is no folder.")
        if self._folder and (self._folder / CONFIG).exists():
            raise StartupError("Setting 'lora_dir' is an adapter. Name the folder that holds it.")
        for name, entry in self._named.items():
            try:
                self._current(name, entry)
            except RequestError as error:
                raise StartupError(f"{error} {error.__cause__ or ''}".strip()) from error

    def names(self) -> list[str]:
        listed = self._list(self._scan())
        return list(self._named | {k: it for k, it in listed.items() if _is_adapter(it.source)})

    def find(self, name: str) -> Adapter | None:
        """None for an unknown name, and `RequestError` for an adapter that cannot be served."""
        entry = self._named.get(name) or self._listed.get(name)
        if entry is None and name in (paths := self._scan()):
            entry = self._list(paths).get(name)
        if entry is None or (entry.is_folder and not _is_adapter(entry.source)):
            return None
        return self._current(name, entry)

    def at(self, name: str, source: str) -> Adapter:
        """For `LLM`, whose caller may name any folder."""
        return self._current(name, self._given.setdefault(source, _Entry(source)))

    def _scan(self) -> dict[str, str]:
        """Paths by name. It looks into no entry, since every unknown name comes here."""
        if self._folder:
            with contextlib.suppress(OSError), os.scandir(self._folder) as entries:
                return {it.name: it.path for it in islice(entries, MAX_LISTED)}
        return {}

    def _list(self, paths: dict[str, str]) -> dict[str, _Entry]:
        with self._listing:
            self._listed = listed = {
                name: self._listed.get(name) or _Entry(path, is_folder=True)
                for name, path in sorted(paths.items())
                if is_adapter_name(name) and not name.startswith(".")
            }
        return listed

    def _current(self, name: str, entry: _Entry) -> Adapter:
        with entry.lock:  # so a burst reads the files once
            if entry.folder is None:
                entry.folder, entry.commit = _locate(name, entry)
            stamp = _stamp(entry.folder)
            is_due = entry.read_again_at is not None and time.time() >= entry.read_again_at
            if stamp != entry.stamp or is_due:
                entry.found = self._read(name, entry, entry.folder)
                # A refusal may be a passing fault of the disk, and is tried again too.
                is_settled = is_due and stamp == entry.stamp and isinstance(entry.found, Adapter)
                entry.stamp = stamp
                entry.read_again_at = None if is_settled else time.time() + SETTLING_S
            if isinstance(entry.found, str):
                raise RequestError(f"Adapter {name!r} cannot be served. {entry.found}", "model")
            return entry.found._replace(name=name)

    def _read(self, name: str, entry: _Entry, folder: Path) -> Adapter | str:
        try:
            files = self._reader.read(folder)
            files.check_values()
        except AdapterError as error:
            if str(error) != entry.found:
                logger.warning("Adapter %r in %r cannot be served. %s", name, str(folder), error)
            return str(error)
        source = entry.source if entry.commit else str(folder)
        return Adapter(name, files.digest, len(files.data), source, entry.commit, files.rank)


def _locate(name: str, entry: _Entry) -> tuple[Path, str | None]:
    """The folder, and the commit if that is a copy from the hub."""
    if entry.is_folder or os.path.isdir(_absolute(entry.source)):  # noqa: PTH112 - it never raises
        return _absolute(entry.source), None
    try:
        folder = Checkpoint(entry.source, None).download(FILES)
    except StartupError as error:
        raise RequestError(f"Adapter {name!r} was not found.", "model") from error
    return folder, folder.name


def _absolute(path: str) -> Path:
    """Links stay, so that a link which is pointed elsewhere is followed."""
    return expanded(path).absolute()


def _is_adapter(folder: str) -> bool:
    return os.path.isfile(Path(folder, CONFIG))  # noqa: PTH113 - it never raises


def _stamp(folder: Path) -> Stamp:
    try:
        stats = [(folder / name).stat() for name in FILES]
    except OSError:
        return []
    return [(it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in stats]
