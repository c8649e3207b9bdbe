"""Runs a step plan on a device."""

import math
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from warmkv.engine.core.engine import PendingResults
from warmkv.engine.core.request import TokenLogprobs
from warmkv.engine.core.sequence import Chunk, ChunkResult
from warmkv.engine.execution.inputs import StepInputs
from warmkv.engine.execution.kv_cache import KVCache
from warmkv.engine.execution.sampler import NOT_FINITE, sample, score
from warmkv.engine.model.decoder import Decoder
from warmkv.kernels.interface import Batch


class Runner:
    overlaps = False

    def __init__(
        self, decoder: Decoder, cache: KVCache, inputs: StepInputs, max_sequences: int
    ) -> None:
        self.decoder = decoder
        self.cache = cache
        self._kernels = decoder.kernels
        self._inputs = inputs
        self._logits = torch.empty(
            max_sequences, decoder.spec.vocab_size, device=self._kernels.device
        )
        self._decode_steps: dict[int, Callable[[], None]] = {}  # recorded, by batch size

    def launch(self, plan: list[Chunk]) -> PendingResults:
        batch = self._inputs.load(plan)
        only_decodes = batch.longest_query == 1 and all(
            chunk.samples and chunk.sequence.prompt_logprobs is None for chunk in plan
        )
        results = self._decode(plan, batch) if only_decodes else self._run_mixed(plan, batch)
        return lambda: results

    def _decode(self, plan: list[Chunk], batch: Batch) -> list[ChunkResult]:
        decoder, logits = self.decoder, self._logits[: len(plan)]

        def step() -> None:
            decoder.forward(batch, self.cache.layers)
            decoder.head.multiply(logits, decoder.hidden[: len(plan)])

        if len(plan) not in self._decode_steps:
            self._decode_steps[len(plan)] = self._kernels.record(step)
        self._decode_steps[len(plan)]()
        return sample(self._kernels, logits, plan)

    def _run_mixed(self, plan: list[Chunk], batch: Batch) -> list[ChunkResult]:
        self._kernels.run(lambda: self.decoder.forward(batch, self.cache.layers))
        hidden = self.decoder.hidden[: len(batch.token_ids)]
        ends = list(accumulate(chunk.stop - chunk.start for chunk in plan))
        results = [ChunkResult() for _ in plan]
        if sampling := [index for index, chunk in enumerate(plan) if chunk.samples]:
            logits = self._project(hidden[[ends[index] - 1 for index in sampling]])
            drawn = sample(self._kernels, logits, [plan[index] for index in sampling])
            for index, result in zip(sampling, drawn, strict=True):
                results[index] = result
        for chunk, end, result in zip(plan, ends, results, strict=True):
            if chunk.sequence.prompt_logprobs is not None:
                rows = hidden[end - (chunk.stop - chunk.start) : end]
                result.prompt_logprobs = self._score_prompt(chunk, rows)
                if not all(math.isfinite(entry.logprob) for entry in result.prompt_logprobs):
                    result.error = NOT_FINITE
        return results

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[TokenLogprobs]:
        request, most_rows = chunk.sequence.request, len(self._logits)
        following = request.prompt[chunk.start + 1 : chunk.stop + 1]
        scores = []
        for first in range(0, len(following), most_rows):
            tokens = torch.tensor(following[first : first + most_rows], device=hidden.device)
            logits = self._project(hidden[first : first + len(tokens)])
            alternatives = [request.params.prompt_logprobs or 0] * len(tokens)
            scores += score(self._kernels, logits, tokens, alternatives)
        return scores

    def _project(self, hidden: Tensor) -> Tensor:
        logits = self._logits[: len(hidden)]
        self.decoder.head.multiply(logits, hidden)
        return logits
