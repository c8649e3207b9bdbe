"""Compares the chosen kernels with the reference on random input, on the card that will run them.

A case builds the same seeded input for whichever kernels it is given, and returns their outputs.
Between them the cases reach every tile shape, so they also have Triton compile before users come.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from warmkv.kernels.cuda import attention
from warmkv.kernels.cuda.backend import CudaKernels, WeightFormat
from warmkv.kernels.interface import Batch, Heads, Kernels, Norm, Pages, Rotation
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import Quantized, Weight

Case = Callable[[Kernels], list[Tensor]]
Spans = list[tuple[int, int]]  # for each sequence of a step, the positions that it computes

ROUNDINGS_ALLOWED = 4  # in a row as a whole; a right kernel stays under one
OUTPUTS, INPUTS, VOCAB = 160, 640, 9008
SAMPLING_CONTROLS = [[0, 0, 1, 0, 0], [1, 0, 1, 0, 0.3], [2, 9, 0.8, 0, 0.7], [2, 0, 1, 0.1, 0.9]]


@dataclass(frozen=True)
class Shapes:
    """What a model's kernels are compiled for, apart from its weights' formats."""

    hidden: int
    heads: Heads
    page_size: int
    windowed: bool = False
    qk_norm: bool = False


def find_fault(kernels: CudaKernels, shapes: Shapes) -> str | None:
    """A sentence on the first kernel that is wrong or cannot run, if there is one."""
    reference = ReferenceKernels(dtype=kernels.dtype)
    for name, case in cases(kernels, shapes):
        try:
            outputs = [output.cpu() for output in case(kernels)]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"The {name} kernel failed to run: {type(error).__name__}: {error}"
        if not all(map(partial(agrees, dtype=kernels.dtype), outputs, case(reference))):
            return f"The {name} kernel disagrees with the reference."
    return _find_inexact(kernels, shapes) if kernels.exact else None


def agrees(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    if not wanted.is_floating_point():
        return torch.equal(got, wanted)
    if not torch.equal(got.isnan(), wanted.isnan()):
        return False
    got, wanted = got.double().nan_to_num(), wanted.double().nan_to_num()
    tolerance = max(ROUNDINGS_ALLOWED * torch.finfo(dtype).eps, 1e-5)
    return bool(((got - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)).all())


def cases(kernels: CudaKernels, shapes: Shapes) -> Iterator[tuple[str, Case]]:
    yield "residual and RMSNorm", partial(norm_case, shapes=shapes)
    mixed, large, decodes = _steps(shapes)
    yield "rotation and cache write", partial(rotation_case, shapes=shapes, spans=mixed)
    for spans in (mixed, large, decodes[:2], decodes):
        for window in (None, 70) if shapes.windowed else (None,):
            case = partial(attention_case, shapes=shapes, spans=spans, window=window)
            yield f"{kernels.attention.name} attention", case
    for form in list(kernels.formats):
        for tokens in (3, 40, 130):
            yield f"{form.bits}-bit matrix product", partial(product_case, form=form, tokens=tokens)
        yield f"{form.bits}-bit embedding", partial(lookup_case, form=form)
        yield "SiLU-multiply", partial(gate_case, form=form)
    yield "sampling", sampling_case
    yield "log-sum-exp", normalizer_case


def _steps(shapes: Shapes) -> tuple[Spans, Spans, Spans]:
    """A small mixed step; and a mixed step and one of decodes, each too large to be split."""
    unsplit = attention.MOST_SPLIT_HEADS // shapes.heads.kv + 1
    mixed = [(299, 300), (0, 3), (62, 66)]
    return mixed, [*mixed, (5, 5 + unsplit)], [mixed[0], *((n, n + 1) for n in range(unsplit))]


def _find_inexact(kernels: CudaKernels, shapes: Shapes) -> str | None:
    """Look for a token whose bits differ between a step of its own and a large one."""
    large = _steps(shapes)[1]
    alone, among = (attention_case(kernels, shapes, spans)[0] for spans in (large[:1], large))
    if not torch.equal(alone[0], among[0]):
        return "The Triton attention kernel is not exact."
    for form in list(kernels.formats):
        alone, among = (product_case(kernels, form, tokens)[0] for tokens in (1, 130))
        if not torch.equal(alone[0], among[0]):
            return f"The {form.bits}-bit matrix product kernel is not exact."
    return None


def norm_case(kernels: Kernels, shapes: Shapes) -> list[Tensor]:
    first, residual, delta = (_random(kernels, seed, 3, shapes.hidden) for seed in range(3))
    norm = Norm(_random(kernels, 3, 1, shapes.hidden)[0], 1e-2)
    kernels.add_norm(first, residual, None, norm)
    kernels.add_norm(delta, residual, delta, norm)
    return [first, residual, delta]


def rotation_case(kernels: Kernels, shapes: Shapes, spans: Spans) -> list[Tensor]:
    qkv, pages, batch = random_step(kernels, shapes, spans)
    size = shapes.heads.size
    table = _random(kernels, 3, max(stop for _, stop in spans), size).float()
    norms = [Norm(weight.clone(), 1e-2) for weight in _random(kernels, 4, 2, size)]
    rotation = Rotation(table, *(norms if shapes.qk_norm else ()))
    kernels.rotate_and_store(qkv, shapes.heads, rotation, pages, batch)
    return [qkv[:, : shapes.heads.query * size], pages.keys, pages.values]


def attention_case(
    kernels: Kernels, shapes: Shapes, spans: Spans, window: int | None = None
) -> list[Tensor]:
    qkv, pages, batch = random_step(kernels, shapes, spans)
    out = qkv.new_zeros(len(qkv), shapes.heads.query * shapes.heads.size)
    kernels.attend(out, qkv, shapes.heads, pages, batch, window)
    return [out]


def product_case(
    kernels: Kernels, form: WeightFormat, tokens: int, outputs: int = OUTPUTS, inputs: int = INPUTS
) -> list[Tensor]:
    bias = _random(kernels, 1, 1, outputs)[0].cpu() if form.has_bias else None
    linear = kernels.linear(random_weight(form, outputs, inputs, kernels.dtype), bias)
    x = _random(kernels, 2, tokens, inputs)
    results = [x.new_zeros(tokens, outputs, dtype=dtype) for dtype in (x.dtype, torch.float32)]
    for out in results:
        linear.multiply(out, x)
    return results


def lookup_case(kernels: Kernels, form: WeightFormat, inputs: int = INPUTS) -> list[Tensor]:
    linear = kernels.linear(random_weight(form, OUTPUTS, inputs, kernels.dtype))
    out = _random(kernels, 1, 3, inputs)
    linear.lookup(out, _indices(kernels, [OUTPUTS - 1, 0, 7]))
    return [out]


def gate_case(kernels: Kernels, form: WeightFormat, outputs: int = OUTPUTS) -> list[Tensor]:
    linear = kernels.gated_linear(random_weight(form, 2 * outputs, INPUTS, kernels.dtype))
    out = _random(kernels, 1, 3, outputs)
    linear.multiply(out, _random(kernels, 2, 3, INPUTS))
    return [out]


def sampling_case(kernels: Kernels) -> list[Tensor]:
    controls = torch.tensor(SAMPLING_CONTROLS, dtype=torch.float32, device=kernels.device)
    tokens = _indices(kernels, [-1] * len(controls))
    kernels.sample(tokens, 6 * _random(kernels, 0, len(controls), VOCAB).float(), controls)
    return [tokens]


def normalizer_case(kernels: Kernels) -> list[Tensor]:
    logits = _random(kernels, 0, 3, VOCAB).float()
    out = logits.new_zeros(3)
    kernels.log_sum_exp(out, logits)
    return [out]


def random_step(kernels: Kernels, shapes: Shapes, spans: Spans) -> tuple[Tensor, Pages, Batch]:
    """Sequences on shuffled pages, with NaN in every slot and table entry that is not theirs.

    The first sequence's numbers do not depend on the others.
    """
    heads, page_size = shapes.heads, shapes.page_size
    counts = [-(-stop // page_size) for _, stop in spans]
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)) + 1
    table = torch.zeros(len(spans), max(counts) + 1, dtype=torch.int32)
    cache = torch.full((2, len(order) + 1, page_size, heads.kv, heads.size), torch.nan)
    for row, ((_, stop), own) in enumerate(zip(spans, order.split(counts), strict=True)):
        table[row, : len(own)] = own
        slots = torch.arange(stop)
        kv = torch.randn(2, stop, *cache.shape[3:], generator=torch.Generator().manual_seed(row))
        cache[:, own[slots // page_size], slots % page_size] = kv
    lengths = [stop - start for start, stop in spans]
    batch = Batch(
        token_ids=_indices(kernels, [0] * sum(lengths)),
        positions=_indices(kernels, [position for span in spans for position in range(*span)]),
        sequence_ids=_indices(kernels, [row for row, n in enumerate(lengths) for _ in range(n)]),
        query_starts=_indices(kernels, [0, *accumulate(lengths)]),
        page_table=table.to(kernels.device),
        longest_query=max(lengths),
    )
    qkv = 2 * _random(kernels, -1, sum(lengths), (heads.query + 2 * heads.kv) * heads.size)
    keys, values = (half.to(kernels.device, kernels.dtype) for half in cache)
    return qkv, Pages(keys, values, page_size), batch


def random_weight(form: WeightFormat, outputs: int, inputs: int, dtype: torch.dtype) -> Weight:
    generator = torch.Generator().manual_seed(0)
    if form.scale_dtype is None:
        return torch.randn(outputs, inputs, generator=generator).div(inputs**0.5).to(dtype)
    groups = -(-inputs // form.group_size)
    codes, zeros = (
        torch.randint(2**form.bits, (outputs, width), generator=generator, dtype=torch.uint8)
        for width in (inputs, groups)
    )
    scales = (1 + torch.rand(outputs, groups, generator=generator)) / 2**form.bits / inputs**0.5
    return Quantized(codes, scales.to(form.scale_dtype), zeros, form.bits, form.group_size)


def _random(kernels: Kernels, seed: int, rows: int, columns: int) -> Tensor:
    """Drawn row by row, so that the first rows are the same however many follow."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.stack([torch.randn(columns, generator=generator) for _ in range(rows)])
    return drawn.to(kernels.device, kernels.dtype)


def _indices(kernels: Kernels, values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)
