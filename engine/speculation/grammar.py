"""Drafts the tokens about which a grammar leaves no choice."""

from warmkv.engine.scheduler.sequence import Sequence
from warmkv.engine.speculation.acceptance import Guess, Kind
from warmkv.engine.speculation.budget import Budget
from warmkv.engine.speculation.draft import Draft

FORCED = Kind("grammar", 1.0)


class GrammarSource:
    def propose(self, drafts: list[Draft], budget: Budget) -> None:
        for draft in drafts:
            if (allowed := draft.allowed_tokens()) > 0 and allowed.bit_count() == 1:
                draft.consider([Guess(allowed.bit_length() - 1, FORCED)])

    def finish(self, sequence: Sequence) -> None:
        pass
