"""Decides what a store writes and removes. It runs on a thread of its own, and may wait for I/O.

Keepers that share a folder know of each other only through it: a file's time is its last use.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from warmkv.engine.kv.hybrid.chain import last_hashes
from warmkv.engine.kv.summary import CacheSummary
from warmkv.engine.kv.view import BlockView
from warmkv.engine.store.budget import WriteBudget
from warmkv.engine.store.catalog import Catalog, Run

MAX_RUN_BLOCKS = 16  # a file's name lists their hashes
MAX_RUN_BYTES = 32 * 2**20
MAX_SUMMARY_BYTES = 64 * 1024
SCAN_PERIOD_S = 1.0
SCAN_AFTER_SHARE = 1 / 16  # of the quota: the most that each other keeper can add unnoticed
# Each block counts as used this much before its parent, so a prefix is removed from its end.
BLOCK_AGE_S = 1e-5
TIME_TOLERANCE_S = 1e-3  # a file's time comes back rounded

SKIP_CAUSES = ("budget", "quota", "evicted")


class Files(Protocol):
    """Any call may raise `OSError`. A file that has gone is no error."""

    def names(self) -> Collection[str]: ...

    def describe(self, name: str) -> Run | None: ...

    def write(self, blocks: BlockView, used_at: float) -> Run | None:
        """Nothing is written unless the blocks stay intact while they are copied."""

    def touch(self, run: Run) -> None:
        """Save its `used_at`."""

    def remove(self, run: Run) -> None: ...


@dataclass(frozen=True)
class StoreLimits:
    quota_bytes: int
    bytes_per_day: float
    block_bytes: int
    needs_snapshots: bool = False  # whether a hit must end in one

    @property
    def run_blocks(self) -> int:
        return max(1, min(MAX_RUN_BLOCKS, MAX_RUN_BYTES // self.block_bytes))


class Keeper:
    """Other threads may read its public fields."""

    def __init__(self, files: Files, limits: StoreLimits, clock: Callable[[], float]) -> None:
        self._files, self.limits = files, limits
        self._budget = WriteBudget(limits.bytes_per_day, clock)
        self._has_scanned = self._has_changed = False
        self._unscanned_bytes = 0
        self.catalog = Catalog()
        self.summary = CacheSummary()
        self.written_blocks = 0
        self.skipped_blocks = Counter(dict.fromkeys(SKIP_CAUSES, 0))

    def scan(self) -> None:
        """Take in what others have written and removed, and keep to the quota."""
        catalog, names = self.catalog, self._files.names()
        for name in catalog.runs.keys() - names:
            self._forget(catalog.runs[name])
        for name in names - catalog.runs.keys():
            if run := self._files.describe(name):
                self._remember(run)
                if self._has_scanned:
                    self._budget.spend(run.size_bytes)  # it has worn the same disk
        self._has_scanned, self._unscanned_bytes = True, 0
        self.shrink(self.limits.quota_bytes)

    def summarize(self) -> None:
        if self._has_changed:
            self._has_changed = False
            index = self.catalog.index
            ends = last_hashes(index) if self.limits.needs_snapshots else None
            self.summary = CacheSummary.of(index, ends=ends, max_bytes=MAX_SUMMARY_BYTES)

    def save(self, blocks: BlockView, used_at: float, *, is_exempt: bool = False) -> None:
        """Count the stored ones of `blocks` as used, and write the others, up to one that fails."""
        catalog, hashes, position = self.catalog, blocks.chain.hashes, blocks.start
        if position and hashes[position - 1] not in catalog.index:
            return  # nobody could reach them
        while position < blocks.stop:
            if piece := catalog.piece(hashes, position, blocks.stop):
                self._touch(piece.run, used_at - piece.run_start * BLOCK_AGE_S)
                position = piece.stop
                continue
            limit = min(position + self.limits.run_blocks, blocks.stop)
            stop = next((at for at in range(position, limit) if hashes[at] in catalog.index), limit)
            part = blocks.part(position, stop)
            if cause := self._write(part, used_at - position * BLOCK_AGE_S, is_exempt):
                self.skipped_blocks[cause] += blocks.stop - position
                return
            position = stop

    def discard(self, hashes: Sequence[int]) -> None:
        for block_hash in hashes:
            if run := self.catalog.index.get(block_hash):
                self.remove(run)

    def remove_all(self, is_meant: Callable[[str], bool]) -> None:
        self.scan()
        for run in [it for name, it in self.catalog.runs.items() if is_meant(name)]:
            self.remove(run)
        self.summarize()

    def remove(self, run: Run) -> None:
        self._forget(run)  # first, so that a file which cannot be removed is not read again at once
        self._files.remove(run)

    def shrink(self, size_bytes: float, used_before: float = float("inf")) -> bool:
        """Remove the least recently used runs, as long as they were `used_before` that time."""
        spared = set[Run]()  # once each: a file with a future time always looks just used
        while self.catalog.size_bytes > size_bytes:
            run = self.catalog.least_recently_used()
            if run is None or run.used_at > used_before:
                return False
            found = None if run in spared else self._files.describe(run.name)
            if found and found.used_at > run.used_at + TIME_TOLERANCE_S:
                run.used_at = found.used_at  # another keeper has used it
                spared.add(run)
            else:
                self.remove(run)
        return True

    def _write(self, blocks: BlockView, used_at: float, is_exempt: bool) -> str | None:
        """Returns the cause, if it does not."""
        limits, count = self.limits, blocks.stop - blocks.start
        size_bytes = count * limits.block_bytes
        is_seen_before = blocks.chain.reuse_class(blocks.start) > 0
        if not (is_exempt or self._budget.allows(size_bytes, is_seen_before=is_seen_before)):
            return "budget"
        if not blocks.is_intact():
            return "evicted"
        if self._unscanned_bytes > SCAN_AFTER_SHARE * limits.quota_bytes:
            self.scan()
        # A prefix longer than the quota keeps its start.
        if not self.shrink(limits.quota_bytes - size_bytes, used_before=used_at):
            return "quota"
        if not (run := self._files.write(blocks, used_at)):
            return "evicted"
        self._remember(run)
        self._budget.spend(run.size_bytes)
        self._unscanned_bytes += run.size_bytes
        self.written_blocks += count
        # A file is a little larger than its blocks.
        self.shrink(limits.quota_bytes)
        return None

    def _touch(self, run: Run, used_at: float) -> None:
        if used_at > run.used_at:
            run.used_at = used_at
            self._files.touch(run)

    def _remember(self, run: Run) -> None:
        self.catalog.add(run)
        self._has_changed = True

    def _forget(self, run: Run) -> None:
        self.catalog.remove(run)
        self._has_changed = True
