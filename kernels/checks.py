"""What the start-up checks of every device share.

A case builds the same seeded input for whichever kernels it is given, and returns their outputs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmkv.kernels.adapters import (
    NO_SLOT,
    PANEL,
    AdapterBatch,
    AdapterPool,
    Factors,
    LowRank,
    fill_blocks,
    most_blocks,
    panels,
)
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.interface import (
    Activation,
    Batch,
    Gate,
    Heads,
    Kernels,
    KVBlocks,
    Norm,
    Projection,
    RecurrentWeights,
    Rotation,
    Routing,
    Scoring,
    StateSlots,
)
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import Quantized, Weight, WeightFormat

Case = Callable[[Kernels], list[Tensor]]

OUTPUTS, INPUTS = 160, 640
WINDOW = 70
ADAPTER_RANKS = ((19, 3, 16), (8, 0, 1))  # for each slot, of each module
# For each step of a sequence: its certain tokens, its drafts, and how many of those are right.
Chunks = Sequence[tuple[int, int, int]]
WHOLE, SPECULATED = [(16, 0, 0)], [(1, 0, 0), (2, 10, 9), (1, 2, 0), (1, 1, 1), (1, 0, 0)]


@dataclass(frozen=True)
class Shapes:
    """What a model's kernels are compiled for, apart from its weights' formats."""

    hidden: int
    heads: Heads
    block_size: int
    windowed: bool = False
    qk_norm: bool = False
    rotated: int | None = None  # elements of a head; None: all
    soft_caps: bool = False
    sinks: bool = False
    branch_norms: bool = False
    activation: Activation = Activation.SILU
    routing: Routing = Routing(2)  # noqa: RUF009
    has_adapters: bool = False
    full_heads: Heads | None = None  # of the layers without a window, where those have their own
    value_norm: bool = False
    shares_kv: bool = False
    gated: bool = False  # gates come before the queries, in the same rows
    recurrence: Recurrence | None = None
    # A router with an input of its own, a scale for each expert, and a gain on the residual.
    scales: bool = False

    def by_heads(self) -> list["Shapes"]:
        """One for each shape of attention."""
        if self.full_heads is None:
            return [self]
        return [self, replace(self, heads=self.full_heads, windowed=False)]

    def as_projected(self, qkv: Tensor) -> Tensor:
        gates = self.heads.query * self.heads.size * self.gated
        return torch.cat([qkv.new_full((len(qkv), gates), torch.nan), qkv], dim=1)[:, gates:]

    def scoring(self, kernels: Kernels) -> Scoring:
        sinks = 3 * random_rows(kernels, 5, 1, self.heads.query)[0].float() if self.sinks else None
        return Scoring(0.9 / self.heads.size**0.5, 3.0 if self.soft_caps else None, sinks)

    def rotation(self, kernels: Kernels, positions: int) -> Rotation:
        size = self.heads.size
        table = 0.7 * random_rows(
            kernels, 3, positions, size if self.rotated is None else self.rotated
        )
        norms = [
            random_norm(kernels, seed, size) for seed in range((2 + self.value_norm) * self.qk_norm)
        ]
        return Rotation(table.float(), *norms)


def first_fault(
    kernels: Kernels, cases: Iterable[tuple[str, Case]], agrees: Callable[[Tensor, Tensor], bool]
) -> str | None:
    """A sentence on the first of some named cases that is wrong or cannot run."""
    reference = ReferenceKernels(dtype=kernels.dtype)
    for name, case in cases:
        try:
            outputs = [output.cpu() for output in case(kernels)]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"The {name} kernel failed to run: {type(error).__name__}: {error}"
        if not all(map(agrees, outputs, case(reference))):
            return f"The {name} kernel disagrees with the reference."
    return None


def find_in_recurrence(
    kernels: Kernels, shape: Recurrence, agrees: Callable[[Tensor, Tensor], bool]
) -> str | None:
    """Like `first_fault`. A recurrence must also be exact, on every device and in every mode."""
    case: Any = cache(partial(recurrence_case, shape=shape, chunks=SPECULATED))
    if fault := first_fault(kernels, [("recurrence", case), ("gate", gating_case)], agrees):
        return fault
    [whole] = recurrence_case(kernels, shape, WHOLE, has_company=False)
    return None if torch.equal(whole, *case(kernels)) else "The recurrence kernel is not exact."


def is_close(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    """`tolerance` is relative to the length of each row."""
    if not wanted.is_floating_point():
        return torch.equal(got, wanted)
    if not torch.equal(got.isnan(), wanted.isnan()):
        return False
    got, wanted = got.double().nan_to_num(), wanted.double().nan_to_num()
    return bool(((got - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)).all())


def matmul_case(
    kernels: Kernels, form: WeightFormat, tokens: int, outputs: int = OUTPUTS, inputs: int = INPUTS
) -> list[Tensor]:
    bias = random_rows(kernels, 1, 1, outputs)[0].cpu() if form.has_bias else None
    linear = kernels.linear(random_weight(form, outputs, inputs, kernels.dtype), bias)
    x = random_rows(kernels, 2, tokens, inputs)
    results = [x.new_zeros(tokens, outputs, dtype=dtype) for dtype in (x.dtype, torch.float32)]
    for out in results:
        linear.multiply(out, x)
    return results


def lookup_case(kernels: Kernels, form: WeightFormat, inputs: int = INPUTS) -> list[Tensor]:
    linear = kernels.linear(random_weight(form, OUTPUTS, inputs, kernels.dtype))
    out = random_rows(kernels, 1, 3, inputs)
    linear.lookup(out, indices(kernels, [OUTPUTS - 1, 0, 7]))
    return [out]


def gate_case(
    kernels: Kernels,
    form: WeightFormat,
    outputs: int = OUTPUTS,
    activation: Activation = Activation.SILU,
) -> list[Tensor]:
    weight = random_weight(form, 2 * outputs, INPUTS, kernels.dtype)
    out = random_rows(kernels, 1, 3, outputs)
    kernels.gated_linear(weight, None, activation).multiply(
        out, 4 * random_rows(kernels, 2, 3, INPUTS)
    )
    return [out]


def adapter_case(
    kernels: Kernels,
    form: WeightFormat,
    tokens: int,
    widths: tuple[int, ...] = (96, 32, 32),
    inputs: int = INPUTS,
    activation: Activation | None = None,
) -> list[Tensor]:
    """Tokens take turns: the first slot, the base model, the second slot, and the first again."""
    (dtype, block_tokens), device = kernels.adapter_format, kernels.device
    count, max_rank = len(ADAPTER_RANKS), max(map(max, ADAPTER_RANKS))
    size = max_rank * sum(panels(inputs) + panels(width) for width in widths)
    pool = AdapterPool(
        torch.full((count, size, PANEL), torch.nan, dtype=dtype, device=device),
        torch.zeros(count, 1 + len(widths), 2, dtype=torch.int32, device=device),
        max_rank,
    )

    def factors(seed: int, rank: int, width: int) -> Factors:
        a = random_rows(kernels, seed, rank, inputs) / inputs**0.5
        b = random_rows(kernels, seed + 1, rank, width).T / rank**0.5
        return Factors(*(it.float().cpu().numpy() for it in (a, b)))

    for slot, ranks in enumerate(ADAPTER_RANKS):
        modules = enumerate(zip(ranks, widths, strict=False), start=10 * (1 + slot))
        pool.write(slot, [None, *(factors(seed, *it) if it[0] else None for seed, it in modules)])
    slots = np.resize(np.array([0, NO_SLOT, 1, 0], np.int32), tokens)
    blocks = np.empty((most_blocks(tokens, count, block_tokens), 1 + block_tokens), np.int32)
    fill_blocks(blocks, slots)
    batch = AdapterBatch(pool, *(torch.from_numpy(it).to(device) for it in (slots, blocks)))

    weight = random_weight(form, sum(widths), inputs, kernels.dtype)
    linear = (
        kernels.gated_linear(weight, None, activation) if activation else kernels.linear(weight)
    )
    x = random_rows(kernels, 2, tokens, inputs)
    out = x.new_zeros(tokens, widths[0] if activation else sum(widths))
    linear.multiply(out, x, LowRank(batch, 1, widths))
    return [out]


def experts_case(
    kernels: Kernels,
    form: WeightFormat,
    shapes: Shapes,
    tokens: int,
    width: int = 160,
    inner: int = 96,
) -> list[Tensor]:
    """With two more experts than a token takes. The router ties the last with the first."""
    count = shapes.routing.top_k + 2

    def projections(outputs: int, inputs: int) -> Iterator[Projection]:
        for seed, bias in enumerate(random_rows(kernels, 1, count, outputs).cpu()):
            weight = random_weight(form, outputs, inputs, kernels.dtype, seed)
            yield weight, bias if form.has_bias else None

    router = random_rows(kernels, 0, count, width).cpu() / 16
    router[-1] = router[0]
    gate_ups, downs = projections(2 * inner, width), projections(width, inner)
    scales = routed = None
    if shapes.scales:
        scales, routed = (
            random_norm(kernels, 0, count).weight,
            random_rows(kernels, 3, tokens, width),
        )
    experts = kernels.experts(
        (router, None), gate_ups, downs, shapes.routing, shapes.activation, scales
    )
    x = random_rows(kernels, 2, tokens, width)
    experts.multiply(x, x, routed)
    return [x]


def gating_case(kernels: Kernels, width: int = 1100) -> list[Tensor]:
    """Each kind, on some columns of wider rows, and then one gate for a whole row."""
    x, gates = (3 * random_rows(kernels, 0, 3, 2 * width)).chunk(2, dim=1)
    calls = [*((gates, kind, 0.7) for kind in Gate), (gates[:, :1], Gate.SIGMOID, 1.0)]
    outputs = [x.new_zeros(3, width) for _ in calls]
    for out, arguments in zip(outputs, calls, strict=True):
        kernels.gate(out, x, *arguments)
    return outputs


def recurrence_case(
    kernels: Kernels, shape: Recurrence, chunks: Chunks, *, has_company: bool = True
) -> list[Tensor]:
    """The outputs of one sequence's right tokens, whose inputs do not depend on `chunks`.

    All slots begin as NaN. Its company is an empty run, and another sequence that decodes.
    """
    heads, width = (
        shape.value_heads,
        shape.channels + shape.value_heads * (1 + (shape.rule == "delta")),
    )
    vectors = random_rows(kernels, 0, shape.taps + 1, shape.channels).float() / 2
    step_bias, rates, skips = random_rows(kernels, 1, 3, heads).float()
    weights = RecurrentWeights(
        shape, vectors[:-1], vectors[-1].clone(), 3 * step_bias, -(rates - 3).exp(), skips.clone()
    )
    layouts = kernels.state_shapes(shape, max(drafts for _, drafts, _ in chunks))
    state = StateSlots(*(torch.full((3, *it), torch.nan, device=kernels.device) for it in layouts))
    inputs = random_rows(kernels, 2, sum(certain + right for certain, _, right in chunks), width)
    outputs, start, replayed = [], 0, 0
    for step, (certain, drafts, right) in enumerate(chunks):
        rows = random_rows(kernels, 3 + step, 1 + certain + drafts, width)
        rows[1 : 1 + certain + right] = inputs[start : start + certain + right]
        runs = [[1, 1, replayed, certain, drafts], *[[0] * 5, [2, 0, 0, 1, 0]] * has_company]
        positions = indices(kernels, [step, *range(start, start + certain + drafts)])
        table = torch.tensor(runs, dtype=torch.int32, device=kernels.device)
        batch = Batch(positions, positions, positions, positions, table, len(rows), runs=table)
        out = rows.new_zeros(len(rows), shape.values)
        kernels.recur(
            out, rows[:, : shape.channels], rows[:, shape.channels :], weights, state, batch
        )
        outputs.append(out[1 : 1 + certain + right])
        start, replayed = start + certain + right, right
    return [torch.cat(outputs)]


def cache_case(
    kernels: Kernels,
    shapes: Shapes,
    kv_dtype: torch.dtype,
    *,
    context: int,
    steps: Iterable[int],
    is_8_bit: bool,
) -> list[Tensor]:
    """Store a prompt, then attend with so many of its last tokens in each of `steps`.

    For an 8-bit cache, keys and values are such that it holds them without loss.
    """
    heads, count = shapes.heads, -(-context // shapes.block_size)
    dtype = kernels.dtype if isinstance(kernels, ReferenceKernels) else kv_dtype
    layouts = kernels.block_shapes(heads, shapes.block_size, dtype)
    keys, values = (torch.empty(count, *it, dtype=dtype, device=kernels.device) for it in layouts)
    blocks = KVBlocks(keys, values, shapes.block_size)

    def last(tokens: int) -> Batch:
        zeros = indices(kernels, [0] * tokens)
        positions = indices(kernels, list(range(context - tokens, context)))
        table = indices(kernels, list(reversed(range(count))))[None]
        batch = Batch(zeros, positions, zeros, indices(kernels, [0, tokens]), table, tokens)
        return planned(kernels, shapes, batch)

    qkv = random_rows(kernels, 0, context, (heads.query + 2 * heads.kv) * heads.size)
    if is_8_bit:
        shapes, by_head = replace(shapes, rotated=0, qk_norm=False), qkv.view(-1, heads.size)
        units = torch.exp2(-5 - (by_head[:, :1] > 0).to(qkv.dtype))
        by_head.mul_(40).round_().clamp_(-127, 127)[:, 1] = 127
        by_head *= units
    qkv, rotation = shapes.as_projected(qkv), shapes.rotation(kernels, context)
    kernels.rotate_and_store(qkv, heads, rotation, blocks, last(context))
    outputs = []
    for window in (None, WINDOW) if shapes.windowed else (None,):
        for tokens in steps:
            outputs.append(out := qkv.new_zeros(tokens, heads.query * heads.size))
            kernels.attend(
                out, qkv[-tokens:], heads, blocks, last(tokens), window, shapes.scoring(kernels)
            )
    if shapes.shares_kv:  # a later layer, with queries only
        queries, out = (random_rows(kernels, 4, 2, heads.query * heads.size) for _ in range(2))
        kernels.rotate_and_store(queries, heads, rotation, blocks, last(2))
        kernels.attend(out, queries, heads, blocks, last(2), None, shapes.scoring(kernels))
        outputs.append(out)
    return outputs


def planned(
    kernels: Kernels,
    shapes: Shapes,
    batch: Batch,
    window: int | None = None,
    *,
    divides: bool = True,
) -> Batch:
    if not (planner := kernels.attention_planner(shapes.heads, shapes.block_size, window)):
        return batch
    layout = (it.cpu().numpy() for it in (batch.positions, batch.query_starts, batch.block_table))
    plan = torch.from_numpy(planner.plan(*layout, divides=divides))
    return replace(batch, attention_plan=plan.to(kernels.device))


def random_weight(
    form: WeightFormat, outputs: int, inputs: int, dtype: torch.dtype, seed: int = 0
) -> Weight:
    generator = torch.Generator().manual_seed(seed)
    if form.scale_dtype is None:
        weight = torch.randn(outputs, inputs, generator=generator).div(inputs**0.5).to(dtype)
        return weight.to(form.dense_dtype or dtype)
    groups = -(-inputs // form.group_size)
    codes, zeros = (
        torch.randint(2**form.bits, (outputs, width), generator=generator, dtype=torch.uint8)
        for width in (inputs, groups)
    )
    if form.encoding == "e4m3":
        values = 90 * torch.randn(outputs, inputs, generator=generator)
        codes = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (1 + torch.rand(outputs, groups, generator=generator)) / 2**form.bits / inputs**0.5
    return Quantized(
        codes,
        scales.to(form.scale_dtype),
        zeros if form.encoding == "int" else None,
        form.bits,
        form.group_size,
        form.allows_int8_inputs,
        form.encoding,
        torch.randperm(inputs, generator=generator).int() if form.is_reordered else None,
    )


def random_norm(kernels: Kernels, seed: int, size: int) -> Norm:
    return Norm(1 + 0.3 * random_rows(kernels, 10 + seed, 1, size)[0].float(), 1e-2)


def random_rows(kernels: Kernels, seed: int, rows: int, columns: int) -> Tensor:
    """Drawn row by row, so that the first rows are the same however many follow."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.stack([torch.randn(columns, generator=generator) for _ in range(rows)])
    return drawn.to(kernels.device, kernels.dtype)


def indices(kernels: Kernels, values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)
