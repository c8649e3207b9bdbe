"""Requests' own changes to their logits: biases, penalties and masks. All are elementwise.

The host gathers each kind over the whole batch, so the number of device operations does not grow
with it, and none of them reads a result back.
"""

from collections.abc import Collection
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from warmkv.engine.scheduler.sequence import Chunk, Sequence
from warmkv.engine.worker.devices import Array, Device
from warmkv.engine.worker.history import History
from warmkv.engine.worker.seen_tokens import SeenTokens

_BITS = 1 << np.arange(8, dtype=np.uint8)


class _Entries:
    """A number for each of some logits."""

    def __init__(self) -> None:
        self.parts: list[tuple[int, Array, Array]] = []

    def add(self, row: int, tokens: Collection[int] | Array, numbers: Any) -> None:
        if len(tokens):
            ids = np.array(tokens, np.int64)
            self.parts.append((row, ids, np.full(len(ids), numbers, np.float32)))

    def upload(self, device: Device, vocab_size: int) -> tuple[Tensor, Tensor]:
        """Indices into the flattened logits, and their numbers."""
        indices = np.concatenate([row * vocab_size + ids for row, ids, _ in self.parts])
        numbers = np.concatenate([numbers for _, _, numbers in self.parts])
        return device.upload(indices), device.upload(numbers)


class _Repetition(NamedTuple):
    row: int
    factor: float
    history: History
    draft: tuple[int, ...]


class LogitRules:
    def __init__(self, device: Device, max_rows: int, most_distinct: int) -> None:
        self._device = device
        self._seen = SeenTokens(device, max_rows, most_distinct)
        self._histories = WeakKeyDictionary[Sequence, History]()  # of those with a penalty

    def apply(self, logits: Tensor, chunks: list[Chunk], last_tokens: Tensor) -> dict[int, str]:
        """Change, in place, the rows from which `chunks` sample. Returns errors by row.

        `last_tokens` has each chunk's last input, which the host lacks in a step planned ahead.
        """
        biases, penalties, bans = (_Entries() for _ in range(3))
        repetitions: list[_Repetition] = []
        masks: dict[int, bytes] = {}
        errors: dict[int, str] = {}
        for row, chunk in enumerate(chunks):
            sequence = chunk.sequence
            params, prompt_length = sequence.request.params, len(sequence.request.prompt)
            if params.logit_bias:
                biases.add(row, list(params.logit_bias), list(params.logit_bias.values()))
            if params.repetition_penalty != 1 or params.counts_output:
                if (history := self._histories.get(sequence)) is None:
                    history = self._histories[sequence] = History(sequence)
                history.catch_up()
                if params.repetition_penalty != 1:
                    factor = params.repetition_penalty
                    repetitions.append(_Repetition(row, factor, history, chunk.draft))
                if params.counts_output:
                    generated = history.generated.copy() if chunk.draft else history.generated
                    generated.update(chunk.draft)
                    counts = np.array(list(generated.values()))
                    penalty = params.presence_penalty + params.frequency_penalty * counts
                    penalties.add(row, list(generated), -penalty)
            if sequence.constraint is not None:
                try:
                    masks[row] = sequence.constraint.allowed_tokens(sequence.output, chunk.draft)
                except ValueError as error:
                    errors[row] = str(error)
            elif chunk.stop - prompt_length < params.min_tokens:
                # Not under a grammar, which may leave nothing but an end token.
                bans.add(row, list(sequence.stop_tokens), -np.inf)

        _add(self._device, logits, biases)
        if repetitions:
            self._penalize_repeats(logits, repetitions, last_tokens)
        _add(self._device, logits, penalties)
        _add(self._device, logits, bans)
        if masks:
            _mask(self._device, logits, masks)
        return errors

    def _penalize_repeats(
        self, logits: Tensor, repetitions: list[_Repetition], last_tokens: Tensor
    ) -> None:
        """Where a token is listed more than once, the same value is written each time."""
        upload, flat = self._device.upload, logits.view(-1)
        rows = upload(np.array([it.row for it in repetitions], np.int64))
        factors = upload(np.array([[it.factor] for it in repetitions], np.float32))
        tokens = [
            self._seen.of([it.history for it in repetitions]),
            last_tokens.index_select(0, rows)[:, None],
        ]
        if longest := max(len(it.draft) for it in repetitions):
            drafts = [np.resize(it.draft or it.history.distinct[0], longest) for it in repetitions]
            tokens.append(upload(np.array(drafts, np.int32)))
        indices = rows[:, None] * logits.shape[1] + torch.cat(tokens, dim=1)
        values = flat.take(indices)
        penalized = torch.where(values > 0, values / factors, values * factors)
        flat.index_copy_(0, indices.view(-1), penalized.view(-1))


def _add(device: Device, logits: Tensor, entries: _Entries) -> None:
    if entries.parts:
        indices, numbers = entries.upload(device, logits.shape[1])
        flat = logits.view(-1)
        flat.index_copy_(0, indices, flat.index_select(0, indices) + numbers)


def _mask(device: Device, logits: Tensor, masks: dict[int, bytes]) -> None:
    """The masks travel as bits, and are unpacked on the device."""
    vocab_size = logits.shape[1]
    width = -(-vocab_size // 8)
    # A model may have more or fewer rows than its tokenizer has tokens.
    joined = bytearray().join(mask[:width].ljust(width, b"\0") for mask in masks.values())
    packed = device.upload(np.frombuffer(joined, np.uint8)).view(len(masks), width, 1)
    banned = ((packed & device.upload(_BITS)) == 0).flatten(1)[:, :vocab_size]
    rows = device.upload(np.array(list(masks), np.int64))
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -torch.inf))
