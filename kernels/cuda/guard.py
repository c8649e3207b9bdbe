"""Compares the chosen kernels with the reference on random input, on the GPU that will run them.

Between them the cases reach every tile shape, so they also have Triton compile before users come.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, product

import torch
from torch import Tensor

from warmkv.kernels.checks import (
    INPUTS,
    WINDOW,
    Case,
    Shapes,
    adapter_case,
    cache_case,
    experts_case,
    find_in_recurrence,
    first_fault,
    gate_case,
    gating_case,
    indices,
    is_close,
    lookup_case,
    matmul_case,
    planned,
    random_norm,
    random_rows,
)
from warmkv.kernels.cuda import tuning
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Batch, Branch, Kernels, KVBlocks

Spans = list[tuple[int, int]]  # for each sequence of a step, the positions that it computes

ROUNDINGS_ALLOWED = 4  # in a row as a whole; a right kernel stays under one
VOCAB = 9008
LONG_ROW = 1152  # inputs, enough for a sum in parts
SHARED_KEYS = 272
MIXED = [(299, 300), (0, 3), (62, 66), (5, 45)]
SHARING = [MIXED[0], *((n, n + 1) for n in range(290, 299)), (7, 8)]
SAMPLING_CONTROLS = [
    [0, 0, 1, 0, 0],
    [1, 0, 1, 0, 0.3],
    [2, 9, 0.8, 0, 0.7],
    [2, 0, 1, 0.1, 0.9],
    [1, 0, 0.9, 0, 0.6],
]


def find_fault(
    kernels: CudaKernels, shapes: Shapes, kv_dtype: torch.dtype | None = None
) -> str | None:
    """A sentence on the first kernel that is wrong or cannot run, if there is one."""
    is_right = partial(agrees, dtype=kernels.dtype)
    if fault := first_fault(kernels, cases(kernels, shapes, kv_dtype), is_right):
        return fault
    if shapes.recurrence and (fault := find_in_recurrence(kernels, shapes.recurrence, is_right)):
        return fault
    return _find_inexact(kernels, shapes) if kernels.exact else None


def agrees(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    return is_close(got, wanted, max(ROUNDINGS_ALLOWED * torch.finfo(dtype).eps, 1e-5))


def cases(
    kernels: CudaKernels, shapes: Shapes, kv_dtype: torch.dtype | None = None
) -> Iterator[tuple[str, Case]]:
    yield "residual and RMSNorm", partial(norm_case, shapes=shapes)
    for its in shapes.by_heads():
        yield "rotation and cache write", partial(rotation_case, shapes=its, spans=MIXED)
    for index in range(tuning.MOST_SHAPES):
        for name, case in _tuned_cases(kernels, shapes):
            yield name, partial(_with_shape, case, kernels.tuner, index)
    for its in shapes.by_heads():
        case = partial(cache_case, shapes=its, context=70, steps=(1, 70))
        if kv_dtype == torch.int8:
            yield "8-bit KV", partial(case, kv_dtype=torch.int8, is_8_bit=True)
        elif shapes.shares_kv:
            yield "shared KV", partial(case, kv_dtype=kernels.dtype, is_8_bit=False)
    if shapes.gated or shapes.scales:
        yield "gate", gating_case
    for form in list(kernels.expert_formats):
        for tokens in (1, 60, 390):
            yield "experts", partial(experts_case, form=form, shapes=shapes, tokens=tokens)
    if shapes.soft_caps:
        yield "soft cap", soft_cap_case
    for form in list(kernels.formats):
        if not form.is_reordered:
            yield f"{form.bits}-bit embedding", partial(lookup_case, form=form)
        yield "activation", partial(gate_case, form=form, activation=shapes.activation)
        if shapes.has_adapters:
            yield "adapter", partial(adapter_case, form=form, tokens=40, inputs=LONG_ROW)
            gated = partial(adapter_case, form=form, tokens=3, widths=(272, 272))
            yield "adapter", partial(gated, activation=shapes.activation)
    yield "sampling", sampling_case
    yield "log-sum-exp", normalizer_case


def _tuned_cases(kernels: CudaKernels, shapes: Shapes) -> Iterator[tuple[str, Case]]:
    for its, (spans, shared) in product(shapes.by_heads(), [(MIXED, 0), (SHARING, SHARED_KEYS)]):
        for window in (None, WINDOW) if its.windowed else (None,):
            case = partial(attention_case, shapes=its, spans=spans, window=window, shared=shared)
            yield f"{kernels.attention.name} attention", case
    for form in list(kernels.formats):
        for tokens, inputs in (3, INPUTS), (3, LONG_ROW), (40, LONG_ROW), (130, LONG_ROW):
            case = partial(matmul_case, form=form, tokens=tokens, inputs=inputs)
            yield f"{form.bits}-bit matmul", case


def _with_shape(case: Case, tuner: tuning.Tuner, index: int, kernels: Kernels) -> list[Tensor]:
    with tuner.trying(index):
        return case(kernels)


def _find_inexact(kernels: CudaKernels, shapes: Shapes) -> str | None:
    """Look for a token whose bits alone differ from those in a large step, in any tile shape."""
    pairs: list[tuple[str, Callable[[], list[Tensor]], Callable[[], list[Tensor]]]] = [
        ("Triton attention", partial(step, MIXED[:1]), among)
        for step in (partial(attention_case, kernels, it) for it in shapes.by_heads())
        for among in (
            partial(step, MIXED, divides=False),
            partial(step, SHARING, None, SHARED_KEYS),
        )
    ]
    for form in list(kernels.formats):
        alone, among = (partial(matmul_case, kernels, form, n, inputs=LONG_ROW) for n in (1, 130))
        pairs.append((f"{form.bits}-bit matmul", alone, among))
        if shapes.has_adapters:
            alone, among = (partial(adapter_case, kernels, form, n) for n in (1, 130))
            pairs.append(("adapter", alone, among))
    for form in list(kernels.expert_formats):
        alone, among = (partial(experts_case, kernels, form, shapes, n) for n in (1, 130))
        pairs.append(("experts", alone, among))
    for name, first, second in pairs:
        wanted = first()[0][0]
        for index in range(tuning.MOST_SHAPES):
            with kernels.tuner.trying(index):
                if not torch.equal(second()[0][0], wanted):
                    return f"The {name} kernel is not exact."
    return None


def norm_case(kernels: Kernels, shapes: Shapes) -> list[Tensor]:
    first, residual, delta = (random_rows(kernels, seed, 3, shapes.hidden) for seed in range(3))
    norm, other = (random_norm(kernels, seed, shapes.hidden) for seed in range(2))
    kernels.add_norm(first, residual, None, norm)
    kernels.add_norm(delta, residual, delta, norm, Branch(0.7))
    if shapes.branch_norms:
        gain = random_norm(kernels, 3, 1).weight if shapes.scales else None
        kernels.add_norm(delta, residual, delta, None, Branch(1, other, gain))
        kernels.normalize(first[:, 16:], random_norm(kernels, 2, shapes.hidden - 16))
    return [first, residual, delta]


def soft_cap_case(kernels: Kernels) -> list[Tensor]:
    logits = 20 * random_rows(kernels, 0, 3, VOCAB).float()
    kernels.soft_cap(logits, 30)
    return [logits]


def rotation_case(kernels: Kernels, shapes: Shapes, spans: Spans) -> list[Tensor]:
    qkv, blocks, batch = random_step(kernels, shapes, spans)
    rotation = shapes.rotation(kernels, max(stop for _, stop in spans))
    kernels.rotate_and_store(qkv, shapes.heads, rotation, blocks, batch)
    return [qkv[:, : shapes.heads.query * shapes.heads.size], blocks.keys, blocks.values]


def attention_case(
    kernels: Kernels,
    shapes: Shapes,
    spans: Spans,
    window: int | None = None,
    shared: int = 0,
    *,
    divides: bool = True,
) -> list[Tensor]:
    qkv, blocks, batch = random_step(kernels, shapes, spans, shared)
    if window and not shared:  # the blocks before it are no longer the sequence's
        for row, (start, _) in enumerate(spans):
            batch.block_table[row, : max(start + 1 - window, 0) // shapes.block_size] = 0
    batch = planned(kernels, shapes, batch, window, divides=divides)
    out = qkv.new_zeros(len(qkv), shapes.heads.query * shapes.heads.size)
    kernels.attend(out, qkv, shapes.heads, blocks, batch, window, shapes.scoring(kernels))
    return [out]


def sampling_case(kernels: Kernels) -> list[Tensor]:
    controls = torch.tensor(SAMPLING_CONTROLS, dtype=torch.float32, device=kernels.device)
    tokens = indices(kernels, [-1] * len(controls))
    kernels.sample(tokens, 6 * random_rows(kernels, 0, len(controls), VOCAB).float(), controls)
    return [tokens]


def normalizer_case(kernels: Kernels) -> list[Tensor]:
    logits = random_rows(kernels, 0, 3, VOCAB).float()
    out = logits.new_zeros(3)
    kernels.log_sum_exp(out, logits)
    return [out]


def random_step(
    kernels: Kernels, shapes: Shapes, spans: Spans, shared: int = 0
) -> tuple[Tensor, KVBlocks, Batch]:
    """Sequences on shuffled blocks, with NaN in every slot and table entry that is not theirs.

    The first sequence's numbers do not depend on the others. Those that reach past `shared` keys
    have its blocks for them.
    """
    heads, block_size = shapes.heads, shapes.block_size
    counts = [-(-stop // block_size) for _, stop in spans]
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)) + 1
    table = torch.zeros(len(spans), max(counts) + 1, dtype=torch.int32)
    cache = torch.full((2, len(order) + 1, block_size, heads.kv, heads.size), torch.nan)
    for row, ((_, stop), own) in enumerate(zip(spans, order.split(counts), strict=True)):
        table[row, : len(own)] = own
        slots = torch.arange(stop)
        kv = torch.randn(2, stop, *cache.shape[3:], generator=torch.Generator().manual_seed(row))
        cache[:, own[slots // block_size], slots % block_size] = kv
    sharing, blocks = torch.tensor([start >= shared for start, _ in spans]), shared // block_size
    table[sharing, :blocks] = table[0, :blocks].clone()
    lengths = [stop - start for start, stop in spans]
    batch = Batch(
        token_ids=indices(kernels, [0] * sum(lengths)),
        positions=indices(kernels, [position for span in spans for position in range(*span)]),
        sequence_ids=indices(kernels, [row for row, n in enumerate(lengths) for _ in range(n)]),
        query_starts=indices(kernels, [0, *accumulate(lengths)]),
        block_table=table.to(kernels.device),
        longest_query=max(lengths),
    )
    qkv = 2 * random_rows(kernels, -1, sum(lengths), (heads.query + 2 * heads.kv) * heads.size)
    keys, values = (half.to(kernels.device, kernels.dtype) for half in cache)
    return shapes.as_projected(qkv), KVBlocks(keys, values, block_size), batch
