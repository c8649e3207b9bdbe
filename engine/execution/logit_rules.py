"""Requests' own changes to their logits: biases, penalties and masks. All are elementwise.

The host gathers each kind over the whole batch, so the number of device operations does not grow
with it, and none of them reads a result back.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmkv.engine.core.sequence import Chunk, Sequence
from warmkv.engine.execution.devices import Array, Device

_BITS = 1 << np.arange(8, dtype=np.uint8)


class _Entries:
    """A number for each of some logits, no logit twice."""

    def __init__(self) -> None:
        self.parts: list[tuple[int, Array, Array]] = []

    def add(self, row: int, tokens: Collection[int] | Array, numbers: Any) -> None:
        if len(tokens):
            ids = np.asarray(tokens, np.int64)
            self.parts.append((row, ids, np.full(len(ids), numbers, np.float32)))

    def upload(self, device: Device, vocab_size: int) -> tuple[Tensor, Tensor]:
        """Indices into the flattened logits, and their numbers."""
        indices = np.concatenate([row * vocab_size + ids for row, ids, _ in self.parts])
        numbers = np.concatenate([numbers for _, _, numbers in self.parts])
        return device.upload(indices), device.upload(numbers)


def apply_rules(device: Device, logits: Tensor, chunks: list[Chunk]) -> dict[int, str]:
    """Change, in place, the rows from which `chunks` sample. Returns errors by row."""
    biases, repetitions, penalties, bans = _Entries(), _Entries(), _Entries(), _Entries()
    masks: dict[int, bytes] = {}
    errors: dict[int, str] = {}
    for row, chunk in enumerate(chunks):
        sequence = chunk.sequence
        params, prompt_length = sequence.request.params, len(sequence.request.prompt)
        if params.logit_bias:
            biases.add(row, list(params.logit_bias), list(params.logit_bias.values()))
        if params.has_penalties:
            _gather_penalties(row, sequence, repetitions, penalties)
        if sequence.constraint is not None:
            try:
                masks[row] = sequence.constraint.allowed_tokens(sequence.tokens[prompt_length:])
            except ValueError as error:
                errors[row] = str(error)
        elif chunk.stop - prompt_length < params.min_tokens:
            # Not under a grammar, which may leave nothing but an end token.
            bans.add(row, list(sequence.stop_tokens), -np.inf)

    for entries in (biases, repetitions, penalties, bans):
        if entries.parts:
            indices, numbers = entries.upload(device, logits.shape[1])
            values = logits.view(-1).index_select(0, indices)
            if entries is repetitions:
                values = torch.where(values > 0, values / numbers, values * numbers)
            else:
                values += numbers
            logits.view(-1).index_copy_(0, indices, values)
    if masks:
        _mask(device, logits, masks)
    return errors


def _gather_penalties(
    row: int, sequence: Sequence, repetitions: _Entries, penalties: _Entries
) -> None:
    """As in vLLM: repetition counts the prompt too, presence and frequency only the output."""
    params, tokens = sequence.request.params, np.array(sequence.tokens)
    if params.repetition_penalty != 1:
        repetitions.add(row, np.unique(tokens), params.repetition_penalty)
    generated, counts = np.unique(tokens[len(sequence.request.prompt) :], return_counts=True)
    penalties.add(row, generated, -(params.presence_penalty + params.frequency_penalty * counts))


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
