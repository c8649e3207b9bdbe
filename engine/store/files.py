"""The keeper's `Files`, in a folder."""

import contextlib
import json
import os
import time
from array import array
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from warmkv.engine.kv.namespace import tenant_of
from warmkv.engine.kv.view import BlockView
from warmkv.engine.store import folder
from warmkv.engine.store.catalog import Run
from warmkv.engine.store.run_file import FORMAT, VERSION, RunFile
from warmkv.engine.worker.kv_cache import KVCache

MAX_FILES = 2**18  # each counts as at least that share of the quota, which bounds the catalog
PARTIAL_FILE_LIFE_S = 60.0
LEFTOVER_AGE_S = 2.0  # at a start, which takes longer than that; a sibling's write does not
EMPTY_FOLDER_LIFE_S = 7 * 86_400.0


class FolderFiles:
    """A run's name is its path from `root`."""

    def __init__(
        self, root: Path, fingerprint: str, about: Mapping[str, str], cache: KVCache, quota: int
    ) -> None:
        """`about` tells people whose KV this is."""
        self._root, self._fingerprint, self._cache = root, fingerprint, cache
        self._own = root / folder.model_folder_name(fingerprint)
        self._description = json.dumps({"format": FORMAT, "version": VERSION, **about}, indent=2)
        self._least_bytes = quota // MAX_FILES
        self._is_first_listing = True

    def prepare(self) -> None:
        """Call it first, and again after an error."""
        # Later, a missing parent means a disk that has gone. The one beneath must not fill up.
        if self._is_first_listing:
            self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.make_private(self._own)
        if not (description := self._own / folder.DESCRIPTION).exists():
            # On a full disk, a listing must still follow, so that room can be made.
            with contextlib.suppress(OSError), self._replacing(description) as partial:
                partial.write_text(self._description)

    def names(self) -> set[str]:
        models, names = list(folder.model_folders(self._root)), set[str]()
        if self._own not in models:
            raise FileNotFoundError(f"{self._own} has gone")
        for model in models:
            runs, partials = folder.list_folder(model)
            names.update(map(f"{model.name}/".__add__, runs))
            with contextlib.suppress(OSError):  # a store that is read-only still serves
                self._tidy(model, partials, is_empty=not runs)
        self._is_first_listing = False
        return names

    def describe(self, name: str) -> Run | None:
        try:
            found = os.stat(f"{self._root}/{name}")  # noqa: PTH116 - a `Path` would double the time
        except FileNotFoundError:
            return None
        model, _, file = name.partition("/")
        hashes = folder.hashes_in(file) if model == self._own.name else array("Q")
        size_bytes = max(found.st_size, self._least_bytes)
        return Run(name, hashes, size_bytes, min(found.st_mtime, time.time()))

    def of_tenant(self, tenant: str) -> Callable[[str], bool]:
        """Whether a name is of one of the tenant's files, in any model's folder."""
        tag = folder.tenant_tag(tenant)
        return lambda name: name.partition("/")[2].startswith(tag)

    def write(self, blocks: BlockView, used_at: float) -> Run | None:
        kv, chain = self._cache.read(blocks.block_ids), blocks.chain
        if not blocks.is_intact():
            return None
        folder.check_own(self._own)
        name = folder.run_name(tenant_of(chain.namespace), chain.hashes[blocks.start : blocks.stop])
        with self._replacing(self._own / name) as partial:
            RunFile.of(self._fingerprint, chain, blocks.start, blocks.stop, kv).save(partial)
            os.utime(partial, (used_at, used_at))
        return self.describe(f"{self._own.name}/{name}")

    def touch(self, run: Run) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._root / run.name, (run.used_at, run.used_at))

    def remove(self, run: Run) -> None:
        (self._root / run.name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        partial = self._own / folder.partial_name()
        try:
            yield partial
            partial.chmod(0o600)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _tidy(self, model: Path, partials: list[str], *, is_empty: bool) -> None:
        life_s = LEFTOVER_AGE_S if self._is_first_listing else PARTIAL_FILE_LIFE_S
        for path in map(model.joinpath, partials):
            if time.time() - path.stat().st_ctime >= life_s:
                path.unlink()
        is_unused = is_empty and time.time() - model.stat().st_mtime > EMPTY_FOLDER_LIFE_S
        if is_unused and model != self._own:
            (model / folder.DESCRIPTION).unlink(missing_ok=True)
            model.rmdir()
