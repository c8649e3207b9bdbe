"""Fills a new engine's pool with the store's most recently used prefixes."""

import logging
import time
from array import array
from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from torch import Tensor

from warmkv.engine.kv.hybrid.chain import NO_TOKEN, SnapshotChain
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.store.catalog import Piece, Run
from warmkv.engine.store.disk import DiskStore
from warmkv.engine.store.run_file import RunFile

logger = logging.getLogger(__name__)

POOL_SHARE = 0.5
DEADLINE_S = 2.0  # a request may be waiting for this engine to wake

_Found = tuple[TokenChain, Piece, Tensor]


def warm_start(kv: KVCacheManager, store: DiskStore) -> None:
    """Call it before the first step."""
    chains = []
    arrived: dict[int, list[tuple[Piece, Tensor]]] = {}  # by their chain's last hash
    for chain, piece, blocks in _hottest(store, kv):
        runs = arrived.setdefault(chain.hashes[-1], [])
        if runs and runs[-1][0].stop != piece.start:
            continue  # another keeper has written the same blocks, in other runs
        runs.append((piece, blocks))
        waiting = sum(it.stop - it.start for some in arrived.values() for it, _ in some)
        if kv.num_blocks - kv.stats().free + waiting > POOL_SHARE * kv.num_blocks:
            break
        if piece.stop < len(chain.hashes):
            continue  # a snapshot enters the pool whole
        del arrived[chain.hashes[-1]]
        first = chain.boundary if isinstance(chain, SnapshotChain) else piece.start
        if runs[0][0].start == first and (lease := kv.begin_import(chain, first, keep_available=0)):
            for run, blocks in runs:
                start = max(run.start, lease.shared)
                store.reader.place(blocks, start - run.start, lease.block_ids[start : run.stop])
            kv.end_transfer(lease, written=True)
            chains.append(chain)
    kv.refresh(chains)
    if chains:
        logger.info("Took %d KV blocks from the store.", len(kv.hashes))


def _hottest(store: DiskStore, kv: KVCacheManager) -> Iterator[_Found]:
    """For each run: the chain that it ends or whose snapshot it is in, its place, and its KV."""
    deadline, block_size = time.monotonic() + DEADLINE_S, kv.block_size
    chains: dict[int | None, TokenChain] = {}  # by the hash of any block that has been read

    def identify(run: Run, file: RunFile) -> _Found | None:
        header, parent = file.header, chains.get(file.header.parent_hash)
        if header.start and not parent:
            return None
        first = header.start // block_size
        if isinstance(parent, SnapshotChain):
            chain: TokenChain = parent
        elif parent and kv.layout and NO_TOKEN in file.tokens:
            chain = SnapshotChain(parent, first, kv.layout.snapshot_blocks(first))
        else:
            before = parent.tokens[: header.start] if parent else array("i")
            chain = TokenChain(before + file.tokens, block_size, header.namespace)
        piece = Piece(run, first, first, first + len(run.hashes))
        return chain, piece, store.reader.prove_and_upload(piece, chain, file)

    # A run counts as used whenever one after it is, so parents come first.
    runs = [run for run in store.keeper.catalog.runs.copy().values() if run.hashes]
    for run in sorted(runs, key=attrgetter("used_at"), reverse=True):
        read = store.reader.submit(run, partial(identify, run))
        try:
            found = read.result(deadline - time.monotonic())
        except TimeoutError:
            return
        if found:
            chains.update(dict.fromkeys(run.hashes, found[0]))
            yield found
