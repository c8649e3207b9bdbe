"""How often one request's draft tokens turn out right."""

from collections.abc import Iterable
from typing import NamedTuple

PRIOR_WEIGHT = 3.0  # in observations
# For each token of the answer. As evidence fades, a source that was given up gets another try.
DECAY = 0.98


class Kind(NamedTuple):
    """Guesses of one source that are about equally likely to be right."""

    source: str
    prior: float  # their chance before anything has been measured


class Guess(NamedTuple):
    token: int
    kind: Kind


class Acceptance:
    """A chance here is that of a guess whose predecessors were all right."""

    def __init__(self) -> None:
        self._counts: dict[Kind, tuple[float, float, int]] = {}  # hits, tries, and as of when
        self._position = 0

    def chance(self, *kinds: Kind) -> float:
        """Of a guess that will be of one of these kinds."""
        prior = sum(kind.prior for kind in kinds) / len(kinds)
        hits, tries = map(sum, zip(*map(self._faded, kinds), strict=True))
        return float(hits + prior * PRIOR_WEIGHT) / float(tries + PRIOR_WEIGHT)

    def learn(self, guesses: Iterable[Guess], tokens: Iterable[int], position: int) -> None:
        """Compare guesses, verified or not, with the tokens that came, up to `position`."""
        self._position = position
        for guess, token in zip(guesses, tokens, strict=False):
            hits, tries = self._faded(guess.kind)
            self._counts[guess.kind] = hits + (guess.token == token), tries + 1, position
            if guess.token != token:
                return

    def _faded(self, kind: Kind) -> tuple[float, float]:
        hits, tries, position = self._counts.get(kind, (0, 0, 0))
        weight = DECAY ** (self._position - position)
        return hits * weight, tries * weight
