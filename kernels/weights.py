"""Weight matrices on the host, between a checkpoint's layout and a device's."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """`weight[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g]`, where `g = i // group_size`."""

    codes: Tensor  # [outputs, inputs] uint8, each under 2**bits
    scales: Tensor  # [outputs, groups], floats
    zeros: Tensor  # [outputs, groups] uint8
    bits: int  # 4 or 8
    group_size: int  # a multiple of 32; the last group may be short
    allows_int8_inputs: bool = False  # a device may round activations to 8 bits for this matrix

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """The float32 matrix. With 16-bit scales, each product is exact."""
        groups = torch.arange(self.shape[1]) // self.group_size
        return (self.codes.float() - self.zeros[:, groups]) * self.scales[:, groups]


Weight = Tensor | Quantized  # [outputs, inputs]


class WeightFormat(NamedTuple):
    """What decides the code that a matrix multiplication runs."""

    bits: int
    group_size: int
    scale_dtype: torch.dtype | None  # None for dense weights
    has_bias: bool
    allows_int8_inputs: bool = False
    dense_dtype: torch.dtype | None = None  # as the weights were read


def format_of(weight: Weight, bias: Tensor | None) -> WeightFormat:
    has_bias = bias is not None
    if not isinstance(weight, Quantized):
        return WeightFormat(16, 0, None, has_bias, dense_dtype=weight.dtype)
    scale_dtype, allows_int8 = weight.scales.dtype, weight.allows_int8_inputs
    return WeightFormat(weight.bits, weight.group_size, scale_dtype, has_bias, allows_int8)
