"""FP8 weights in e4m3, with a scale for the tensor, for each row or for each block.

Activations keep their precision, so this needs no FP8 arithmetic.
"""

from typing import Any

import torch

from warmkv.engine.models.formats.codes import groups_of, read_group_size
from warmkv.engine.models.options import require, unsupported
from warmkv.engine.models.spec import Packing
from warmkv.engine.models.tensor_files import FLOATS, TensorFiles
from warmkv.kernels.weights import Quantized

_OPTIONS = {"fmt": (None, "e4m3"), "scale_fmt": (None, "float")}


def read_config(config: dict[str, Any]) -> Packing:
    require(config, _OPTIONS, "quantization_config.")
    return in_blocks("quantization_config.weight_block_size", config.get("weight_block_size"))


def in_blocks(option: str, block: Any) -> Packing:
    """`block` is its outputs and inputs, or None."""
    match block:
        case None:
            return Packing("fp8", 8, None)
        case [int(rows), int(columns)] if rows > 0:
            return Packing("fp8", 8, read_group_size(option, columns), block_rows=rows)
    raise unsupported(option, block, "two positive numbers")


def unpack(
    files: TensorFiles, module: str, shape: tuple[int, int], packing: Packing
) -> Quantized | None:
    codes = files.read(f"{module}.weight", shape, [torch.float8_e4m3fn, *FLOATS])
    if codes.dtype in FLOATS:
        return None
    (outputs, inputs), name = shape, f"{module}.weight_scale"
    groups, group_size = groups_of(inputs, packing.group_size)
    name = name if name in files else f"{name}_inv"  # which is multiplied by all the same
    scales = files.read(name, None).float()
    if scales.numel() == 1 and packing.group_size is None:
        scales = scales.view(1, 1).expand(outputs, 1)
    else:
        scales = files.read(name, (-(-outputs // packing.block_rows), groups)).float()
        scales = scales.repeat_interleave(packing.block_rows, dim=0)[:outputs]
    return Quantized(codes.view(torch.uint8), scales, None, 8, group_size, encoding="e4m3")
