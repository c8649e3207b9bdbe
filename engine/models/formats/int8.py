"""Rounds dense weights to 8 bits as they load."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from warmkv.engine.models.formats.codes import groups_of
from warmkv.kernels.weights import Quantized

W8A8_GROUP = 128
_TOP_CODE = 255


def quantize(weight: Tensor, group_size: int | None = None) -> Quantized:
    """Each group's 256 levels span its least and greatest weight, and one of them is 0."""
    outputs, inputs = weight.shape
    count, size = groups_of(inputs, group_size)
    groups = functional.pad(weight.float(), (0, count * size - inputs)).view(outputs, count, size)
    least = groups.amin(dim=2, keepdim=True).clamp(max=0)
    greatest = groups.amax(dim=2, keepdim=True).clamp(min=0)
    # Rounded up, so that a scale is never 0 and never too small for its group.
    scales = ((greatest - least) / _TOP_CODE).half().nextafter(torch.tensor(torch.inf).half())
    zeros = (-least / scales).round()
    codes = (groups / scales.float()).round_().add_(zeros).clamp_(0, _TOP_CODE).flatten(1)
    return Quantized(codes[:, :inputs].byte(), scales[..., 0], zeros[..., 0].byte(), 8, size)


def quantize_slices(
    slices: Iterable[Tensor], shape: tuple[int, int], group_size: int | None
) -> Quantized:
    """Into tensors that are made first: small results between large temporaries pin the heap."""
    count, size = groups_of(shape[1], group_size)
    codes = torch.empty(shape, dtype=torch.uint8)
    scales = torch.empty(shape[0], count, dtype=torch.float16)
    zeros = torch.empty(shape[0], count, dtype=torch.uint8)
    first = 0
    for rows in slices:
        part, place = quantize(rows, group_size), slice(first, first + len(rows))
        assert part.zeros is not None
        codes[place], scales[place], zeros[place] = part.codes, part.scales, part.zeros
        first = place.stop
    return Quantized(codes, scales, zeros, bits=8, group_size=size)
