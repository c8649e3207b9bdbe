"""Copies KV blocks out of one replica's pool and into another's, beside the step loop.

The step loop only pins and releases the blocks. Each copy runs whole on a worker thread, so a
caller that gives up can neither leak a lease nor release blocks that are still being written.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warmkv.deployments.routing.transfer_limits import PARCEL_BYTES
from warmkv.engine.frontend.step_loop import EngineLoop
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.settings import EngineSettings
from warmkv.engine.worker.kv_cache import KVCache


class Parcel(NamedTuple):
    """Blocks `start` to `stop` of a chain. The arrays are `[layers, blocks, ...]`, as raw bytes."""

    start: int
    stop: int
    keys: NDArray[np.uint8]
    values: NDArray[np.uint8]


class BlockCopier:
    def __init__(
        self, loop: EngineLoop, cache: KVCache, settings: EngineSettings, spec: ModelSpec
    ) -> None:
        self._loop = loop
        self._cache = cache
        self._thread = ThreadPoolExecutor(1, "warmkv-transfers")
        parcel_bytes = PARCEL_BYTES[cache.keys.device.type]
        self._parcel_blocks = max(1, parcel_bytes // cache.format.block_bytes)
        self.block_size = cache.format.block_size
        self.bytes_per_token = cache.format.block_bytes // self.block_size
        # All that decides what a block holds. Only replicas that agree on it exchange blocks.
        self.origin = (
            spec,
            spec.checkpoint.weights_version(),
            cache.format,
            settings.device,
            settings.dtype,
            settings.quantization,
            settings.attention_backend,
            settings.exact,
        )

    async def held_blocks(self, chain: TokenChain) -> int:
        blocks = len(chain.hashes)
        return await self._loop.run(lambda engine: len(engine.scheduler.pool.match(chain, blocks)))

    async def read(self, chain: TokenChain, start: int) -> Parcel | None:
        """As many cached blocks from `start` on as one parcel takes, if there are any."""
        return await asyncio.wrap_future(self._thread.submit(self._read, chain, start))

    async def write(self, chain: TokenChain, parcel: Parcel) -> bool:
        """Cache a parcel, unless there is no room or the blocks before it have gone."""
        return await asyncio.wrap_future(self._thread.submit(self._write, chain, parcel))

    def _read(self, chain: TokenChain, start: int) -> Parcel | None:
        lease = self._loop.call(lambda engine: engine.begin_export(chain)).result()
        try:
            block_ids = lease.block_ids[start : start + self._parcel_blocks]
            if not block_ids:
                return None
            keys, values = (it.view(torch.uint8).numpy() for it in self._cache.read(block_ids))
            return Parcel(start, start + len(block_ids), keys, values)
        finally:
            self._loop.call(lambda engine: engine.end_transfer(lease))

    def _write(self, chain: TokenChain, parcel: Parcel) -> bool:
        tokens = chain.tokens[: parcel.stop * chain.block_size]
        prefix = TokenChain(tokens, chain.block_size, chain.salt)
        # All that may fail comes before the lease, for which the pool evicts.
        form, blocks = self._cache.format, parcel.stop - parcel.start
        keys, values = (
            torch.tensor(array).view(form.dtype).view(form.layers, blocks, *shape)
            for array, shape in ((parcel.keys, form.key_shape), (parcel.values, form.value_shape))
        )
        lease = self._loop.call(lambda engine: engine.begin_import(prefix, parcel.start)).result()
        if lease is None:
            return False
        written = False
        try:
            known = lease.shared - parcel.start  # computed here in the meantime
            self._cache.write(lease.block_ids[lease.shared :], keys[:, known:], values[:, known:])
            written = True
            return written
        finally:
            self._loop.call(lambda engine: engine.end_transfer(lease, written=written))
