"""Speculators whose choices depend on no clock, and a source of drafts that knows the answers."""

from warmkv.engine.speculation.acceptance import Guess, Kind
from warmkv.engine.speculation.budget import StepCosts
from warmkv.engine.speculation.speculator import DraftSpeculator

FREE_ROWS = StepCosts(weights_s=1, row_s=0)
FREE_STEPS = StepCosts(weights_s=1e-9, row_s=0)  # for a draft model that always pays


def speculate(engine, *sources, costs=FREE_ROWS):
    """Give `engine` these sources, whatever it had."""
    scheduler = engine.scheduler
    scheduler.speculator = DraftSpeculator(
        engine.kv,
        sources,
        costs,
        vocab_size=scheduler.limits.vocab_size,
        max_rows=min(engine.runner.max_rows, scheduler.max_step_tokens),
        overlaps=engine.runner.overlaps,
    )
    return engine


def drafted(plans):
    return [chunk for plan in plans for chunk in plan if chunk.draft]


def accepted(plans):
    return [chunk for chunk in drafted(plans) if chunk.is_accepted]


class Oracle:
    """Offers the next token of `answers`, by request id, after `spoil` has had its way with it.

    It goes on past a wrong token, and never loses the speculator's trust.
    """

    def __init__(self, answers, spoil=lambda token, index: token):
        self.answers, self.spoil = answers, spoil
        self._kinds = 0

    def propose(self, drafts, budget):
        for draft in drafts:
            request = draft.sequence.request
            index, answer = draft.stop - len(request.prompt), self.answers.get(request.id, ())
            token = self.spoil(answer[index] if index < len(answer) else 1, index)
            if token is not None:
                self._kinds += 1
                draft.consider([Guess(token, Kind("lookup", 1 - self._kinds * 1e-12))])

    def finish(self, sequence):
        pass
