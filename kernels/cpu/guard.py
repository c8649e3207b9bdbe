"""Compares the integer kernels with the reference, on the CPU that will run them.

Their instructions differ from one CPU to the next, and no test machine has them all.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warmkv.kernels.checks import (
    Case,
    Shapes,
    adapter_case,
    cache_case,
    experts_case,
    first_fault,
    gate_case,
    is_close,
    lookup_case,
    matmul_case,
)
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.integer.blocks import INT8_PAIRS
from warmkv.kernels.cpu.spans import SPAN
from warmkv.kernels.cpu.target import TILE_HEIGHTS, TILE_ROWS
from warmkv.kernels.weights import WeightFormat

# Each is about four times the error of right kernels. One wrong input in a row gives 0.04.
_TOLERANCES = {16: 0.002, 8: 0.02}  # by the bits of activations
_ROWS = (1, 2, *(TILE_ROWS + height for height in TILE_HEIGHTS))  # on one thread, every tile
_INPUTS = 608  # with a short last chunk
_CONTEXT = SPAN + 45


def find_fault(
    loaded: CpuKernels, shapes: Shapes, kv_dtype: torch.dtype, *, even_in_float32: bool = False
) -> str | None:
    """A sentence on the first kernel that is wrong, inexact or cannot run, if there is one."""
    if loaded.arithmetic is Arithmetic.FLOAT32 and not even_in_float32:
        return None
    kernels = CpuKernels(1, loaded.arithmetic)  # its weights' memory goes with it
    faults = [_find_in_linear(kernels, form, shapes) for form in loaded.formats]
    faults += [_find_in_experts(kernels, form, shapes) for form in loaded.expert_formats]
    if shapes.has_adapters:
        faults += [_find_in_adapters(kernels, form, shapes) for form in loaded.formats]
    kernels = CpuKernels(max(2, shapes.heads.kv // 4))  # so that a token's spans are shared out
    faults += [_find_in_attention(kernels, it, kv_dtype) for it in shapes.by_heads()]
    return next(filter(None, faults), None)


def _agreement(
    kernels: CpuKernels, form: WeightFormat, matmuls: int = 1
) -> Callable[[Tensor, Tensor], bool]:
    bits = 8 if form.allows_int8_inputs and kernels.arithmetic is Arithmetic.INT8 else 16
    return partial(is_close, tolerance=matmuls * _TOLERANCES[bits])


def _find_in_linear(kernels: CpuKernels, form: WeightFormat, shapes: Shapes) -> str | None:
    weights = f"{form.bits}-bit" if form.scale_dtype else "dense"
    name, matmul = f"{weights} matmul", partial(matmul_case, form=form, inputs=_INPUTS)
    cases: list[tuple[str, Case]] = [(name, partial(matmul, tokens=rows)) for rows in _ROWS]
    cases.append(("activation", partial(gate_case, form=form, activation=shapes.activation)))
    if not (form.allows_int8_inputs or form.is_reordered):  # as no embedding is
        cases.append((f"{weights} embedding", partial(lookup_case, form=form)))
    if fault := first_fault(kernels, cases, _agreement(kernels, form)):
        return fault
    alone, among = (matmul(kernels, tokens=rows)[0] for rows in (1, TILE_ROWS))
    return None if torch.equal(alone[0], among[0]) else f"The {name} kernel is not exact."


def _find_in_experts(kernels: CpuKernels, form: WeightFormat, shapes: Shapes) -> str | None:
    alone, among = (partial(experts_case, form=form, shapes=shapes, tokens=it) for it in (1, 19))
    if fault := first_fault(kernels, [("experts", among)], _agreement(kernels, form, matmuls=2)):
        return fault
    is_exact = torch.equal(alone(kernels)[0][0], among(kernels)[0][0])
    return None if is_exact else "The experts kernel is not exact."


def _find_in_adapters(kernels: CpuKernels, form: WeightFormat, shapes: Shapes) -> str | None:
    case = partial(adapter_case, form=form, inputs=_INPUTS)
    gated = partial(case, tokens=3, widths=(80, 80), activation=shapes.activation)
    # Half of the tokens have the first adapter, so these reach every tile.
    cases: list[Case] = [gated, *(partial(case, tokens=2 * rows) for rows in _ROWS)]
    agrees = _agreement(kernels, form, matmuls=2)
    if fault := first_fault(kernels, [("adapter", it) for it in cases], agrees):
        return fault
    alone, among = (case(kernels, tokens=rows)[0] for rows in (1, 2 * TILE_ROWS))
    return None if torch.equal(alone[0], among[0]) else "The adapter kernel is not exact."


def _find_in_attention(kernels: CpuKernels, shapes: Shapes, kv_dtype: torch.dtype) -> str | None:
    case = partial(cache_case, shapes=shapes, kv_dtype=kv_dtype, is_8_bit=kv_dtype == INT8_PAIRS)
    case = partial(case, context=_CONTEXT, steps=(2 * TILE_ROWS + 1, 1, 7))
    agrees = partial(is_close, tolerance=_TOLERANCES[16])
    if fault := first_fault(kernels, [("attention", case)], agrees):
        return fault
    among, alone, *_ = case(kernels)
    return None if torch.equal(alone[-1], among[-1]) else "The attention kernel is not exact."
