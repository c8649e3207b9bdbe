"""Adds draft tokens to a step, as far as they pay."""

from collections.abc import Iterable

from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.sequence import Chunk, Sequence
from warmkv.engine.speculation.acceptance import Acceptance
from warmkv.engine.speculation.budget import Budget, StepCosts
from warmkv.engine.speculation.draft import Draft, DraftSource

BEST_CHANCE = 0.9  # where a row costs more than this, the sources are not even asked
LEAST_SPEED_UP = 1.02
LEAST_SPEED_UP_WITHOUT_OVERLAP = 1.2  # a step with drafts leaves a GPU idle while it is planned
SEARCH_S = 1e-4  # roughly what asking the sources about one sequence takes
FRUITLESS_SHARE = 0.02  # of the time, for searches that lead to no draft


class DraftSpeculator:
    """The scheduler's `Speculator`. It has no clock: `costs` were measured at start-up."""

    def __init__(
        self,
        kv: KVCacheManager,
        sources: Iterable[DraftSource],
        costs: StepCosts,
        *,
        vocab_size: int,
        max_rows: int,
        overlaps: bool,
    ) -> None:
        self._kv = kv
        self._sources = list(sources)
        self._costs, self._vocab_size, self._max_rows = costs, vocab_size, max_rows
        self._overlaps = overlaps
        self._resting_s = 0.0  # of steps to let pass before the next search
        self._least_speed_up = LEAST_SPEED_UP_WITHOUT_OVERLAP if overlaps else LEAST_SPEED_UP
        self._latest: dict[Sequence, Draft] = {}

    def extend(self, plan: list[Chunk]) -> list[Chunk]:
        contexts = [chunk.start for chunk in plan]
        budget = Budget(self._costs, contexts, self._max_rows)
        self._resting_s = max(0, self._resting_s - budget.step_s)
        has_room = all(it.is_decode for it in plan) and budget.price(min(contexts)) <= BEST_CHANCE
        if self._resting_s or not has_room:
            return plan
        drafts = [self._begin(chunk) for chunk in plan]
        self._grow(drafts, budget)
        if not (pays := budget.speed_up >= self._least_speed_up):
            # To wait for a draft model is to wait for the step in flight, too.
            fruitless_s = SEARCH_S * len(plan) + self._overlaps * budget.drafting_s
            self._resting_s = fruitless_s / FRUITLESS_SHARE

        extended = []
        for draft in drafts:
            chunk = draft.chunk
            chunk.speculates = pays and bool(draft.taken)
            # A draft for a token that is still being sampled only shows that drafting would pay.
            rows = draft.rows() if chunk.speculates and chunk.start < draft.start else []
            extended += [chunk, *rows]
            self._kv.trim(chunk.lease, -(-extended[-1].stop // self._kv.block_size))
        return extended

    def finish(self, sequence: Sequence) -> None:
        self._latest.pop(sequence, None)
        for source in self._sources:
            source.finish(sequence)

    def _grow(self, drafts: list[Draft], budget: Budget) -> None:
        """One token for each draft in turn, so that the likeliest rows come first."""
        while drafts := [it for it in drafts if it.may_grow and it.chance > budget.price(it.stop)]:
            for source in self._sources:
                source.propose(drafts, budget)
            drafts.sort(key=lambda draft: draft.offer_chance, reverse=True)
            drafts = [draft for draft in drafts if draft.take(budget)]

    def _begin(self, chunk: Chunk) -> Draft:
        tokens, earlier = chunk.sequence.tokens, self._latest.get(chunk.sequence)
        if earlier:
            guesses = (*earlier.taken, *earlier.offer)
            earlier.acceptance.learn(guesses, tokens[earlier.start :], len(tokens))
        acceptance = earlier.acceptance if earlier else Acceptance()
        draft = self._latest[chunk.sequence] = Draft(chunk, acceptance, self._kv, self._vocab_size)
        return draft
