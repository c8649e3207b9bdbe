"""What the penalties need to know of a sequence, kept up at a cost of one token a step."""

from array import array
from collections import Counter

from warmkv.engine.scheduler.sequence import Sequence


class History:
    """As in vLLM: repetition counts the prompt too, presence and frequency only the output."""

    def __init__(self, sequence: Sequence) -> None:
        self._tokens = sequence.tokens  # they only ever grow
        self._counted = len(sequence.request.prompt)
        self._seen = set(sequence.request.prompt)
        self.distinct = array("i", self._seen)  # the set again, in an order that only grows
        self.generated: Counter[int] = Counter()

    def catch_up(self) -> None:
        for token in self._tokens[self._counted :]:
            self.generated[token] += 1
            if token not in self._seen:
                self._seen.add(token)
                self.distinct.append(token)
        self._counted = len(self._tokens)
