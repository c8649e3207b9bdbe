"""From logits to tokens and logprobs. A row's result never depends on the other rows.

Each method queues its work on the device and returns a function that reads the results. Call that
only after a fence, and let it read nothing of a sequence: the scheduler has moved on by then.
"""

import math
import struct
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from warmkv.engine.engine import PendingResults
from warmkv.engine.scheduler.request import TokenLogprobs
from warmkv.engine.scheduler.sampling_params import MAX_LOGPROBS
from warmkv.engine.scheduler.sequence import Chunk, ChunkResult, Fault
from warmkv.engine.worker.devices import Device
from warmkv.engine.worker.logit_rules import LogitRules
from warmkv.kernels.interface import Kernels

NOT_FINITE = ChunkResult(
    fault=Fault.NUMBERS, error="The model produced no usable logits for this request."
)
GREEDY_BELOW_TEMPERATURE = 1e-5

PendingScores = Callable[[], list[TokenLogprobs]]


def uniform(seed: int, choice: int, position: int) -> float:
    """The random number for one token. There is no generator, and so no state to lose."""
    bits = xxh3_64_intdigest(struct.pack("<QQQ", seed % 2**64, choice, position))
    return (bits >> 40) / 2**24  # 24 bits are exact in float32, and so stay under 1


class Sampler:
    def __init__(
        self, kernels: Kernels, device: Device, rules: LogitRules, max_rows: int, scores_all: bool
    ) -> None:
        self._scores_all = scores_all
        self._kernels = kernels
        self._device = device
        self._rules = rules
        # The last draw, by row. It stays on the device for a step that is launched ahead.
        self.tokens = torch.zeros(max_rows, dtype=torch.int32, device=kernels.device)

    def sample(self, logits: Tensor, chunks: list[Chunk], last_tokens: Tensor) -> PendingResults:
        """Draw each chunk's next token from its row of `logits`, which this overwrites."""
        device, vocab_size = self._device, logits.shape[1]
        reported = {
            row: alternatives
            for row, chunk in enumerate(chunks)
            if (alternatives := chunk.sequence.request.params.logprobs) is not None
        }
        if self._scores_all:
            reported = dict.fromkeys(range(len(chunks)), 0)
        if reported:
            rows = device.upload(np.array(list(reported), np.int64))
            raw_logits = logits.index_select(0, rows)
        errors = self._rules.apply(logits, chunks, last_tokens)
        tokens = self.tokens[: len(chunks)]
        controls = np.array([_controls(chunk) for chunk in chunks], np.float32)
        self._kernels.sample(tokens, logits, device.upload(controls))
        drawn = device.download(tokens)
        scores: PendingScores = list
        if reported:
            chosen = tokens.index_select(0, rows).clamp_(max=vocab_size - 1)
            scores = self.score(raw_logits, chosen, list(reported.values()))

        def read() -> list[ChunkResult]:
            results = [ChunkResult(token) for token in drawn.tolist()]
            for row, entry in zip(reported, scores(), strict=True):
                results[row].logprobs = entry
            for row, error in errors.items():
                results[row].fault, results[row].error = Fault.GRAMMAR, error
            return [it if _is_finite(it, vocab_size) else NOT_FINITE for it in results]

        return read

    def score(self, logits: Tensor, tokens: Tensor, alternatives: list[int]) -> PendingScores:
        """The logprob of each row's token, and of as many of its likeliest as the row asks for."""
        normalizers = logits.new_empty(len(logits), 1)
        self._kernels.log_sum_exp(normalizers.view(-1), logits)
        own = (logits.gather(1, tokens.long()[:, None]) - normalizers).view(-1)
        # Always the same k, because the order in which `topk` lists ties may depend on it.
        top = logits.topk(min(MAX_LOGPROBS, logits.shape[1]) if any(alternatives) else 0)
        parts = [self._device.download(p) for p in (own, top.indices, top.values - normalizers)]

        def read() -> list[TokenLogprobs]:
            rows = zip(*(part.tolist() for part in parts), alternatives, strict=True)
            return [
                TokenLogprobs(logprob, tuple(zip(ids[:count], values, strict=False)))
                for logprob, ids, values, count in rows
            ]

        return read


def _is_finite(result: ChunkResult, vocab_size: int) -> bool:
    logprob = result.logprobs.logprob if result.logprobs else 0
    return result.token != vocab_size and math.isfinite(logprob)


def _controls(chunk: Chunk) -> tuple[float, ...]:
    """In the order of `Control`."""
    request = chunk.sequence.request
    params = request.params
    if params.temperature < GREEDY_BELOW_TEMPERATURE:
        return 0, 0, 1, 0, 0
    draw = uniform(request.seed, request.choice, chunk.stop)
    return params.temperature, max(params.top_k, 0), params.top_p, params.min_p, draw
