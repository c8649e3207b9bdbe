"""LoRA adapters as every device holds them, and a step's tokens grouped by adapter.

An adapter adds `x @ A.T @ B.T` to the output of some *modules*. A `Linear` is one to three modules
side by side. All addresses are fixed, so a recorded step serves whichever adapters come later.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PANEL = 32  # elements; a multiple of every CPU's vector
NO_SLOT = NO_TOKEN = -1
_SERIAL_COPY = 2**15  # torch would give more to its threads, which then spin beside the kernels'

Floats = NDArray[np.float32]


class AdapterFormat(NamedTuple):
    dtype: torch.dtype
    block_tokens: int  # that share one pass over an adapter's weights


class Factors(NamedTuple):
    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank], with the adapter's scale in it


class AdapterPool(NamedTuple):
    """A slot holds one adapter, module after module, each at its own rank.

    A module is A as `[rank, input panels, PANEL]`, then B as `[output panels, rank, PANEL]`.
    The last panels are filled up with zeros.
    """

    weights: Tensor  # [slots, panels, PANEL]
    places: Tensor  # [slots, modules, 2] int32: the first panel, and the rank, which may be 0
    max_rank: int

    def write(self, slot: int, modules: Iterable[Factors | None]) -> None:
        """No step may be reading the slot."""
        places, start = np.zeros(self.places.shape[1:], np.int32), 0
        for index, factors in enumerate(modules):
            if factors:
                a, b = _in_panels(factors.a), _in_panels(factors.b.T).swapaxes(0, 1)
                packed = torch.from_numpy(np.concatenate([a.ravel(), b.ravel()]))
                target = self.weights[slot].view(-1)[start * PANEL :][: len(packed)]
                for to, part in zip(
                    *(it.split(_SERIAL_COPY) for it in (target, packed)), strict=True
                ):
                    to.copy_(part)
                places[index] = start, len(a)
                start += len(packed) // PANEL
        self.places[slot].copy_(torch.from_numpy(places))


class AdapterBatch(NamedTuple):
    pool: AdapterPool
    slots: Tensor  # [tokens] int32, with `NO_SLOT` for a token of the base model
    blocks: Tensor  # [most blocks, 1 + block tokens] int32: a slot, then some of its tokens


class LowRank(NamedTuple):
    """What a step's adapters add to one `Linear`, before any activation."""

    batch: AdapterBatch
    first_module: int
    widths: tuple[int, ...]  # the outputs of each of its modules


def panels(elements: int) -> int:
    return -(-elements // PANEL)


def most_blocks(tokens: int, slots: int, block_tokens: int) -> int:
    """Each slot has at most one block that is not full."""
    return min(tokens, slots + tokens // block_tokens)


def fill_blocks(blocks: NDArray[np.int32], slots: NDArray[np.int32]) -> None:
    """Write `AdapterBatch.blocks`. What is left over gets `NO_SLOT` and `NO_TOKEN`."""
    blocks.fill(NO_SLOT)
    size, row = blocks.shape[1] - 1, 0
    for slot in np.unique(slots[slots != NO_SLOT]):
        tokens = np.flatnonzero(slots == slot)
        for first in range(0, len(tokens), size):
            own = tokens[first : first + size]
            blocks[row, 0], blocks[row, 1 : 1 + len(own)] = slot, own
            row += 1


def _in_panels(rows: Floats) -> Floats:
    padded = np.zeros((len(rows), panels(rows.shape[1]) * PANEL), np.float32)
    padded[:, : rows.shape[1]] = rows
    return padded.reshape(len(rows), -1, PANEL)
