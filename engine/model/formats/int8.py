"""Rounds dense weights to 8 bits as they load."""

from collections.abc import Iterable

import torch
from torch import Tensor

from warmkv.engine.model.formats.codes import groups_of
from warmkv.kernels.weights import Quantized

_TOP_CODE = 255


def quantize(weight: Tensor) -> Quantized:
    """Each row's 256 levels span its least and greatest weight, and one of them is 0."""
    rows = weight.to(torch.float32, copy=True)
    least = rows.amin(dim=1, keepdim=True).clamp(max=0)
    greatest = rows.amax(dim=1, keepdim=True).clamp(min=0)
    # Rounded up, so that a scale is never 0 and never too small for its row.
    scales = ((greatest - least) / _TOP_CODE).half().nextafter(torch.tensor(torch.inf).half())
    zeros = (-least / scales).round()
    codes = rows.div_(scales.float()).round_().add_(zeros).clamp_(0, _TOP_CODE)
    _, whole_row = groups_of(weight.shape[1], None)
    return Quantized(codes.byte(), scales, zeros.byte(), bits=8, group_size=whole_row)


def quantize_slices(slices: Iterable[Tensor], shape: tuple[int, int]) -> Quantized:
    """Into tensors that are made first: small results between large temporaries pin the heap."""
    codes = torch.empty(shape, dtype=torch.uint8)
    scales = torch.empty(shape[0], 1, dtype=torch.float16)
    zeros = torch.empty(shape[0], 1, dtype=torch.uint8)
    first = 0
    for rows in slices:
        part, place = quantize(rows), slice(first, first + len(rows))
        codes[place], scales[place], zeros[place] = part.codes, part.scales, part.zeros
        first = place.stop
    return Quantized(codes, scales, zeros, bits=8, group_size=groups_of(shape[1], None)[1])
