"""Weight matrices on the host, between a checkpoint's layout and a device's."""

from dataclasses import dataclass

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

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """The float32 matrix. With 16-bit scales, each product is exact."""
        groups = torch.arange(self.shape[1]) // self.group_size
        return (self.codes.float() - self.zeros[:, groups]) * self.scales[:, groups]


Weight = Tensor | Quantized  # [outputs, inputs]
