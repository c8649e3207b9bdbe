"""Keeps each sequence's distinct tokens on the device, so that a step sends only the new ones."""

from collections import OrderedDict
from dataclasses import dataclass
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from warmkv.engine.worker.devices import Device
from warmkv.engine.worker.history import History


@dataclass(slots=True)
class _Row:
    index: int
    sent: int = 0


class SeenTokens:
    """A table with a row for each sequence of a step. The row longest unused goes to a newcomer."""

    def __init__(self, device: Device, rows: int, most_distinct: int) -> None:
        self._device = device
        self._table = torch.empty(
            rows, most_distinct, dtype=torch.int32, device=device.kernels.device
        )
        self._rows = OrderedDict[ref[History], _Row]()

    def of(self, histories: list[History]) -> Tensor:
        """`[histories, most tokens of any]`. One with fewer has its last again and again."""
        width, flat = self._table.shape[1], self._table.view(-1)
        places: list[int] = []
        tokens: list[int] = []
        bounds = []
        for history in histories:
            row, count = self._row_of(history), len(history.distinct)
            first = row.index * width
            places += range(first + row.sent, first + count)
            tokens += history.distinct[row.sent :]
            row.sent = count
            bounds.append((first, first + count - 1))
        if places:
            new_places, new_tokens = self._device.upload(np.array([places, tokens], np.int64))
            flat.index_copy_(0, new_places, new_tokens.int())
        firsts, lasts = self._device.upload(np.array(bounds, np.int64).T)[:, :, None]
        columns = torch.arange(max(len(it.distinct) for it in histories), device=flat.device)
        return flat.take(torch.minimum(firsts + columns, lasts))

    def _row_of(self, history: History) -> _Row:
        if (row := self._rows.pop(ref(history), None)) is None:
            is_full = len(self._rows) == len(self._table)
            row = _Row(self._rows.popitem(last=False)[1].index if is_full else len(self._rows))
        self._rows[ref(history)] = row
        return row
