"""AutoAWQ's GEMM layout: matrices transposed, and eight outputs interleaved in a word."""

from typing import Any

import torch
from torch import Tensor

from warmkv.engine.models.formats.codes import groups_of, read_group_size, unpack_columns
from warmkv.engine.models.options import require
from warmkv.engine.models.spec import Packing
from warmkv.engine.models.tensor_files import TensorFiles
from warmkv.kernels.weights import Quantized

_SLOTS = (0, 4, 1, 5, 2, 6, 3, 7)  # even outputs fill a word's low half, and odd ones its high
_OPTIONS = {
    "bits": (None, 4),
    "version": (None, "gemm", "GEMM"),
    "format": (None, "gemm"),
    "zero_point": (None, True),
}


def read_config(config: dict[str, Any]) -> Packing:
    require(config, _OPTIONS, "quantization_config.")
    if config.get("backend") == "llm-awq":  # a layout of its own under the same version
        require(config, {"backend": ("autoawq",)}, "quantization_config.")
    group_size = read_group_size("quantization_config.group_size", config.get("group_size", 128))
    return Packing("awq", bits=4, group_size=group_size, has_zeros=True)


def unpack(
    files: TensorFiles, module: str, shape: tuple[int, int], packing: Packing
) -> Quantized | None:
    if f"{module}.weight" in files:
        return None
    outputs, inputs = shape
    groups, group_size = groups_of(inputs, packing.group_size)

    def codes(name: str, columns: int) -> Tensor:
        words = files.read(f"{module}.{name}", (columns, -(-outputs // 8)), [torch.int32])
        return unpack_columns(words, packing.bits, _SLOTS)[:outputs]

    return Quantized(
        codes=codes("qweight", inputs),
        scales=files.read(f"{module}.scales", (groups, outputs)).T.contiguous(),
        zeros=codes("qzeros", groups),
        bits=packing.bits,
        group_size=group_size,
    )
