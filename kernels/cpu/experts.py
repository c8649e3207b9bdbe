"""A mixture of experts: routing, sorting rows by expert, and adding up their results.

Each of a token's choices becomes a row. A row's result does not depend on the rows beside it, and
a token's results add in a fixed order, so the batch changes nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from warmkv.kernels.cpu.memory import Arena, Workspace, round_up
from warmkv.kernels.cpu.native import Pointer, as_int32, inline
from warmkv.kernels.cpu.panels import Addend, Groups
from warmkv.kernels.cpu.program import Call, Kernel
from warmkv.kernels.cpu.rowwise import times_element
from warmkv.kernels.cpu.storage import lane, load_up_to, store_up_to
from warmkv.kernels.cpu.target import LANES, TILE_ROWS
from warmkv.kernels.cpu.vector import exp, fma, splat, sum_lanes
from warmkv.kernels.interface import Routing

P = TypeVar("P", bound=tuple[Any, ...])

_BLOCK_ROWS = 8 * TILE_ROWS
_NO_LOGIT = -1e30


class Multiplication(Protocol):
    def __call__(
        self, out: Tensor, x: Tensor, groups: Groups | None = None, addend: Addend | None = None
    ) -> list[Call]: ...


class Choices(NamedTuple):
    logits: Pointer  # [tokens, experts]
    chosen: Pointer  # [tokens, top_k], best first
    weights: Pointer
    places: Pointer  # each choice's row
    groups: Groups
    tokens: int
    experts: int
    top_k: int
    renormalizes: int
    scales: Pointer


class Move(NamedTuple):
    choices: Choices
    by_token: Pointer
    by_row: Pointer
    width: int


def stack(packed: Iterable[P], count: int, arena: Arena) -> P:
    """Panels of one format, whose tensors each gain a first dimension."""
    fields: list[Any] = []
    for index, panels in enumerate(packed):
        fields = fields or [
            arena.take((count, *it.shape), it.dtype) if _has_data(it) else it for it in panels
        ]
        for whole, part in zip(fields, panels, strict=True):
            if _has_data(part):
                whole[index].view(torch.uint8).copy_(part.view(torch.uint8))
    return type(panels)(*fields)


def _has_data(field: Any) -> bool:
    return isinstance(field, Tensor) and field.numel() > 0


@dataclass(frozen=True)
class CpuExperts:
    router: Multiplication
    gate_up: Multiplication
    down: Multiplication
    experts: int
    inner_size: int
    routing: Routing
    scales: Tensor | None
    workspace: Workspace
    submit: Callable[..., None]
    tensors: list[Tensor]

    def multiply(self, out: Tensor, x: Tensor, routed: Tensor | None = None) -> None:
        (tokens, width), (top_k, renormalizes) = x.shape, self.routing
        rows, block_rows = tokens * top_k, min(_BLOCK_ROWS, round_up(tokens, TILE_ROWS))
        # An expert has at most one row for each token, and one block that is not full.
        most_blocks = min(rows, self.experts + (rows // block_rows if tokens > block_rows else 0))
        logits, wide, inner, weights, *indices = self.workspace.cut(
            *((tokens, self.experts), (rows, width), (rows, self.inner_size)),
            *((rows,), (rows,), (rows,), (rows,), (1 + 3 * most_blocks,)),
        )
        chosen, places, row_experts, blocks = (it.view(torch.int32) for it in indices)
        groups = Groups(blocks, row_experts, most_blocks, block_rows)
        sizes = tokens, self.experts, top_k, int(renormalizes)
        choices = Choices(logits, chosen, weights, places, groups, *sizes, self.scales)
        self.submit(
            *self.router(logits, x if routed is None else routed),
            _route.call(choices, tokens, self.experts),
            _sort.call(choices, 1, self.experts),
            _scatter.call(Move(choices, x, wide, width), tokens),
            *self.gate_up(inner, wide, groups),
            *self.down(wide, inner, groups),
            _combine.call(Move(choices, out, wide, width), tokens),
        )


@inline
def _best_untaken(logits: Pointer, is_taken: Pointer, experts: int) -> int:
    """One of them even if they are NaN."""
    best = -1
    for expert in range(experts):
        if not is_taken[expert] and (best < 0 or logits[expert] > logits[best]):
            best = expert
    return best


@Kernel
def _route(arguments: Any, token: int, previous_task: int, scratch: Pointer) -> None:
    c: Choices = arguments[0]
    logits, is_taken = c.logits + token * c.experts, as_int32(scratch)
    chosen, weights = c.chosen + token * c.top_k, c.weights + token * c.top_k
    for expert in range(c.experts):
        is_taken[expert] = 0
    total = 0.0
    for rank in range(c.top_k):
        chosen[rank] = _best_untaken(logits, is_taken, c.experts)
        is_taken[chosen[rank]] = 1
        weights[rank] = lane(exp(splat(logits[chosen[rank]] - logits[chosen[0]])), 0)
        total += weights[rank]
    if not c.renormalizes:
        totals = splat(0.0)
        for i in range(0, c.experts, LANES):
            totals += exp(load_up_to(logits + i, c.experts - i, _NO_LOGIT) - logits[chosen[0]])
        total = sum_lanes(totals)
    for rank in range(c.top_k):
        weights[rank] = times_element(weights[rank] / total, c.scales, chosen[rank])


@Kernel
def _sort(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    """A counting sort."""
    c: Choices = arguments[0]
    counts, blocks, block_rows = as_int32(scratch), c.groups.blocks, c.groups.block_rows
    for expert in range(c.experts):
        counts[expert] = 0
    for choice in range(c.tokens * c.top_k):
        counts[c.chosen[choice]] += 1
    first = count = 0
    for expert in range(c.experts):
        stop = first + counts[expert]
        for row in range(first, stop, block_rows):
            entry = blocks + (1 + 3 * count)
            entry[0], entry[1], entry[2] = expert, row, min(block_rows, stop - row)
            count += 1
        counts[expert], first = first, stop  # from here on, its next free row
    blocks[0] = count
    for choice in range(c.tokens * c.top_k):
        expert = c.chosen[choice]
        c.places[choice], c.groups.row_experts[counts[expert]] = counts[expert], expert
        counts[expert] += 1


@Kernel
def _scatter(arguments: Any, token: int, previous_task: int, scratch: Pointer) -> None:
    m: Move = arguments[0]
    source, top_k = m.by_token + token * m.width, m.choices.top_k
    for choice in range(token * top_k, (token + 1) * top_k):
        row = m.by_row + m.choices.places[choice] * m.width
        for i in range(0, m.width, LANES):
            store_up_to(row + i, load_up_to(source + i, m.width - i, 0.0), m.width - i)


@Kernel
def _combine(arguments: Any, token: int, previous_task: int, scratch: Pointer) -> None:
    m: Move = arguments[0]
    c = m.choices
    for i in range(0, m.width, LANES):
        total = splat(0.0)
        for choice in range(token * c.top_k, (token + 1) * c.top_k):
            result = load_up_to(m.by_row + (c.places[choice] * m.width + i), m.width - i, 0.0)
            total = fma(result, c.weights[choice], total)
        store_up_to(m.by_token + (token * m.width + i), total, m.width - i)
