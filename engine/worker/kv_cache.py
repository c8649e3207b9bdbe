"""The pool's memory. A block's id is its index in the keys and the values of every layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmkv.engine.worker.devices import Device
from warmkv.kernels.interface import KVBlocks

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class CacheFormat:
    layers: int
    block_size: int
    key_shape: tuple[int, ...]  # of one block in one layer
    value_shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        elements = math.prod(self.key_shape) + math.prod(self.value_shape)
        return self.layers * elements * self.dtype.itemsize


class KVCache:
    def __init__(self, form: CacheFormat, blocks: int, device: Device) -> None:
        self.format = form
        self._device = device
        self.spare_block = blocks  # outside the pool, for rows whose KV nobody wants
        self.keys, self.values = (
            device.kernels.allocate((form.layers, blocks + 1, *shape), form.dtype)
            for shape in (form.key_shape, form.value_shape)
        )
        self.layers = [
            KVBlocks(keys, values, form.block_size)
            for keys, values in zip(self.keys, self.values, strict=True)
        ]

    def host_buffer(self, size_bytes: int) -> Bytes:
        """Memory from which `upload` is quickest."""
        return self._device.staging(size_bytes).numpy()

    def read(self, block_ids: Sequence[int]) -> Bytes:
        """Copy blocks to the host in one piece: keys, then values, each `[layers, blocks, ...]`."""
        size_bytes = len(block_ids) * self.format.block_bytes
        with self._device.beside_steps():
            blocks = torch.empty(size_bytes, dtype=torch.uint8, device=self.keys.device)
            for pool, part in self._parts(blocks):
                self._device.gather(part, pool, block_ids)
            return self._device.to_host(blocks).numpy()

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

    def _parts(self, blocks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The pool's keys with those in `blocks`, then the values."""
        form, count = self.format, len(blocks) // self.format.block_bytes
        keys = form.layers * count * math.prod(form.key_shape)
        elements = blocks.view(form.dtype)
        for pool, part in ((self.keys, elements[:keys]), (self.values, elements[keys:])):
            yield pool, part.view(form.layers, count, *pool.shape[2:])
