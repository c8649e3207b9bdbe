"""Drafts with a small model, whose KV lives in blocks with the same ids as the target's.

Each of its slots carries a mark: a hash of the tokens up to there. A slot is valid for whoever
finds their own hash in it. So cache hits serve this model too, and nothing has to tell it of
evictions, transfers or rejected tokens. A collision could only spoil a draft.
"""

import logging
import math
from array import array
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from warmkv.engine.engine import DeviceLostError, StepRunner
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.request import TokenLimits
from warmkv.engine.scheduler.sequence import Chunk, Sequence
from warmkv.engine.speculation.acceptance import Guess, Kind
from warmkv.engine.speculation.budget import Budget, StepCosts
from warmkv.engine.speculation.draft import MAX_DRAFT_TOKENS, Draft

logger = logging.getLogger(__name__)

# By the small model's own probability of the token that it drew.
_PROBABILITIES = (0.25, 0.5, 0.8)
KINDS = [Kind("model", prior) for prior in (0.35, 0.55, 0.75, 0.95)]
# Catching up on a prompt may take this share of the time that the rest of its answer would.
CATCH_UP_SHARE = 0.3
LIKELY_ANSWER_TOKENS = 256  # or as many again as it has, where max_tokens allows that


class _Work(NamedTuple):
    """Positions from `start` on, which the small model is to compute."""

    draft: Draft
    start: int
    slots: NDArray[np.intp]
    marks: NDArray[np.uint64]


class ModelSource:
    """`runner` samples as the target's does, with the same random numbers, and scores each draw."""

    def __init__(
        self,
        kv: KVCacheManager,
        runner: StepRunner,
        limits: TokenLimits,
        costs: StepCosts,
        max_step_tokens: int,
    ) -> None:
        self._runner, self._limits, self._costs = runner, limits, costs
        self._block_size, self._is_caching = kv.block_size, kv.caching
        self._max_step_tokens = max_step_tokens
        self._marks = np.zeros(kv.num_tokens, np.uint64)  # by slot
        self._factors = np.random.default_rng(0).integers(
            2**64, size=limits.max_model_len, dtype=np.uint64
        )

    def propose(self, drafts: list[Draft], budget: Budget) -> None:
        gains = {draft: _gain(draft, budget) for draft in drafts if self._can_read(draft)}
        wanting = [draft for draft, gain in gains.items() if gain > 0]
        seconds = self._costs.seconds(len(wanting), sum(draft.stop for draft in wanting))
        if sum(map(gains.__getitem__, wanting)) > seconds * budget.tokens_per_s:
            budget.drafting_s += seconds
            if plan := self._plan(wanting, budget.costs):
                self._run(plan)

    def finish(self, sequence: Sequence) -> None:
        pass

    def _can_read(self, draft: Draft) -> bool:
        """The two models may pad their vocabularies differently."""
        sequence, limits = draft.sequence, self._limits
        named = (*draft.tokens, *sequence.stop_tokens, *sequence.request.params.logit_bias)
        highest = max((np.frombuffer(sequence.tokens, np.intc).max(), *named))
        return bool(highest < limits.vocab_size and draft.stop < limits.max_model_len)

    def _plan(self, drafts: list[Draft], target: StepCosts) -> list[_Work]:
        """Those that lack least come first, as far as one step reaches."""
        plan: dict[int, _Work] = {}  # by first slot: of those that share a prefix, one computes it
        room = self._max_step_tokens
        for work in sorted(map(self._lacking, drafts), key=lambda work: len(work.slots)):
            draft, tokens = work.draft, len(work.slots)
            likely = max(LIKELY_ANSWER_TOKENS, draft.stop - len(draft.sequence.request.prompt))
            answer_s = min(likely, draft.sequence.max_length - draft.stop) * target.weights_s
            pays = tokens * self._costs.row_s < CATCH_UP_SHARE * answer_s
            # A prompt is caught up on only for a draft's first token, and so once in a step.
            is_due = not draft.taken or tokens <= 1 + MAX_DRAFT_TOKENS
            if room and pays and is_due and work.slots[0] not in plan:
                plan[work.slots[0]] = _Work(draft, work.start, work.slots[:room], work.marks[:room])
                room -= min(room, tokens)
        return list(plan.values())

    def _lacking(self, draft: Draft) -> _Work:
        """All from the first invalid slot on, and at least the last token, for its logits."""
        request, size = draft.sequence.request, self._block_size
        tokens = np.array(draft.sequence.tokens + array("i", draft.tokens), np.uint64)
        scope = request.namespace if self._is_caching else request.id
        seed = np.uint64(xxh3_64_intdigest(scope.encode(errors="surrogatepass")))
        marks = np.cumsum((tokens + 1) * self._factors[: len(tokens)]) + seed
        slots = np.array(draft.chunk.lease.block_ids, np.intp)[:, None] * size + np.arange(size)
        slots = slots.reshape(-1)[: len(tokens)]
        start = int(np.append(self._marks[slots[:-1]] == marks[:-1], False).argmin())
        return _Work(draft, start, slots[start:], marks[start:])

    def _run(self, plan: list[_Work]) -> None:
        chunks = []
        for draft, start, slots, _ in plan:
            self._marks[slots], stop = 0, start + len(slots)
            lease, samples = draft.chunk.lease, stop == draft.stop
            chunks.append(Chunk(draft.sequence, lease, start, stop, samples, draft.tokens))
        try:
            results = self._runner.launch(chunks)()
        except DeviceLostError:
            raise
        except Exception:
            logger.exception("A step of the draft model failed. Its requests go on without it.")
            return
        for (draft, _, slots, marks), result in zip(plan, results, strict=True):
            if result.fault:
                continue
            self._marks[slots] = marks
            if result.token is not None and result.logprobs:
                level = bisect_right(_PROBABILITIES, math.exp(result.logprobs.logprob))
                draft.consider([Guess(result.token, KINDS[level])])


def _gain(draft: Draft, budget: Budget) -> float:
    """The tokens that a guess of the model would add to the draft's offer, less its row's price."""
    chance = draft.chance * draft.acceptance.chance(*KINDS)
    return chance - max(draft.offer_chance, budget.price(draft.stop))
