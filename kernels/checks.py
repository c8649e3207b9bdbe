"""What the start-up checks of every device share.

A case builds the same seeded input for whichever kernels it is given, and returns their outputs.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from warmkv.kernels.interface import Heads, Kernels
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import Quantized, Weight, WeightFormat

Case = Callable[[Kernels], list[Tensor]]

OUTPUTS, INPUTS = 160, 640


@dataclass(frozen=True)
class Shapes:
    """What a model's kernels are compiled for, apart from its weights' formats."""

    hidden: int
    heads: Heads
    block_size: int
    windowed: bool = False
    qk_norm: bool = False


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


def gate_case(kernels: Kernels, form: WeightFormat, outputs: int = OUTPUTS) -> list[Tensor]:
    linear = kernels.gated_linear(random_weight(form, 2 * outputs, INPUTS, kernels.dtype))
    out = random_rows(kernels, 1, 3, outputs)
    linear.multiply(out, random_rows(kernels, 2, 3, INPUTS))
    return [out]


def random_weight(form: WeightFormat, outputs: int, inputs: int, dtype: torch.dtype) -> Weight:
    generator = torch.Generator().manual_seed(0)
    if form.scale_dtype is None:
        weight = torch.randn(outputs, inputs, generator=generator).div(inputs**0.5).to(dtype)
        return weight.to(form.dense_dtype or dtype)
    groups = -(-inputs // form.group_size)
    codes, zeros = (
        torch.randint(2**form.bits, (outputs, width), generator=generator, dtype=torch.uint8)
        for width in (inputs, groups)
    )
    scales = (1 + torch.rand(outputs, groups, generator=generator)) / 2**form.bits / inputs**0.5
    scales = scales.to(form.scale_dtype)
    return Quantized(codes, scales, zeros, form.bits, form.group_size, form.allows_int8_inputs)


def random_rows(kernels: Kernels, seed: int, rows: int, columns: int) -> Tensor:
    """Drawn row by row, so that the first rows are the same however many follow."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.stack([torch.randn(columns, generator=generator) for _ in range(rows)])
    return drawn.to(kernels.device, kernels.dtype)


def indices(kernels: Kernels, values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)
