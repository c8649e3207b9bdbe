"""Weight matrices on the host, between a checkpoint's layout and a device's."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# Unsigned integers, or floats with a sign and so many bits of exponent and of mantissa.
Encoding = Literal["int", "e4m3", "e2m1"]

_E2M1_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# Moved into a float16's fields, a small float is too small by the difference of the biases.
FLOAT16_GAIN = {"e4m3": 2.0**8, "e2m1": 2.0**14}


@dataclass(frozen=True)
class Quantized:
    """`weight[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g]`, where `g = i // group_size`."""

    codes: Tensor  # [outputs, inputs] uint8, each under 2**bits
    scales: Tensor  # [outputs, groups], floats
    zeros: Tensor | None  # [outputs, groups] uint8; None exactly if the codes are floats
    bits: int  # 4 or 8
    group_size: int  # a multiple of 32; the last group may be short
    allows_int8_inputs: bool = False  # a device may round activations to 8 bits for this matrix
    encoding: Encoding = "int"
    input_order: Tensor | None = None  # [inputs] int32: the input that each column multiplies

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """The float32 matrix. With 16-bit scales, each product is exact."""
        groups = torch.arange(self.shape[1]) // self.group_size
        if self.zeros is not None:
            values = self.codes.float() - self.zeros[:, groups]
        elif self.encoding == "e4m3":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = torch.cat([_E2M1_SIZES, -_E2M1_SIZES])[self.codes.int()]
        matrix = values * self.scales[:, groups]
        return matrix if self.input_order is None else matrix[:, self.input_order.argsort()]


Weight = Tensor | Quantized  # [outputs, inputs]


class WeightFormat(NamedTuple):
    """What decides the code that a matrix multiplication runs."""

    bits: int
    group_size: int
    scale_dtype: torch.dtype | None  # None for dense weights
    has_bias: bool
    allows_int8_inputs: bool = False
    dense_dtype: torch.dtype | None = None  # as the weights were read
    encoding: Encoding = "int"
    is_reordered: bool = False


def format_of(weight: Weight, bias: Tensor | None) -> WeightFormat:
    has_bias = bias is not None
    if not isinstance(weight, Quantized):
        return WeightFormat(16, 0, None, has_bias, dense_dtype=weight.dtype)
    return WeightFormat(
        *(weight.bits, weight.group_size, weight.scales.dtype, has_bias, weight.allows_int8_inputs),
        encoding=weight.encoding,
        is_reordered=weight.input_order is not None,
    )


def tensors_among(*fields: object) -> list[Tensor]:
    return [it for it in fields if isinstance(it, Tensor) and it.numel()]


def select_outputs(weight: Weight, rows: Tensor) -> Weight:
    if not isinstance(weight, Quantized):
        return weight[rows]
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return replace(weight, codes=weight.codes[rows], scales=weight.scales[rows], zeros=zeros)
