"""Reads and proves files on threads of its own, and measures how long that takes."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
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
HUNG_AFTER_S = 2.0  # one file
SAMPLE_S = 0.25  # of reading, for a measurement; one slow read alone decides nothing
SAMPLE_BLOCKS = 256  # before a sample may end amid reads, whose time it has but not their blocks
MEASUREMENT_LIFE_S = 30.0  # then a store that was too slow is tried again
ASSUMED_BYTES_PER_S = 2e9
MAX_HEADER_BYTES = 2**20


class ReadRate:
    """Any thread may use it."""

    def __init__(self, assumed_block_s: float) -> None:
        self._lock = threading.Lock()
        self._started_at: dict[int, float] = {}  # of the reads under way, by thread
        self._counted_to = 0.0
        self._busy_s, self._blocks = 0.0, 0  # of the sample that is being taken
        self._block_s, self._measured_at = assumed_block_s, -math.inf

    @property
    def latest_block_s(self) -> float:
        """However old the measurement is. Infinite while a read hangs."""
        with self._lock:
            oldest = min(self._started_at.values(), default=math.inf)
        return math.inf if time.monotonic() - oldest > HUNG_AFTER_S else self._block_s

    @property
    def block_s(self) -> float:
        latest, age_s = self.latest_block_s, time.monotonic() - self._measured_at
        return latest if latest == math.inf or age_s < MEASUREMENT_LIFE_S else 0.0

    def begin(self) -> None:
        with self._lock:
            self._started_at[threading.get_ident()] = self._count_time()

    def end(self, blocks: int) -> None:
        with self._lock:
            now = self._count_time()
            del self._started_at[threading.get_ident()]
            self._blocks += blocks
            if self._busy_s >= SAMPLE_S and (not self._started_at or self._blocks >= SAMPLE_BLOCKS):
                self._block_s, self._measured_at = self._busy_s / max(self._blocks, 1), now
                self._busy_s, self._blocks = 0.0, 0

    def _count_time(self) -> float:
        """Reads that overlap share their time."""
        now = time.monotonic()
        if self._started_at:
            self._busy_s += now - self._counted_to
        self._counted_to = now
        return now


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
        for _ in range(THREADS):
            threading.Thread(target=self._serve, name="warmkv-store-reader", daemon=True).start()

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
        self._reads.put((run, use, future))
        return future

    def prove_and_upload(self, piece: Piece, chain: TokenChain, file: RunFile) -> Tensor:
        file.prove(self._fingerprint, chain, piece.run_start, piece.stop)
        return self._cache.upload(file.kv)

    def close(self) -> None:
        for _ in range(THREADS):
            self._reads.put(None)

    def _serve(self) -> None:
        while read := self._reads.get():
            self._run(*read)
            del read  # or an idle thread would keep a run's KV

    def _run(self, run: Run, use: Callable[[RunFile], T], future: Future[T | None]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        result = None
        self._rate.begin()
        try:
            result = use(self._load(run))
        except Exception as error:  # also a GPU that has no memory to spare
            self._on_error(run, error)
        finally:
            self._rate.end(len(run.hashes))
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
