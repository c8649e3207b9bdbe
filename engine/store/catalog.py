"""What a store holds: its files by name, by block and by their last use."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple


@dataclass(slots=True, eq=False)
class Run:
    """One file, of consecutive blocks."""

    name: str
    hashes: array[int]  # none if the blocks are of another fingerprint
    size_bytes: int
    used_at: float


class Piece(NamedTuple):
    """Blocks `start` to `stop` of a chain. The run's own first block is number `run_start`."""

    run: Run
    run_start: int
    start: int
    stop: int


class Catalog:
    """Only a `Keeper` changes it. Any thread may look blocks up, but a run may have gone."""

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}  # by name
        self.index: dict[int, Run] = {}  # by block hash
        self.size_bytes = 0
        # A heap. An entry may be older than its run's last use, or outlive its run.
        self._by_use: list[tuple[float, str]] = []

    def piece(self, hashes: Sequence[int], start: int, stop: int) -> Piece | None:
        """As much from block `start` on as one run has."""
        run = self.index.get(hashes[start]) if start < stop else None
        if run is None:
            return None
        offset = run.hashes.index(hashes[start])
        pairs = zip(run.hashes[offset:], hashes[start : min(stop, start + len(run.hashes))])  # noqa: B905
        length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return Piece(run, start - offset, start, start + length)

    def pieces(self, hashes: Sequence[int], start: int, stop: int) -> Iterator[Piece]:
        """Up to the first block that is missing."""
        while piece := self.piece(hashes, start, stop):
            yield piece
            start = piece.stop

    def add(self, run: Run) -> None:
        if earlier := self.runs.get(run.name):
            self.remove(earlier)
        self.runs[run.name] = run
        self.index.update(dict.fromkeys(run.hashes, run))
        self.size_bytes += run.size_bytes
        heapq.heappush(self._by_use, (run.used_at, run.name))
        if len(self._by_use) > 2 * len(self.runs):
            self._by_use = sorted((it.used_at, it.name) for it in self.runs.values())

    def remove(self, run: Run) -> None:
        if self.runs.get(run.name) is run:
            del self.runs[run.name]
            self.size_bytes -= run.size_bytes
            for block_hash in run.hashes:
                if self.index.get(block_hash) is run:
                    del self.index[block_hash]

    def least_recently_used(self) -> Run | None:
        heap = self._by_use
        while heap:
            used_at, name = heap[0]
            if (run := self.runs.get(name)) is None:
                heapq.heappop(heap)
            elif run.used_at > used_at:
                heapq.heapreplace(heap, (run.used_at, name))
            else:
                return run
        return None
