"""A store in a folder, with the threads that wait for it. No failure there reaches a request."""

import contextlib
import errno
import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.store.catalog import Run
from warmkv.engine.store.files import FolderFiles
from warmkv.engine.store.keeper import SCAN_PERIOD_S, Keeper, StoreLimits
from warmkv.engine.store.reader import FileReader
from warmkv.engine.store.run_file import DamagedFileError
from warmkv.engine.store.snapshot_loader import loader_for
from warmkv.engine.store.store import FLUSH_DEADLINE_S, Job, KVStore
from warmkv.engine.worker.kv_cache import KVCache

logger = logging.getLogger(__name__)

MAX_QUEUED_JOBS = 1024
SCAN_TIME_SHARE, MAX_SCAN_PAUSE_S = 0.02, 20.0  # so a large store is scanned less often
OPEN_DEADLINE_S = 10.0
QUIET_S = 600.0  # without an error, before the next is logged
FULL_DISK_KEPT_SHARE = 0.9

ERROR_KINDS = ("io", "damaged", "queue_full")


class DiskStore(KVStore):
    def __init__(
        self,
        kv: KVCacheManager,
        cache: KVCache,
        root: Path,
        fingerprint: str,
        about: Mapping[str, str],
        limits: StoreLimits,
        prefill: Rates,
    ) -> None:
        self._root = root
        self._files = FolderFiles(root, fingerprint, about, cache, limits.quota_bytes)
        self.reader = FileReader(root, fingerprint, cache, self._on_read_error)
        keeper = Keeper(self._files, limits, time.time)
        loader = loader_for(kv, keeper, self.reader, prefill)
        super().__init__(kv, keeper, loader, self._enqueue, time.time)
        self.errors = Counter(dict.fromkeys(ERROR_KINDS, 0))
        self._failed_at = -math.inf
        self._is_prepared = False  # only the keeper's thread sets this
        self._jobs = queue.SimpleQueue[Job | None]()
        self._thread = threading.Thread(target=self._keep, name="warmkv-store-keeper", daemon=True)
        self._thread.start()
        self.catch_up(OPEN_DEADLINE_S)

    def catch_up(self, timeout_s: float) -> bool:
        """Wait until the keeper has done all that it has been given."""
        is_done = threading.Event()
        self._jobs.put(is_done.set)
        return is_done.wait(timeout_s)

    def forget(self, tenant: str) -> bool:
        """Remove the tenant's files, and say whether that is done. On any thread; it waits."""
        is_meant = self._files.of_tenant(tenant)
        self._enqueue(partial(self.keeper.remove_all, is_meant))
        is_done = self.catch_up(OPEN_DEADLINE_S)
        return is_done and not any(map(is_meant, list(self.keeper.catalog.runs)))

    def flush_and_close(self) -> None:
        """On any thread, once the engine has taken its last step."""
        self._jobs.put(partial(self.flush, self._attempt))
        self.close()

    def close(self) -> None:
        """It waits for what is being written."""
        self._jobs.put(None)
        if self._thread is not threading.current_thread():  # where the collector may call this
            self._thread.join(FLUSH_DEADLINE_S)  # at once in a forked process, which lacks it
            if self._thread.is_alive():
                logger.warning("The KV store was not written in full in %g s.", FLUSH_DEADLINE_S)
        # These refer back to the store, which would keep the pool until the collector runs.
        self.reader.close()
        self._submit = lambda job: None

    def _enqueue(self, job: Job) -> None:
        if self._jobs.qsize() < MAX_QUEUED_JOBS:
            self._jobs.put(job)
        else:
            self._count("queue_full", "It takes writes more slowly than they come.")

    def _keep(self) -> None:
        scan_at = 0.0
        while True:
            if (started := time.monotonic()) >= scan_at:
                self._attempt(self._scan)
                pause_s = (time.monotonic() - started) / SCAN_TIME_SHARE
                scan_at = time.monotonic() + max(SCAN_PERIOD_S, min(pause_s, MAX_SCAN_PAUSE_S))
            with contextlib.suppress(queue.Empty):
                if (job := self._jobs.get(timeout=max(scan_at - time.monotonic(), 0))) is None:
                    return
                self._attempt(job)

    def _scan(self) -> None:
        try:
            if not self._is_prepared:
                self._files.prepare()
                self._is_prepared = True
            self.keeper.scan()
        finally:
            self.keeper.summarize()

    def _attempt(self, job: Job) -> None:
        try:
            job()
        except Exception as error:
            self._is_prepared = False
            self._count("io", repr(error))
            if _is_disk_full(error):  # otherwise old files would keep new ones out for ever
                with contextlib.suppress(OSError):
                    self.keeper.shrink(FULL_DISK_KEPT_SHARE * self.keeper.catalog.size_bytes)

    def _on_read_error(self, run: Run, error: Exception) -> None:
        if isinstance(error, DamagedFileError):
            self._count("damaged", f"A file is removed. {error}")
        elif not isinstance(error, FileNotFoundError):  # which a sibling may have removed
            self._count("io", repr(error))
        if isinstance(error, DamagedFileError | OSError):  # so that its blocks are written anew
            self._enqueue(partial(self.keeper.remove, run))

    def _count(self, kind: str, cause: str) -> None:
        self.errors[kind] += 1
        now = time.monotonic()
        if now - self._failed_at > QUIET_S:
            message = "The KV store in %r has a fault, which costs only recomputation: %s"
            logger.warning(message, str(self._root), cause)
        self._failed_at = now


def _is_disk_full(error: Exception) -> bool:
    """safetensors has the error's number only in its message."""
    number = getattr(error, "errno", None)
    return any(
        number == it or f"os error {it})" in str(error) for it in (errno.ENOSPC, errno.EDQUOT)
    )
