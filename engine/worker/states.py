"""The live recurrent states of running sequences, and their copies in the pool's blocks."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.worker.cache_format import CacheFormat
from warmkv.engine.worker.devices import Device
from warmkv.engine.worker.kv_cache import KVCache
from warmkv.kernels.interface import StateShapes, StateSlots

DTYPE = torch.float32


class StateFormat(NamedTuple):
    layers: tuple[int, ...]
    shapes: StateShapes

    @classmethod
    def of(cls, spec: ModelSpec, device: Device, most_drafts: int) -> Self | None:
        if not (spec.recurrence and spec.recurrent_layers):
            return None
        shapes = device.kernels.state_shapes(spec.recurrence, most_drafts)
        return cls(tuple(sorted(spec.recurrent_layers)), shapes)

    @property
    def slot_bytes(self) -> int:
        return self._bytes(*self.shapes)

    def snapshot_blocks(self, cache: CacheFormat) -> int:
        return -(-self._bytes(self.shapes.history, self.shapes.matrices) // cache.block_bytes)

    def _bytes(self, *shapes: tuple[int, ...]) -> int:
        return len(self.layers) * sum(map(math.prod, shapes)) * DTYPE.itemsize


class RecurrentStates:
    """The cache's `StateCopier`. A snapshot's blocks hold every history, then every matrix."""

    def __init__(self, form: StateFormat, count: int, cache: KVCache, device: Device) -> None:
        self.count = self.spare_slot = count  # the spare one is for warm-ups
        self._cache, self._device = cache, device
        history, matrices, log = (
            device.kernels.allocate((len(form.layers), count + 1, *shape), DTYPE)
            for shape in form.shapes
        )
        for tensor in history, matrices:
            tensor[:, self.spare_slot].zero_()
        self.layers = dict(zip(form.layers, map(StateSlots, history, matrices, log), strict=True))

        # A state passes through here, because a block's edges fall anywhere in it.
        size_bytes = form.snapshot_blocks(cache.format) * cache.format.block_bytes
        self._blocks = torch.zeros(size_bytes, dtype=torch.uint8, device=history.device)
        sizes = [tensor[:, 0].numel() for tensor in (history, matrices)]
        pieces = self._blocks[: sum(sizes) * DTYPE.itemsize].view(DTYPE).split(sizes)
        self._parts = [
            (tensor, piece.view(tensor[:, :1].shape))
            for tensor, piece in zip((history, matrices), pieces, strict=True)
        ]

    def save(self, slot: int, block_ids: Sequence[int]) -> None:
        for slots, part in self._parts:
            self._device.gather(part, slots, [slot])
        self._cache.scatter(block_ids, self._blocks)

    def restore(self, slot: int, block_ids: Sequence[int]) -> None:
        self._cache.gather(block_ids, self._blocks)
        for slots, part in self._parts:
            self._device.scatter(slots, [slot], part)
