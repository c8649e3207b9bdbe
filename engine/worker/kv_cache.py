"""The pool's memory. A block's id is its index in the keys and the values of every plane."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmkv.engine.worker.cache_format import CacheFormat, Place
from warmkv.engine.worker.devices import Device
from warmkv.kernels.interface import KVBlocks

Bytes = NDArray[np.uint8]


class KVCache:
    def __init__(self, form: CacheFormat, blocks: int, device: Device) -> None:
        self.format = form
        self._device = device
        self.spare_block = blocks  # outside the pool, for rows whose KV nobody wants
        # Tables lay a block out differently, and a layer may read what an earlier one wrote.
        self.spare_windows = range(blocks + 1, blocks + 1 + form.window_tables)
        self.keys, self.values = (
            device.kernels.allocate((form.planes, self.spare_windows.stop, *shape), form.dtype)
            for shape in (form.key_shape, form.value_shape)
        )
        self.layers = [place and self._blocks_at(place) for place in form.places]

    def host_buffer(self, size_bytes: int) -> Bytes:
        """Memory from which `upload` is quickest."""
        return self._device.staging(size_bytes).numpy()

    def read(self, block_ids: Sequence[int]) -> Bytes:
        """Copy blocks to the host in one piece: keys, then values, each `[planes, blocks, ...]`."""
        size_bytes = len(block_ids) * self.format.block_bytes
        with self._device.beside_steps():
            blocks = torch.empty(size_bytes, dtype=torch.uint8, device=self.keys.device)
            self.gather(block_ids, blocks)
            return self._device.to_host(blocks).numpy()

    def gather(self, block_ids: Sequence[int], blocks: Tensor) -> None:
        """Queue a copy into bytes on the device, laid out as by `read`."""
        for pool, part in self._parts(blocks):
            self._device.gather(part, pool, block_ids)

    def scatter(self, block_ids: Sequence[int], blocks: Tensor) -> None:
        """The reverse."""
        for pool, part in self._parts(blocks):
            self._device.scatter(pool, block_ids, part)

    def upload(self, blocks: Bytes) -> Tensor:
        """Bring what `read` gave onto the device. Unlike `write`, this may run out of memory."""
        return self._device.from_host(torch.from_numpy(blocks))

    def write(self, block_ids: Sequence[int], blocks: Tensor, first: int = 0) -> None:
        """Queue a copy of uploaded `blocks`, from number `first` on. It waits for nothing."""
        self._device.keep_for_queued_work(blocks)
        indices = self._device.upload(np.array(block_ids, np.int64))
        for pool, part in self._parts(blocks):
            pool.index_copy_(1, indices, part[:, first : first + len(block_ids)])

    def write_beside_steps(self, block_ids: Sequence[int], blocks: Tensor, first: int = 0) -> None:
        """`write`, for another thread than the engine's. It returns once the copy is over."""
        with self._device.beside_steps():
            self.write(block_ids, blocks, first)

    def _blocks_at(self, place: Place) -> KVBlocks:
        keys, values = (
            pool[place.plane].flatten(1).narrow(1, offset, math.prod(shape)).unflatten(1, shape)
            for pool, offset, shape in zip(
                (self.keys, self.values), place.offsets, place.shapes, strict=True
            )
        )
        return KVBlocks(keys, values, self.format.block_size, place.table)

    def _parts(self, blocks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The pool's keys with those in `blocks`, then the values."""
        form, count = self.format, len(blocks) // self.format.block_bytes
        keys = form.planes * count * math.prod(form.key_shape)
        elements = blocks.view(form.dtype)
        for pool, part in ((self.keys, elements[:keys]), (self.values, elements[keys:])):
            yield pool, part.view(form.planes, count, *pool.shape[2:])
