"""Fills a new engine's pool with the store's most recently used prefixes."""

import logging
import time
from array import array
from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from torch import Tensor

from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.store.catalog import Piece, Run
from warmkv.engine.store.disk import DiskStore
from warmkv.engine.store.run_file import RunFile

logger = logging.getLogger(__name__)

POOL_SHARE = 0.5
DEADLINE_S = 2.0  # a request may be waiting for this engine to wake


def warm_start(kv: KVCacheManager, store: DiskStore) -> None:
    """Call it before the first step."""
    chains = []
    for chain, first, blocks in _hottest(store, kv.block_size):
        if len(kv.hashes) + len(chain.hashes) - first > POOL_SHARE * kv.num_blocks:
            break
        if lease := kv.begin_import(chain, first, keep_available=0):
            store.reader.place(blocks, lease.shared - first, lease.block_ids[lease.shared :])
            kv.end_transfer(lease, written=True)
            chains.append(chain)
    kv.refresh(chains)
    if chains:
        logger.info("Took %d KV blocks from the store.", len(kv.hashes))


def _hottest(store: DiskStore, block_size: int) -> Iterator[tuple[TokenChain, int, Tensor]]:
    """For each run: the chain that it ends, its first block there, and its KV."""
    deadline = time.monotonic() + DEADLINE_S
    chains: dict[int | None, TokenChain] = {}  # by the hash of any block that has been read

    def identify(run: Run, file: RunFile) -> tuple[TokenChain, int, Tensor] | None:
        header, parent = file.header, chains.get(file.header.parent_hash)
        if header.start and not parent:
            return None
        before = parent.tokens[: header.start] if parent else array("i")
        chain = TokenChain(before + file.tokens, block_size, header.namespace)
        first = header.start // block_size
        piece = Piece(run, first, first, len(chain.hashes))
        return chain, first, store.reader.prove_and_upload(piece, chain, file)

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
