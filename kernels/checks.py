"""What the start-up checks of every device share.

A case builds the same seeded input for whichever kernels it is given, and returns their outputs.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warmkv.kernels.interface import (
    Activation,
    Batch,
    Heads,
    Kernels,
    KVBlocks,
    Norm,
    Projection,
    Rotation,
    Routing,
    Scoring,
)
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import Quantized, Weight, WeightFormat

Case = Callable[[Kernels], list[Tensor]]

OUTPUTS, INPUTS = 160, 640
WINDOW = 70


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

    def scoring(self, kernels: Kernels) -> Scoring:
        sinks = 3 * random_rows(kernels, 5, 1, self.heads.query)[0].float() if self.sinks else None
        return Scoring(0.9 / self.heads.size**0.5, 3.0 if self.soft_caps else None, sinks)

    def rotation(self, kernels: Kernels, positions: int) -> Rotation:
        size = self.heads.size
        table = 0.7 * random_rows(
            kernels, 3, positions, size if self.rotated is None else self.rotated
        )
        norms = [random_norm(kernels, seed, size) for seed in range(2 * self.qk_norm)]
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
    experts = kernels.experts((router, None), gate_ups, downs, shapes.routing, shapes.activation)
    x = random_rows(kernels, 2, tokens, width)
    experts.multiply(x, x)
    return [x]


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
    kernels.rotate_and_store(qkv, heads, shapes.rotation(kernels, context), blocks, last(context))
    outputs = []
    for window in (None, WINDOW) if shapes.windowed else (None,):
        for tokens in steps:
            outputs.append(out := qkv.new_zeros(tokens, heads.query * heads.size))
            kernels.attend(
                out, qkv[-tokens:], heads, blocks, last(tokens), window, shapes.scoring(kernels)
            )
    return outputs


def planned(kernels: Kernels, shapes: Shapes, batch: Batch, *, divides: bool = True) -> Batch:
    if not (planner := kernels.attention_planner(shapes.heads, shapes.block_size)):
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
