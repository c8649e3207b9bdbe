"""Runs a step plan on a device.

`launch` only queues work and reads nothing back. The function that it returns waits once, for the
whole step, and then reads the results. On a CPU the work is simply done by then.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, product

import numpy as np
import torch
from torch import Tensor

from warmkv.engine.engine import DeviceLostError, PendingResults
from warmkv.engine.models.decoder import Decoder
from warmkv.engine.scheduler.sequence import Chunk, ChunkResult
from warmkv.engine.worker.devices import Device
from warmkv.engine.worker.inputs import StepInputs
from warmkv.engine.worker.kv_cache import KVCache
from warmkv.engine.worker.logit_rules import LogitRules
from warmkv.engine.worker.sampler import NOT_FINITE, PendingScores, Sampler
from warmkv.engine.worker.states import RecurrentStates
from warmkv.kernels.adapters import AdapterPool

KEPT_MIXED_STEPS = 32  # shapes recur: a whole budget of prefill, or the last block of a prompt


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        cache: KVCache,
        device: Device,
        max_rows: int,
        max_length: int,
        *,
        scores_all: bool = False,
        adapters: AdapterPool | None = None,
        states: RecurrentStates | None = None,
    ) -> None:
        """A step has at most `max_rows` chunks. `scores_all` gives every draw its logprob."""
        self.max_rows, self.max_length = max_rows, max_length
        self.decoder = decoder
        self.cache, self.states = cache, states
        slots = states.layers if states else {}
        self._layers = layers = [slots.get(index, it) for index, it in enumerate(cache.layers)]
        self.has_adapters = adapters is not None
        self.overlaps = device.overlaps
        self._kernels = kernels = decoder.kernels
        self._device = device
        max_tokens, block_size = len(decoder.hidden), cache.format.block_size
        self._decode_sizes = device.decode_sizes(max_rows)
        self._mixed_sizes = device.mixed_sizes(max_tokens)
        self._inputs = StepInputs(
            device,
            [kernels.attention_planner(heads, block_size, it) for heads, it in cache.format.kinds],
            max_tokens=max_tokens,
            max_sequences=max([max_rows, *self._mixed_sizes]),
            max_blocks=-(-max_length // block_size),
            spare_blocks=[cache.spare_block, *cache.spare_windows],
            max_runs=max_rows if states else 0,
            adapters=adapters,
        )
        self._logits = torch.empty(
            max_rows, decoder.spec.vocab_size, dtype=torch.float32, device=kernels.device
        )
        rules = LogitRules(device, max_rows, min(decoder.spec.vocab_size, max_length))
        self._sampler = Sampler(kernels, device, rules, max_rows, scores_all)
        self._sampled_rows: dict[str, int] = {}  # by request id, in the step last launched
        # Recorded, by tokens and by whether any has an adapter: the base model pays for none.
        self._decode_steps: dict[tuple[int, bool], Callable[[], None]] = {}
        self._mixed_steps: dict[tuple[int, bool], Callable[[], None]] = {}
        inputs = self._inputs

        # Nothing that is kept may refer to the runner, or only the collector could free the pool.
        @lru_cache(KEPT_MIXED_STEPS)
        def mixed_step(
            tokens: int, chunks: int, longest: int, is_adapted: bool, kv_only: bool
        ) -> Callable[[], None]:
            batch = inputs.batch(tokens, chunks, longest, is_adapted)
            return kernels.prepare(partial(decoder.forward, batch, layers, kv_only=kv_only))

        self._unrecorded_step = mixed_step

    def record_steps(self) -> None:
        """Record every size now, for a device where that is too slow to do at first use."""
        # The smaller fit in the largest's temporaries.
        kinds = (True, False) if self.has_adapters else (False,)
        for size, is_adapted in product(reversed(self._mixed_sizes), kinds):
            self._inputs.load([], size)
            # These are bounds: the attention plan has the facts.
            batch = self._inputs.batch(size, size, size, is_adapted)
            forward = partial(self.decoder.forward, batch, self._layers)
            self._mixed_steps[size, is_adapted] = self._kernels.record(forward)
        for size, is_adapted in product(reversed(self._decode_sizes), kinds):
            self._inputs.load([], size)
            self._decode_step(size, is_adapted)

    def run_unrecorded(self, plan: list[Chunk]) -> None:
        """A step's kernels, called one by one so that they can be timed, and its tokens' logits."""
        self._inputs.load(plan)
        lengths = [chunk.stop - chunk.start for chunk in plan]
        is_adapted = self._inputs.is_adapted(plan)
        self._unrecorded_step(sum(lengths), len(plan), max(lengths), is_adapted, False)()
        self._project(self.decoder.hidden[: min(sum(lengths), len(self._logits))])

    def launch(self, plan: list[Chunk]) -> PendingResults:
        only_decodes = all(chunk.is_decode for chunk in plan)
        try:
            read = self._decode(plan) if only_decodes else self._run_mixed(plan)
            fence = self._device.fence()
        except RuntimeError:
            # Triton and cuBLAS report a lost device like any other error. A lost one cannot wait.
            _expect_device(lambda: self._device.fence()())
            raise

        def wait() -> list[ChunkResult]:
            _expect_device(fence)
            return read()

        return wait

    def _decode(self, plan: list[Chunk]) -> PendingResults:
        size = self._decode_sizes[bisect_left(self._decode_sizes, len(plan))]
        self._load(plan, size - len(plan))
        self._decode_step(size, self._inputs.is_adapted(plan))()
        return self._sampler.sample(self._logits[: len(plan)], plan, self._inputs.token_ids)

    def _decode_step(self, size: int, is_adapted: bool) -> Callable[[], None]:
        if (size, is_adapted) not in self._decode_steps:
            decoder, layers, logits = self.decoder, self._layers, self._logits[:size]
            batch = self._inputs.batch(size, size, 1, is_adapted)

            def step() -> None:
                decoder.forward(batch, layers)
                decoder.project(logits, decoder.hidden[:size])

            self._decode_steps[size, is_adapted] = self._kernels.record(step)
        return self._decode_steps[size, is_adapted]

    def _run_mixed(self, plan: list[Chunk]) -> PendingResults:
        lengths = [chunk.stop - chunk.start for chunk in plan]
        ends, is_adapted = list(accumulate(lengths)), self._inputs.is_adapted(plan)
        if size := min((it for it, _ in self._mixed_steps if it >= ends[-1]), default=0):
            self._load(plan, size - ends[-1])
            self._mixed_steps[size, is_adapted]()
        else:
            self._load(plan, 0)
            reads = any(it.samples or it.sequence.prompt_logprobs is not None for it in plan)
            self._unrecorded_step(ends[-1], len(plan), max(lengths), is_adapted, not reads)()

        hidden = self.decoder.hidden
        drawn: PendingResults = list
        if sampling := [index for index, chunk in enumerate(plan) if chunk.samples]:
            last_rows = self._upload([ends[index] - 1 for index in sampling])
            logits = self._project(hidden.index_select(0, last_rows))
            last_tokens = self._inputs.token_ids.index_select(0, last_rows)
            drawn = self._sampler.sample(logits, [plan[index] for index in sampling], last_tokens)
        scored = {
            index: self._score_prompt(chunk, hidden[ends[index] - lengths[index] : ends[index]])
            for index, chunk in enumerate(plan)
            if chunk.sequence.prompt_logprobs is not None
        }

        def read() -> list[ChunkResult]:
            results = [ChunkResult() for _ in lengths]
            for index, result in zip(sampling, drawn(), strict=True):
                results[index] = result
            for index, pieces in scored.items():
                scores = [score for piece in pieces for score in piece()]
                is_finite = all(math.isfinite(entry.logprob) for entry in scores)
                result = results[index] if is_finite else NOT_FINITE
                results[index] = replace(result, prompt_logprobs=scores)
            return results

        return read

    def _load(self, plan: list[Chunk], padding: int) -> None:
        self._inputs.load(plan, padding)
        if self.overlaps:
            self._feed_sampled_tokens(plan)
            sampling = (chunk.sequence.request.id for chunk in plan if chunk.samples)
            self._sampled_rows = {request_id: row for row, request_id in enumerate(sampling)}

    def _feed_sampled_tokens(self, plan: list[Chunk]) -> None:
        """Give chunks that were planned ahead their input, which the host does not have yet."""
        ends = accumulate(chunk.stop - chunk.start for chunk in plan)
        moves = [
            (self._sampled_rows[chunk.sequence.request.id], end - 1)
            for chunk, end in zip(plan, ends, strict=True)
            if chunk.start == len(chunk.sequence.tokens) and not chunk.draft
        ]
        if moves:
            rows, places = self._device.upload(np.array(moves, np.int64).T)
            tokens = self._sampler.tokens.index_select(0, rows)
            # A failed row holds no token. What is computed from this stand-in is dropped.
            tokens.clamp_(max=self.decoder.spec.vocab_size - 1)
            self._inputs.token_ids.index_copy_(0, places, tokens)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[PendingScores]:
        request, most_rows = chunk.sequence.request, len(self._logits)
        following = request.prompt[chunk.start + 1 : chunk.stop + 1].tolist()
        pieces = []
        for first in range(0, len(following), most_rows):
            tokens = self._upload(following[first : first + most_rows])
            logits = self._project(hidden[first : first + len(tokens)])
            alternatives = [request.params.prompt_logprobs or 0] * len(tokens)
            pieces.append(self._sampler.score(logits, tokens, alternatives))
        return pieces

    def _project(self, hidden: Tensor) -> Tensor:
        logits = self._logits[: len(hidden)]
        self.decoder.project(logits, hidden)
        return logits

    def _upload(self, indices: list[int]) -> Tensor:
        return self._device.upload(np.array(indices, np.int64))


def _expect_device(wait: Callable[[], None]) -> None:
    try:
        wait()
    except RuntimeError as error:
        raise DeviceLostError(str(error)) from error
