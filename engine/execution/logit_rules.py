"""A request's own changes to its logits: penalties, biases and masks. All are elementwise."""

import numpy as np
import torch
from torch import Tensor

from warmkv.engine.core.sequence import Chunk, Sequence


def apply_rules(logits: Tensor, row: int, chunk: Chunk) -> None:
    """Change, in place, the row from which `chunk` samples."""
    sequence = chunk.sequence
    params, prompt_length = sequence.request.params, len(sequence.request.prompt)
    if params.logit_bias:
        biases = torch.tensor(list(params.logit_bias.values()), dtype=torch.float32)
        logits[row, list(params.logit_bias)] += biases.to(logits.device)
    if params.has_penalties:
        _penalize(logits[row], sequence)
    if sequence.constraint is not None:
        packed = np.frombuffer(
            sequence.constraint.allowed_tokens(sequence.tokens[prompt_length:]), np.uint8
        )
        allowed = np.unpackbits(packed, count=logits.shape[1], bitorder="little")
        logits[row].masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)
    elif chunk.stop - prompt_length < params.min_tokens:
        # Not under a grammar, which may leave nothing but an end token.
        logits[row, list(sequence.stop_tokens)] = -torch.inf


def _penalize(logits: Tensor, sequence: Sequence) -> None:
    """As in vLLM: repetition counts the prompt too, presence and frequency only the output."""
    params, tokens = sequence.request.params, np.array(sequence.tokens, np.int64)
    if params.repetition_penalty != 1:
        seen = torch.from_numpy(np.unique(tokens)).to(logits.device)
        values, penalty = logits[seen], params.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    generated, counts = np.unique(tokens[len(sequence.request.prompt) :], return_counts=True)
    penalties = (params.presence_penalty + params.frequency_penalty * counts).astype(np.float32)
    logits[torch.from_numpy(generated)] -= torch.from_numpy(penalties).to(logits.device)
