"""Memory in huge pages. A step reads all the weights and much KV, and would miss the TLB."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20


class Arena:
    """Cuts tensors from large slabs. A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[round_up(size, 128) :]
        return taken.view(dtype).view(shape)


class Workspace:
    """Memory in which one call leaves a result for the next.

    Recordings keep the smaller tensors that they were given. Doubling bounds the sum of those.
    """

    def __init__(self) -> None:
        self._floats = torch.empty(0, dtype=torch.float32)

    def __call__(self, floats: int) -> Tensor:
        if floats > len(self._floats):
            self._floats = torch.empty(max(floats, 2 * len(self._floats)), dtype=torch.float32)
        return self._floats

    def cut(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        """Tensors that do not overlap."""
        sizes = [round_up(math.prod(shape), 16) for shape in shapes]
        parts = self(sum(sizes))[: sum(sizes)].split(sizes)
        return [it[: math.prod(shape)].view(shape) for it, shape in zip(parts, shapes, strict=True)]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
