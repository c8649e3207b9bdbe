"""The pool's memory. A block's id is its index in the keys and the values of every layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warmkv.engine.worker.devices import Device
from warmkv.kernels.interface import KVBlocks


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

    def read(self, block_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Copy blocks' keys and values to the host, each `[layers, blocks, ...]`."""
        with self._device.beside_steps():
            indices = torch.tensor(block_ids, device=self.keys.device)
            keys, values = (it.index_select(1, indices).cpu() for it in (self.keys, self.values))
            return keys, values

    def upload(self, blocks: Tensor) -> Tensor:
        """Bring what `read` gave onto the device. Unlike `write`, this may run out of memory."""
        with self._device.beside_steps():
            return blocks.to(self.keys.device)

    def write(self, block_ids: Sequence[int], keys: Tensor, values: Tensor) -> None:
        with self._device.beside_steps():
            self.keys[:, list(block_ids)], self.values[:, list(block_ids)] = keys, values
