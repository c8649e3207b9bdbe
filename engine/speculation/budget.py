"""What a longer step costs, and so which draft tokens pay."""

import math
from typing import NamedTuple

LEAST_CHANCE = 0.1  # under this, no row pays for its work on the host


class StepCosts(NamedTuple):
    """A model's decode step. A few rows wait for the weights; many, for the arithmetic."""

    weights_s: float
    row_s: float
    doubling_context: float = math.inf  # at which attention costs a row as much as the weights do

    def seconds(self, rows: float) -> float:
        """`rows` is a sum of `weight`s."""
        return math.hypot(self.weights_s, self.row_s * rows)

    def weight(self, context: int) -> float:
        return 1 + context / self.doubling_context


class Budget:
    """One step's expected tokens and seconds. Work pays if it raises their ratio."""

    def __init__(self, costs: StepCosts, contexts: list[int], most_rows: int) -> None:
        self.costs = costs
        self.spare_rows = most_rows - len(contexts)
        self._tokens = float(len(contexts))
        self._rows = sum(map(costs.weight, contexts))
        self._drafting_s = 0.0
        self._plain_rate = self.tokens_per_s

    @property
    def tokens_per_s(self) -> float:
        return self._tokens / (self.costs.seconds(self._rows) + self._drafting_s)

    @property
    def speed_up(self) -> float:
        """Of the step itself. What drafting took is spent either way."""
        return self._tokens / self.costs.seconds(self._rows) / self._plain_rate

    def price(self, context: int) -> float:
        """The chance from which one more row pays."""
        if self.spare_rows <= 0:
            return math.inf
        costs, rows = self.costs, self._rows
        row_s = costs.seconds(rows + costs.weight(context)) - costs.seconds(rows)
        return max(row_s * self.tokens_per_s, LEAST_CHANCE)

    def add_row(self, context: int, chance: float) -> None:
        self.spare_rows -= 1
        self._rows += self.costs.weight(context)
        self._tokens += chance

    def spend(self, seconds: float) -> None:
        """Count time that drafting takes before the step."""
        self._drafting_s += seconds
