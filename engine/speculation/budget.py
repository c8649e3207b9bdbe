"""What a longer step costs, and so which draft tokens pay."""

import math
from typing import NamedTuple

LEAST_CHANCE = 0.1  # under this, no row pays for its work on the host


class StepCosts(NamedTuple):
    """A model's decode step. A few rows wait for the weights; many, for the arithmetic."""

    weights_s: float
    row_s: float
    context_s: float = 0  # for each token that a row attends to

    def seconds(self, rows: int, context: int) -> float:
        """`context` is summed over the rows."""
        return math.hypot(self.weights_s, self.row_s * rows) + self.context_s * context


class Budget:
    """One step's expected tokens and seconds. Work pays if it raises their ratio."""

    def __init__(self, costs: StepCosts, contexts: list[int], most_rows: int) -> None:
        self.costs = costs
        self.drafting_s = 0.0  # spent before the step, by sources that run a model
        self._most_rows = most_rows
        self._rows, self._context = len(contexts), sum(contexts)
        self._tokens = float(self._rows)
        self._plain_rate = self.tokens_per_s

    @property
    def step_s(self) -> float:
        return self.costs.seconds(self._rows, self._context)

    @property
    def tokens_per_s(self) -> float:
        return self._tokens / (self.step_s + self.drafting_s)

    @property
    def speed_up(self) -> float:
        """Of the step itself. What drafting took is spent either way."""
        return self._tokens / self.step_s / self._plain_rate

    def price(self, context: int) -> float:
        """The chance from which one more row pays."""
        if self._rows >= self._most_rows:
            return math.inf
        row_s = self.costs.seconds(self._rows + 1, self._context + context) - self.step_s
        return max(row_s * self.tokens_per_s, LEAST_CHANCE)

    def add_row(self, context: int, chance: float) -> None:
        self._rows += 1
        self._context += context
        self._tokens += chance
