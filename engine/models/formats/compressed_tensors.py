"""compressed-tensors' `pack-quantized` layout, for weights alone: W4A16 and W8A16.

Its signed codes and zero points are stored with half their range added, which cancels.
"""

from typing import Any

import torch
from torch import Tensor

from warmkv.engine.models.formats.codes import groups_of, read_group_size, unpack_words
from warmkv.engine.models.options import require, unsupported
from warmkv.engine.models.spec import Packing
from warmkv.engine.models.tensor_files import TensorFiles
from warmkv.kernels.weights import Quantized

TENSORS = ["weight_packed", "weight_scale", "weight_shape", "weight_zero_point"]

_OPTIONS: dict[str, tuple[Any, ...]] = {
    "format": ("pack-quantized",),
    "kv_cache_scheme": (None,),
    "moe_sparsity_config": (None, {}),
    "transform_config": (None, {}),
}
_SCHEME_OPTIONS = {
    "format": (None, "pack-quantized"),
    "input_activations": (None,),
    "output_activations": (None,),
}
_WEIGHT_OPTIONS = {
    "type": (None, "int"),
    "num_bits": (4, 8),
    "strategy": ("group", "channel"),
    "dynamic": (None, False),
    "actorder": (None, False, "weight", "static"),  # "group" scatters a group's inputs
}


def read_config(config: dict[str, Any]) -> Packing:
    require(config, _OPTIONS, "quantization_config.")
    sparsity = config.get("sparsity_config") or {}
    require(sparsity, {"format": (None, "dense")}, "quantization_config.sparsity_config.")
    schemes = config.get("config_groups") or {}
    packings = {_read_scheme(name, scheme) for name, scheme in schemes.items()}
    if len(packings) != 1:
        raise unsupported(
            "quantization_config.config_groups", list(schemes), "one scheme for all weights"
        )
    return packings.pop()


def _read_scheme(name: str, scheme: dict[str, Any]) -> Packing:
    prefix, weights = f"quantization_config.config_groups.{name}.", scheme.get("weights") or {}
    require(scheme, _SCHEME_OPTIONS, prefix)
    require(weights, _WEIGHT_OPTIONS, f"{prefix}weights.")
    group_size = weights.get("group_size") if weights["strategy"] == "group" else -1
    return Packing(
        "compressed-tensors",
        bits=weights["num_bits"],
        group_size=read_group_size(f"{prefix}weights.group_size", group_size),
        has_zeros=not weights.get("symmetric", True),
    )


def unpack(files: TensorFiles, module: str, shape: tuple[int, int], packing: Packing) -> Quantized:
    outputs, inputs = shape
    groups, group_size = groups_of(inputs, packing.group_size)
    per_word = 32 // packing.bits

    def codes(name: str, columns: int, dim: int) -> Tensor:
        stored = (
            (-(-outputs // per_word), columns) if dim == 0 else (outputs, -(-columns // per_word))
        )
        words = files.read(f"{module}.{name}", stored, [torch.int32])
        unpacked = unpack_words(words, dim, packing.bits, range(per_word))
        return unpacked[:outputs, :columns].contiguous()

    middle = torch.full((outputs, groups), 2 ** (packing.bits - 1), dtype=torch.uint8)
    return Quantized(
        codes=codes("weight_packed", inputs, dim=1),
        scales=files.read(f"{module}.weight_scale", (outputs, groups)),
        zeros=codes("weight_zero_point", groups, dim=0) if packing.has_zeros else middle,
        bits=packing.bits,
        group_size=group_size,
    )
