"""Reads and proves files on threads of its own, and measures how long that takes."""

import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.store.catalog import Piece, Run
from warmkv.engine.store.run_file import DamagedFileError, RunFile
from warmkv.engine.worker.kv_cache import KVCache

T = TypeVar("T")

THREADS = 4
HUNG_AFTER_S = 2.0  # in which reads are waiting, and none has ended
SAMPLE_S = 0.25  # of reading, for a measurement; one slow read alone decides nothing
MEASUREMENT_LIFE_S = 30.0  # then a store that was too slow is tried again
ASSUMED_BYTES_PER_S = 2e9
MAX_HEADER_BYTES = 2**20


class ReadRate:
    """Any thread may use it."""

    def __init__(self, assumed_block_s: float) -> None:
        self._lock = threading.Lock()
        self._pending = self._running = 0  # the first counts the queued ones too
        self._progress_at = self._counted_to = 0.0
        self._busy_s = self._blocks = 0.0  # of the sample that is being taken
        self._block_s, self._measured_at = assumed_block_s, -math.inf

    @property
    def latest_block_s(self) -> float:
        """However old the measurement is. Infinite while reads hang."""
        with self._lock:
            is_hung = self._pending and time.monotonic() - self._progress_at > HUNG_AFTER_S
        return math.inf if is_hung else self._block_s

    @property
    def block_s(self) -> float:
        latest, age_s = self.latest_block_s, time.monotonic() - self._measured_at
        return latest if latest == math.inf or age_s < MEASUREMENT_LIFE_S else 0.0

    def expect(self, read: Future[Any]) -> None:
        with self._lock:
            if not self._pending:
                self._progress_at = time.monotonic()
            self._pending += 1
        read.add_done_callback(self._on_done)

    @contextlib.contextmanager
    def timing(self, blocks: int) -> Iterator[None]:
        """Reads that overlap share their time. One that is under way counts as half done."""
        with self._lock:
            self._count(+1, blocks / 2)
        try:
            yield
        finally:
            with self._lock:
                self._progress_at = now = self._count(-1, blocks / 2)
                if self._busy_s >= SAMPLE_S:
                    self._block_s, self._measured_at = self._busy_s / self._blocks, now
                    self._busy_s = self._blocks = 0.0

    def _count(self, reads: int, blocks: float) -> float:
        now = time.monotonic()
        self._busy_s += now - self._counted_to if self._running else 0
        self._running, self._blocks, self._counted_to = (
            self._running + reads,
            self._blocks + blocks,
            now,
        )
        return now

    def _on_done(self, _: Future[Any]) -> None:
        with self._lock:
            self._pending -= 1


class FileReader:
    """The loader's `Reader`. `on_error` gets a run that could not be read, on any thread."""

    def __init__(
        self,
        root: Path,
        fingerprint: str,
        cache: KVCache,
        on_error: Callable[[Run, Exception], None],
    ) -> None:
        self._root, self._fingerprint, self._cache = root, fingerprint, cache
        self._on_error = on_error
        self._rate = ReadRate(cache.format.block_bytes / ASSUMED_BYTES_PER_S)
        # The loader bounds its reads, and asks for none while one hangs.
        self._reads = queue.SimpleQueue[tuple[Run, Callable[[RunFile], Any], Future[Any]] | None]()
        # Not an executor, whose threads would keep a process with a hung read from ending.
        self._threads = [
            threading.Thread(target=self._serve, name="warmkv-store-reader", daemon=True)
            for _ in range(THREADS)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def block_s(self) -> float:
        return self._rate.block_s

    @property
    def expected_block_s(self) -> float:
        return self._rate.latest_block_s

    def read(self, piece: Piece, chain: TokenChain) -> Future[Tensor | None]:
        return self.submit(piece.run, partial(self.prove_and_upload, piece, chain))

    def place(self, kv: Tensor, first: int, block_ids: Sequence[int]) -> None:
        self._cache.write(block_ids, kv, first)

    def submit(self, run: Run, use: Callable[[RunFile], T]) -> Future[T | None]:
        """What `use` makes of the file, on a reader's thread. None after any error."""
        future: Future[T | None] = Future()
        self._rate.expect(future)
        self._reads.put((run, use, future))
        return future

    def prove_and_upload(self, piece: Piece, chain: TokenChain, file: RunFile) -> Tensor:
        file.prove(self._fingerprint, chain, piece.run_start, piece.stop)
        return self._cache.upload(file.kv)

    def close(self) -> None:
        self._on_error = lambda run, error: None
        for _ in self._threads:
            self._reads.put(None)
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(HUNG_AFTER_S / THREADS)

    def _serve(self) -> None:
        while read := self._reads.get():
            self._run(*read)
            del read  # or an idle thread would keep a run's KV

    def _run(self, run: Run, use: Callable[[RunFile], T], future: Future[T | None]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        result = None
        try:
            with self._rate.timing(len(run.hashes)):
                result = use(self._load(run))
        except Exception as error:  # also a GPU that has no memory to spare
            self._on_error(run, error)
        finally:
            future.set_result(result)

    def _load(self, run: Run) -> RunFile:
        kv_bytes = len(run.hashes) * self._cache.format.block_bytes
        with (self._root / run.name).open("rb") as source:
            size = min(os.fstat(source.fileno()).st_size, kv_bytes + MAX_HEADER_BYTES)
            data = self._cache.host_buffer(size)
            file = RunFile.parse(data[: source.readinto(data.data)])
        if len(file.kv) != kv_bytes:
            raise DamagedFileError("It has another number of blocks than its name says.")
        return file
