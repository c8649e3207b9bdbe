"""Divides a step's attention into tasks of about equal work. It runs on the host, once a step.

A *task* is a few tokens and a range of keys. A token with one task gets its result from that.
Otherwise each of its tasks leaves a *partial* result, and a *merge* folds those in order. Decoding
sequences whose first blocks are the same have common tasks for those keys, and so read them once.

Keys come in tiles. Under `exact`, tiles come in splits: split `s` has `s + 1` tiles, so its edges
lie at fixed positions. A result is then always the fold of its splits from left to right, and so
a task is either one split or begins with the split of its first visible key.

A plan is one array, so that a graph finds each step's at the same address:

    header    where each `Section` starts, and its number of rows
    partials  for each token, the index of its first partial result
    members   every token, then those of each set of sequences with common tasks
    tasks     the narrow ones and the wide ones, as rows of `Task`, the longest first
    merges    rows of a token and its number of partial results
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from warmkv.kernels.interface import Indices

WANTED_PROGRAMS = 512  # a few for each core of a large GPU
MOST_PIECES = 32  # of a range of keys, because a merge takes them one by one
MOST_PARTIALS = 4096  # for 32 heads of 128, that is 64 MiB
LEAST_SHARED_KEYS = 256
NO_PARTIAL = -1
NO_WINDOW = 2**30


class Section(IntEnum):
    NARROW_TASKS = 0
    WIDE_TASKS = 1
    MERGES = 2


HEADER = 2 * len(Section)


def most_partials(*, exact: bool) -> int:
    """Under `exact`, a task is cut at every split or not at all, which takes more."""
    return 4 * MOST_PARTIALS if exact else MOST_PARTIALS


class Task(NamedTuple):
    """A column for each field."""

    first: Indices  # among the members
    tokens: Indices
    row: Indices  # of the block table
    start: Indices  # the first key, which begins a tile
    stop: Indices
    partial: Indices  # which of each token's partial results it writes, or NO_PARTIAL


@dataclass(frozen=True)
class Planner:
    kv_heads: int
    block_size: int
    tile_keys: int
    narrow_tokens: int  # the most in a task of each kind
    wide_tokens: int
    exact: bool
    window: int = NO_WINDOW

    def plan_length(self, tokens: int) -> int:
        return HEADER + 5 * tokens + len(Task._fields) * (tokens + most_partials(exact=self.exact))

    def plan(
        self,
        positions: Indices,
        query_starts: Indices,
        block_table: Indices,
        *,
        divides: bool = True,
    ) -> Indices:
        """Where the partial results would not fit, tasks get longer, and then stop sharing."""
        if divides:
            sharing = self._find_sharing(positions, query_starts, block_table)
            for sets, stretch in (sharing, 1), (sharing, 4), (_NO_SHARING, 1), (_NO_SHARING, 4):
                if (plan := self._lay_out(positions, query_starts, sets, stretch)) is not None:
                    return plan
        plan = self._lay_out(positions, query_starts, _NO_SHARING, 2**31)
        assert plan is not None
        return plan

    def _find_sharing(
        self, positions: Indices, query_starts: Indices, block_table: Indices
    ) -> "_Sharing":
        contexts = positions[query_starts[:-1]]
        # One that has outgrown the window no longer has its first blocks.
        may_share = (contexts >= LEAST_SHARED_KEYS) & (contexts < self.window)
        (rows,) = np.nonzero((np.diff(query_starts) == 1) & may_share)
        if len(rows) < 2 or self.wide_tokens < 2:
            return _NO_SHARING
        # Sorted by their blocks at doubling depths, those with most in common are neighbours.
        depths = LEAST_SHARED_KEYS << np.arange(
            int(contexts.max() // LEAST_SHARED_KEYS).bit_length()
        )
        probes = block_table[rows[:, None], (depths - 1) // self.block_size]
        order = np.lexsort(probes.T[::-1])
        rows, leading = rows[order], probes[order, 0]
        common = np.zeros(len(rows) + 1, np.int64)  # keys of each with the one before
        (linked,) = np.nonzero(leading[1:] == leading[:-1])
        if not len(linked):
            return _NO_SHARING
        left, right = rows[linked], rows[linked + 1]
        known = np.minimum(contexts[left], contexts[right])
        blocks = known.max() // self.block_size + 1
        differs = block_table[left, :blocks] != block_table[right, :blocks]
        equal_blocks = np.where(differs.any(axis=1), differs.argmax(axis=1), blocks)
        common[linked + 1] = np.minimum(equal_blocks * self.block_size, known)

        # Two documents behind one system prompt make two sets.
        joins = 2 * common[1:-1] >= np.maximum(np.maximum(common[:-2], common[2:]), 1)
        runs = np.diff(np.flatnonzero(np.concatenate([[True], ~joins, [True]])))
        begins_set = _ranks(runs) % self.wide_tokens == 0
        firsts = np.flatnonzero(begins_set)
        counts = np.diff(firsts, append=len(rows))
        keys = np.minimum.reduceat(np.where(begins_set, contexts[rows], common[:-1]), firsts)
        keys = self._first_key(self._unit_of(keys))
        pays = (counts > 1) & (keys > 0)
        return _Sharing(rows[np.repeat(pays, counts)], counts[pays], keys[pays])

    def _lay_out(
        self, positions: Indices, query_starts: Indices, sharing: "_Sharing", stretch: int
    ) -> Indices | None:
        tokens, sets = len(positions), len(sharing.counts)
        whole = self._whole_tasks(positions, query_starts, sharing)
        pieces = self._count_pieces(whole, stretch)
        sharers = query_starts[sharing.rows]
        from_shared = np.zeros(tokens, np.int64)
        from_shared[sharers] = np.repeat(pieces[:sets], sharing.counts)
        partials = from_shared + np.repeat(pieces[sets:], whole.tokens[sets:])
        is_merged = partials > 1
        partials *= is_merged
        if partials.sum() > most_partials(exact=self.exact):
            return None

        own = whole.first[sets:]
        whole.partial[sets:] = np.where(is_merged[own], from_shared[own], NO_PARTIAL)
        tasks = self._cut(whole, pieces)
        longest_first = np.argsort(tasks.start - tasks.stop, kind="stable")
        table = np.column_stack(tasks)[longest_first]
        is_narrow = tasks.tokens[longest_first] <= self.narrow_tokens
        merges = np.column_stack([np.flatnonzero(is_merged), partials[is_merged]])
        sections = table[is_narrow], table[~is_narrow], merges

        header, start = [], HEADER + 2 * tokens + len(sharers)
        for section in sections:
            header += [start, len(section)]
            start += section.size
        by_token = np.cumsum(partials) - partials, np.arange(tokens), sharers
        return np.concatenate([header, *by_token, *map(np.ravel, sections)], dtype=np.int32)

    def _whole_tasks(self, positions: Indices, query_starts: Indices, sharing: "_Sharing") -> Task:
        """One for each set that shares, then one for each tile of a sequence's tokens."""
        tiles = -(-np.diff(query_starts) // self.wide_tokens)
        row = np.repeat(np.arange(len(tiles)), tiles)
        first = query_starts[row] + _ranks(tiles) * self.wide_tokens
        count = np.minimum(query_starts[row + 1] - first, self.wide_tokens)
        shared_keys = np.zeros(len(tiles), np.int64)
        shared_keys[sharing.rows] = np.repeat(sharing.keys, sharing.counts)
        unseen = self._first_key(self._unit_of(np.maximum(positions[first] + 1 - self.window, 0)))
        start = np.maximum(shared_keys[row], unseen)
        own = Task(first, count, row, start, positions[first] + count, 0 * first)

        leaders = np.cumsum(sharing.counts) - sharing.counts
        members, zeros = len(positions) + leaders, 0 * leaders
        shared = Task(members, sharing.counts, sharing.rows[leaders], zeros, sharing.keys, zeros)
        return Task(*map(np.concatenate, zip(shared, own, strict=True)))

    def _count_pieces(self, whole: Task, stretch: int) -> Indices:
        tiles = -(-(whole.stop - whole.start) // self.tile_keys)
        even_share = tiles.sum() * self.kv_heads // WANTED_PROGRAMS
        # A piece must read several times as much as its partial results come to.
        least = np.maximum(2 * whole.tokens // self.narrow_tokens, 2)
        pieces: Indices = np.clip(
            tiles // (np.maximum(least, even_share) * stretch), 1, MOST_PIECES
        )
        if not self.exact:
            return pieces
        splits = self._unit_of(whole.stop - 1) + 1 - self._unit_of(whole.start)
        follows_shared = (whole.start > 0) & (whole.stop <= self.window)
        return np.where((pieces > 1) | follows_shared, splits, 1)

    def _cut(self, whole: Task, pieces: Indices) -> Task:
        each = Task(*(np.repeat(column, pieces) for column in whole))
        rank, pieces = _ranks(pieces), np.repeat(pieces, pieces)
        first = self._unit_of(each.start)
        units = self._unit_of(each.stop - 1) + 1 - first
        start, stop = (self._first_key(first + units * it // pieces) for it in (rank, rank + 1))
        return each._replace(
            start=start, stop=np.minimum(stop, each.stop), partial=each.partial + rank
        )

    def _unit_of(self, keys: Indices) -> Indices:
        """Ranges are cut between units: splits under `exact`, otherwise tiles."""
        tiles = keys // self.tile_keys
        return (np.sqrt(8 * tiles + 1).astype(np.int64) - 1) // 2 if self.exact else tiles

    def _first_key(self, units: Indices) -> Indices:
        return self.tile_keys * (units * (units + 1) // 2 if self.exact else units)


class _Sharing(NamedTuple):
    """Sets of decoding sequences that have their first blocks in common."""

    rows: Indices  # of the block table, set after set
    counts: Indices  # for each set
    keys: Indices


_NO_SHARING = _Sharing(*np.zeros((3, 0), np.int64))


def _ranks(counts: Indices) -> Indices:
    """0, 1, 2 and so on, afresh for each count."""
    firsts: Indices = np.repeat(np.cumsum(counts) - counts, counts)
    return np.arange(len(firsts)) - firsts
