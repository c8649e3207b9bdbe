"""Compares the integer kernels with the reference, on the CPU that will run them.

Their instructions differ from one CPU to the next, and no test machine has them all.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from warmkv.kernels.checks import (
    Case,
    Shapes,
    first_fault,
    gate_case,
    indices,
    is_close,
    lookup_case,
    product_case,
    random_rows,
)
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.spans import SPAN
from warmkv.kernels.cpu.target import TILE_ROWS
from warmkv.kernels.interface import Batch, Kernels, Norm, Pages, Rotation

# About four times the error of right kernels, and far under that of one wrong input in a row.
_TOLERANCES = {Arithmetic.INT16: 0.002, Arithmetic.INT8: 0.02}
_CONTEXT = SPAN + 45


def find_fault(loaded: CpuKernels, shapes: Shapes, kv_dtype: torch.dtype) -> str | None:
    """A sentence on the first kernel that is wrong or cannot run, if there is one."""
    if loaded.arithmetic is Arithmetic.FLOAT32:
        return None
    kernels = CpuKernels(2, loaded.arithmetic)  # its weights' memory goes with it
    agrees = partial(is_close, tolerance=_TOLERANCES[loaded.arithmetic])
    return first_fault(kernels, _cases(loaded, shapes, kv_dtype), agrees)


def _cases(loaded: CpuKernels, shapes: Shapes, kv_dtype: torch.dtype) -> Iterator[tuple[str, Case]]:
    for form in loaded.formats:
        for tokens in (1, 2, 3, 7, 8, TILE_ROWS + 1):  # every height of tile
            yield f"{form.bits}-bit matrix product", partial(product_case, form=form, tokens=tokens)
        yield f"{form.bits}-bit embedding", partial(lookup_case, form=form)
        yield "SiLU-multiply", partial(gate_case, form=form)
    yield "attention", partial(_attention_case, shapes=shapes, kv_dtype=kv_dtype)


def _attention_case(kernels: Kernels, shapes: Shapes, kv_dtype: torch.dtype) -> list[Tensor]:
    """A prompt's last tokens together, and its very last alone."""
    heads, count = shapes.heads, -(-_CONTEXT // shapes.page_size)
    dtype = kv_dtype if isinstance(kernels, CpuKernels) else torch.float32
    layouts = kernels.page_shapes(heads, shapes.page_size, dtype)
    keys, values = (torch.empty(count, *shape, dtype=dtype) for shape in layouts)
    pages = Pages(keys, values, shapes.page_size)

    def last(tokens: int) -> Batch:
        zeros = indices(kernels, [0] * tokens)
        positions = indices(kernels, list(range(_CONTEXT - tokens, _CONTEXT)))
        table = indices(kernels, list(reversed(range(count))))[None]
        return Batch(zeros, positions, zeros, indices(kernels, [0, tokens]), table, tokens)

    qkv = random_rows(kernels, 0, _CONTEXT, (heads.query + 2 * heads.kv) * heads.size)
    norms = [Norm(torch.ones(heads.size), 1e-2)] * (2 * shapes.qk_norm)
    rotation = Rotation(random_rows(kernels, 1, _CONTEXT, heads.size) * 0.7, *norms)
    kernels.rotate_and_store(qkv, heads, rotation, pages, last(_CONTEXT))
    outputs = [torch.zeros(tokens, heads.query * heads.size) for tokens in (2 * TILE_ROWS + 1, 1)]
    for out in outputs:
        kernels.attend(out, qkv[-len(out) :], heads, pages, last(len(out)), None)
    return outputs
