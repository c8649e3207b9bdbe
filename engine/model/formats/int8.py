"""Rounds dense weights to 8 bits as they load."""

import torch
from torch import Tensor

from warmkv.engine.model.formats.codes import groups_of
from warmkv.kernels.weights import Quantized

GROUP_SIZE: int | None = 256
_TOP_CODE = 255


def quantize(weight: Tensor) -> Quantized:
    """Each group's 256 levels span its least and greatest weight, and one of them is 0."""
    outputs, inputs = weight.shape
    groups, group_size = groups_of(inputs, GROUP_SIZE)
    padded = torch.zeros(outputs, groups * group_size)
    padded[:, :inputs] = weight
    grouped = padded.view(outputs, groups, group_size)
    least, greatest = grouped.amin(dim=2).clamp(max=0), grouped.amax(dim=2).clamp(min=0)
    # Rounded up, so that a scale is never 0 and never too small for its group.
    scales = ((greatest - least) / _TOP_CODE).half().nextafter(torch.tensor(torch.inf).half())
    zeros = (-least / scales).round()
    grouped.div_(scales.float()[..., None]).round_().add_(zeros[..., None]).clamp_(0, _TOP_CODE)
    codes = padded[:, :inputs].to(torch.uint8)
    return Quantized(codes, scales, zeros.to(torch.uint8), bits=8, group_size=group_size)
