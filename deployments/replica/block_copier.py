"""Copies KV blocks out of one replica's pool and into another's, beside the step loop.

The step loop only pins and releases the blocks. Each copy runs whole on a worker thread, so a
caller that gives up can neither leak a lease nor release blocks that are still being written.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from warmkv.deployments.routing.transfer_limits import TRANSFER_BATCH_BYTES
from warmkv.engine.frontend.step_loop import EngineLoop
from warmkv.engine.kv.hybrid.chain import SnapshotChain
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.worker.kv_cache import Bytes, KVCache


class TransferBatch(NamedTuple):
    """Blocks `start` to `stop` of a chain."""

    start: int
    stop: int
    kv: Bytes  # as `KVCache.read` lays it out


class BlockCopier:
    def __init__(
        self, loop: EngineLoop, cache: KVCache, layout: HybridLayout | None = None
    ) -> None:
        self.loop, self.layout = loop, layout
        self._cache = cache
        self._thread = ThreadPoolExecutor(1, "warmkv-transfers")
        batch_bytes = TRANSFER_BATCH_BYTES[cache.keys.device.type]
        self._batch_blocks = max(1, batch_bytes // cache.format.block_bytes)
        self.block_size = cache.format.block_size
        self.bytes_per_token = cache.format.block_bytes // self.block_size

    async def held_blocks(self, chain: TokenChain) -> int:
        return await self.loop.run(lambda engine: engine.kv.match(chain))

    async def lacking_snapshot(self, chain: TokenChain) -> TokenChain | None:
        if not self.layout:
            return None
        return await self.loop.run(lambda engine: engine.kv.lacking_snapshot(chain))

    async def read(self, chain: TokenChain, start: int) -> TransferBatch | None:
        """As many cached blocks from `start` on as one batch takes, if there are any."""
        return await asyncio.wrap_future(self._thread.submit(self._read, chain, start))

    async def write(self, chain: TokenChain, batch: TransferBatch) -> bool:
        """Cache a batch, unless there is no room or the blocks before it have gone."""
        return await asyncio.wrap_future(self._thread.submit(self._write, chain, batch))

    def refresh(self, chains: list[TokenChain]) -> None:
        """The cache's `refresh`, after every copy that is under way."""
        self._thread.submit(self.loop.call, lambda engine: engine.kv.refresh(chains))

    def _read(self, chain: TokenChain, start: int) -> TransferBatch | None:
        if isinstance(chain, SnapshotChain):
            return self._read_snapshot(chain)
        lease = self.loop.call(lambda engine: engine.kv.begin_export(chain)).result()
        try:
            block_ids = lease.block_ids[start : start + self._batch_blocks]
            if not block_ids:
                return None
            return TransferBatch(start, start + len(block_ids), self._cache.read(block_ids))
        finally:
            self.loop.call(lambda engine: engine.kv.end_transfer(lease))

    def _read_snapshot(self, chain: SnapshotChain) -> TransferBatch | None:
        view = self.loop.call(lambda it: it.kv.view_snapshot(chain, chain.boundary)).result()
        if not view:
            return None
        batch = TransferBatch(view.start, view.stop, self._cache.read(view.block_ids))
        return batch if view.is_intact() else None

    def _write(self, chain: TokenChain, batch: TransferBatch) -> bool:
        prefix = chain.prefix(batch.stop * chain.block_size)
        # All that may fail comes before the lease, for which the pool evicts.
        cache = self._cache
        staged = cache.host_buffer((batch.stop - batch.start) * cache.format.block_bytes)
        staged[:] = batch.kv.reshape(staged.shape)  # it arrived read-only
        blocks = cache.upload(staged)
        lease = self.loop.call(lambda engine: engine.begin_import(prefix, batch.start)).result()
        if lease is None:
            return False
        written = False
        try:
            known = lease.shared - batch.start  # computed here in the meantime
            cache.write_beside_steps(lease.block_ids[lease.shared :], blocks, known)
            written = True
            return written
        finally:
            self.loop.call(lambda engine: engine.kv.end_transfer(lease, written=written))
