"""Reads stored prefixes ahead, and copies them into the blocks of the sequences that want them.

Only the engine's thread writes to the pool, and only what has already arrived. So a read pins no
block, and can be given up at any moment.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as SequenceOf
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, Protocol, TypeVar

from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.scheduler.sequence import Loaded, Sequence
from warmkv.engine.store.catalog import Piece
from warmkv.engine.store.keeper import Keeper

KV = TypeVar("KV")

# The limit on reads, counting those under way and those whose KV waits to be placed.
MAX_READ_BYTES, READ_POOL_SHARE, MIN_READ_RUNS = 2**30, 0.05, 4
READ_AHEAD_SEQUENCES = 4  # of the waiting ones, which may take half of the reads


class Reader(Protocol[KV]):
    @property
    def block_s(self) -> float:
        """The time to load a block. It is 0 while a new measurement is wanted."""

    @property
    def expected_block_s(self) -> float:
        """The same for routers, however old or assumed."""

    def read(self, piece: Piece, chain: TokenChain) -> Future[KV | None]:
        """The run's KV, if its blocks up to `piece.stop` prove to be those of `chain`."""

    def place(self, kv: KV, first: int, block_ids: SequenceOf[int]) -> None:
        """Copy the run's blocks from number `first` on, after the steps that have been launched."""


@dataclass(slots=True)
class Load(Generic[KV]):
    chain: TokenChain
    position: int  # the next block that the sequence lacks
    stop: int
    reads: dict[Piece, Future[KV | None]] = field(default_factory=dict)

    @property
    def blocks(self) -> int:
        return sum(len(piece.run.hashes) for piece in self.reads)


class Loader(Generic[KV]):
    def __init__(
        self, kv: KVCacheManager, keeper: Keeper, reader: Reader[KV], prefill: Rates
    ) -> None:
        self._kv, self._catalog, self.reader, self._prefill = kv, keeper.catalog, reader, prefill
        limits = keeper.limits
        blocks = min(MAX_READ_BYTES // limits.block_bytes, int(READ_POOL_SHARE * kv.num_blocks))
        self._max_blocks = max(MIN_READ_RUNS * limits.run_blocks, blocks)
        self.loads: dict[Sequence, Load[KV]] = {}
        self.loaded_blocks = 0

    def advance(self, loading: list[Sequence], waiting: Iterable[Sequence]) -> list[Loaded]:
        """Place what has arrived for the running sequences in `loading`, and ask for more."""
        ahead = list(islice(waiting, READ_AHEAD_SEQUENCES))
        for sequence in self.loads.keys() - {*loading, *ahead}:
            self.cancel(sequence)
        progress = [self._fill(sequence) for sequence in loading]
        unfinished = [it.sequence for it in progress if not it.is_done]
        self._request(unfinished, self._max_blocks)
        for sequence in ahead:
            if sequence not in self.loads:
                self.loads[sequence] = self._begin(sequence, self._kv.hit(sequence.chain))
        self._request(ahead, self._max_blocks // 2)
        return progress

    def cancel(self, sequence: Sequence) -> None:
        if load := self.loads.pop(sequence, None):
            for read in load.reads.values():
                read.cancel()

    def next_reads(self) -> list[Future[KV | None]]:
        """Those that running sequences wait for."""
        running = (load.reads for sequence, load in self.loads.items() if sequence.lease)
        return [next(iter(reads.values())) for reads in running if reads]

    def _begin(self, sequence: Sequence, start: int) -> Load[KV]:
        return Load(sequence.chain, start, sequence.reusable_blocks)

    def _fill(self, sequence: Sequence) -> Loaded:
        assert sequence.lease
        position, load = sequence.computed // self._kv.block_size, self.loads.get(sequence)
        if not load or position < load.position:  # the pool has lost blocks since the reads began
            self.cancel(sequence)
            load = self.loads[sequence] = self._begin(sequence, position)
        load.position = position
        if is_done := not (self._place(load, sequence.lease.block_ids) and self._pays(load)):
            self.cancel(sequence)
        return Loaded(sequence, load.position, is_done)

    def _place(self, load: Load[KV], block_ids: SequenceOf[int]) -> bool:
        """Copy what has arrived into the blocks of the load's chain. False if a read has failed."""
        for piece, read in list(load.reads.items()):
            position = load.position
            if piece.stop <= position:  # the pool has gained these
                read.cancel()
            elif not read.done():
                break
            elif (kv := read.result()) is None:
                return False
            else:
                self.reader.place(kv, position - piece.run_start, block_ids[position : piece.stop])
                self.loaded_blocks += piece.stop - position
                load.position = piece.stop
            del load.reads[piece]
        return True

    def _request(self, sequences: list[Sequence], limit: int) -> None:
        """Equal shares of `limit` blocks, so that a short prefix does not wait for a long one."""
        room = limit - sum(load.blocks for load in self.loads.values())
        for sequence in sequences:
            load = self.loads[sequence]
            own_room = limit / len(sequences) - load.blocks
            if min(room, own_room) > 0 and self._pays(load):
                for piece in self._unread(load):
                    load.reads[piece] = self.reader.read(piece, load.chain)
                    room, own_room = room - len(piece.run.hashes), own_room - len(piece.run.hashes)
                    if min(room, own_room) <= 0:
                        break

    def _unread(self, load: Load[KV]) -> Iterator[Piece]:
        start = next(reversed(load.reads)).stop if load.reads else load.position
        return self._catalog.pieces(load.chain.hashes, start, load.stop)

    def _pays(self, load: Load[KV]) -> bool:
        """Whether its next block is stored, and the stored ones from there on load more quickly
        than they compute.
        """
        hashes, index, size = load.chain.hashes, self._catalog.index, self._kv.block_size
        start, stop = load.position, load.stop
        if start >= stop or hashes[start] not in index:
            return False
        stop = bisect_left(hashes, True, start + 1, stop, key=lambda it: it not in index)
        load_s = (stop - start) * self.reader.block_s
        return load_s < self._prefill.prefill_s(start * size, stop * size)
