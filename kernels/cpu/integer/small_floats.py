"""Recodes float weights of 8 and 4 bits, at the same size, so that they unpack to integers.

An e4m3 weight becomes a signed mantissa of five bits above a shift of three. That is exact down to
1/128 of its group's greatest. Smaller ones are rounded as finely as dense weights are.

An e2m1 weight becomes its place among the fifteen numbers of that type, which is exact.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warmkv.kernels.cpu.integer.dense import choose_input_scales
from warmkv.kernels.cpu.program import E4M3

E2M1_ZERO = 7

_TOP_EXPONENT = 11  # a group's greatest weight comes just under 2 to this power
_SLICE_ELEMENTS = 2**20
_E2M1_RANKS = torch.tensor([*range(7, 15), *range(7, -1, -1)], dtype=torch.uint8)


class Recoded(NamedTuple):
    codes: Tensor
    scales: Tensor
    input_scales: Tensor | None = None


def recode_e2m1(codes: Tensor, scales: Tensor) -> Recoded:
    return Recoded(_look_up(_E2M1_RANKS, codes), scales / 2)


def recode_e4m3(codes: Tensor, scales: Tensor, group: int) -> Recoded:
    """`scales` has one for each `group` inputs."""
    (outputs, inputs), width = codes.shape, scales.shape[1] * group
    values = _look_up(torch.arange(256, dtype=torch.uint8).view(E4M3).bfloat16(), codes)
    input_scales, table = choose_input_scales(values), _shifted_codes()
    recoded, scales = torch.empty_like(codes), scales.to(torch.float32, copy=True)
    step = max(1, _SLICE_ELEMENTS // inputs)
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        groups = functional.pad(values[rows] / input_scales, (0, width - inputs)).unflatten(
            1, (-1, group)
        )
        units = torch.exp2(groups.abs().amax(dim=2).frexp().exponent.float() - _TOP_EXPONENT)
        integers = groups.div_(units[..., None]).round_().flatten(1)[:, :inputs]
        recoded[rows] = _look_up(table, integers.add_(2**_TOP_EXPONENT))
        scales[rows] *= units.where(groups.isfinite().all(dim=2), torch.nan)
    return Recoded(recoded, scales, input_scales)


def _shifted_codes() -> Tensor:
    """For each integer from -2048 on. It is right for those with at most four significant bits."""
    integers = torch.arange(-(2**_TOP_EXPONENT), 2**_TOP_EXPONENT + 1, dtype=torch.int32)
    shifts = (integers.float().frexp().exponent - 4).clamp(0, 7)
    return (integers >> shifts << 3 | shifts).to(torch.uint8)


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    flat = places.int().clamp_(0, len(table) - 1).flatten()  # NaN becomes any number
    return table.index_select(0, flat).view(places.shape)
