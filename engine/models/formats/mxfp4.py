"""MXFP4, as gpt-oss has it for its experts: e2m1, with a power of two for each 32 inputs."""

from typing import Any

import torch

from warmkv.engine.models.formats.codes import unpack_words
from warmkv.engine.models.spec import Packing
from warmkv.engine.models.tensor_files import TensorFiles
from warmkv.kernels.weights import Quantized

GROUP = 32


def read_config(config: dict[str, Any]) -> Packing:
    return Packing("mxfp4", 4, GROUP)


def unpack(
    files: TensorFiles, module: str, shape: tuple[int, int], packing: Packing
) -> Quantized | None:
    return None  # all that stands outside of the experts is dense


def unpack_expert(
    files: TensorFiles, module: str, shape: tuple[int, int, int], expert: int
) -> Quantized:
    """`shape` is experts, outputs and inputs."""
    groups = *shape[:2], shape[2] // GROUP
    blocks = files.read(f"{module}_blocks", (*groups, GROUP // 2), [torch.uint8])[expert]
    exponents = files.read(f"{module}_scales", groups, [torch.uint8])[expert]
    scales = (exponents.short() << 7).view(torch.bfloat16)  # whose exponent has the same bias
    return Quantized(unpack_words(blocks.flatten(1), 4), scales, None, 4, GROUP, encoding="e2m1")
