"""Compares the integer kernels with the reference, on the CPU that will run them.

Their instructions differ from one CPU to the next, and no test machine has them all.
"""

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
    matmul_case,
    random_rows,
)
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.spans import SPAN
from warmkv.kernels.cpu.target import TILE_HEIGHTS, TILE_ROWS
from warmkv.kernels.interface import Batch, Kernels, KVBlocks, Norm, Rotation
from warmkv.kernels.weights import WeightFormat

# Each is about four times the error of right kernels. One wrong input in a row gives 0.04.
_TOLERANCES = {16: 0.002, 8: 0.02}  # by the bits of activations
_ROWS = (1, 2, *(TILE_ROWS + height for height in TILE_HEIGHTS))  # on one thread, every tile
_INPUTS = 608  # with a short last chunk
_CONTEXT = SPAN + 45
_WINDOW = 70


def find_fault(loaded: CpuKernels, shapes: Shapes, kv_dtype: torch.dtype) -> str | None:
    """A sentence on the first kernel that is wrong, inexact or cannot run, if there is one."""
    if loaded.arithmetic is Arithmetic.FLOAT32:
        return None
    kernels = CpuKernels(1, loaded.arithmetic)  # its weights' memory goes with it
    faults = [_find_in_linear(kernels, form) for form in loaded.formats]
    kernels = CpuKernels(max(2, shapes.heads.kv // 4))  # so that a token's spans are shared out
    return next(filter(None, faults), None) or _find_in_attention(kernels, shapes, kv_dtype)


def _find_in_linear(kernels: CpuKernels, form: WeightFormat) -> str | None:
    weights = f"{form.bits}-bit" if form.scale_dtype else "dense"
    name, matmul = f"{weights} matmul", partial(matmul_case, form=form, inputs=_INPUTS)
    cases: list[tuple[str, Case]] = [(name, partial(matmul, tokens=rows)) for rows in _ROWS]
    cases.append(("SiLU-multiply", partial(gate_case, form=form)))
    if not form.allows_int8_inputs:  # as no embedding does
        cases.append((f"{weights} embedding", partial(lookup_case, form=form)))
    bits = 8 if form.allows_int8_inputs and kernels.arithmetic is Arithmetic.INT8 else 16
    if fault := first_fault(kernels, cases, partial(is_close, tolerance=_TOLERANCES[bits])):
        return fault
    alone, among = (matmul(kernels, tokens=rows)[0] for rows in (1, TILE_ROWS))
    return None if torch.equal(alone[0], among[0]) else f"The {name} kernel is not exact."


def _find_in_attention(kernels: CpuKernels, shapes: Shapes, kv_dtype: torch.dtype) -> str | None:
    case = partial(_attention_case, shapes=shapes, kv_dtype=kv_dtype)
    agrees = partial(is_close, tolerance=_TOLERANCES[16])
    if fault := first_fault(kernels, [("attention", case)], agrees):
        return fault
    among, alone, *_ = case(kernels)
    return None if torch.equal(alone[-1], among[-1]) else "The attention kernel is not exact."


def _attention_case(kernels: Kernels, shapes: Shapes, kv_dtype: torch.dtype) -> list[Tensor]:
    """A prompt's last tokens together, and its very last alone."""
    heads, count = shapes.heads, -(-_CONTEXT // shapes.block_size)
    dtype = kv_dtype if isinstance(kernels, CpuKernels) else torch.float32
    layouts = kernels.block_shapes(heads, shapes.block_size, dtype)
    keys, values = (torch.empty(count, *shape, dtype=dtype) for shape in layouts)
    blocks = KVBlocks(keys, values, shapes.block_size)

    def last(tokens: int) -> Batch:
        zeros = indices(kernels, [0] * tokens)
        positions = indices(kernels, list(range(_CONTEXT - tokens, _CONTEXT)))
        table = indices(kernels, list(reversed(range(count))))[None]
        return Batch(zeros, positions, zeros, indices(kernels, [0, tokens]), table, tokens)

    qkv = random_rows(kernels, 0, _CONTEXT, (heads.query + 2 * heads.kv) * heads.size)
    norms = [Norm(qkv.new_ones(heads.size), 1e-2)] * (2 * shapes.qk_norm)
    rotation = Rotation(random_rows(kernels, 1, _CONTEXT, heads.size) * 0.7, *norms)
    kernels.rotate_and_store(qkv, heads, rotation, blocks, last(_CONTEXT))
    outputs = []
    for window in (None, _WINDOW) if shapes.windowed else (None,):
        for tokens in (2 * TILE_ROWS + 1, 1, 7):
            outputs.append(out := qkv.new_zeros(tokens, heads.query * heads.size))
            kernels.attend(out, qkv[-tokens:], heads, blocks, last(tokens), window)
    return outputs
