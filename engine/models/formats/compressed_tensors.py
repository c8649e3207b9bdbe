"""compressed-tensors' configs, and its `pack-quantized` layout for weights alone: W4A16 and W8A16.

Its signed codes and zero points are stored with half their range added, which cancels.
"""

from typing import Any

import torch

from warmkv.engine.models.formats import fp8
from warmkv.engine.models.formats.codes import (
    groups_of,
    in_groups,
    read_group_size,
    unpack_columns,
    unpack_words,
)
from warmkv.engine.models.options import require, unsupported
from warmkv.engine.models.spec import Packing
from warmkv.engine.models.tensor_files import TensorFiles
from warmkv.kernels.weights import Quantized

_FP8_FORMATS = ("float-quantized", "naive-quantized")
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "format": ("pack-quantized", *_FP8_FORMATS),
    "moe_sparsity_config": (None, {}),
    "transform_config": (None, {}),
}
_SCATTERING = ("group", "dynamic", True)  # activation orders that scatter a group's inputs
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
    "actorder": (None, False, "weight", "static", *_SCATTERING),
}
# Its activations and KV stay in 16 bits, whatever the scheme says.
_FP8_WEIGHT_OPTIONS = {
    "type": ("float",),
    "num_bits": (8,),
    "strategy": ("tensor", "channel", "block"),
    "dynamic": (None, False),
}


def read_config(config: dict[str, Any]) -> Packing:
    require(config, _OPTIONS, "quantization_config.")
    sparsity = config.get("sparsity_config") or {}
    require(sparsity, {"format": (None, "dense")}, "quantization_config.sparsity_config.")
    schemes = config.get("config_groups") or {}
    is_fp8 = config["format"] in _FP8_FORMATS
    if not is_fp8:
        require(config, {"kv_cache_scheme": (None,)}, "quantization_config.")
    read = _read_fp8_scheme if is_fp8 else _read_scheme
    packings = {read(name, scheme) for name, scheme in schemes.items()}
    if len(packings) != 1:
        raise unsupported(
            "quantization_config.config_groups", list(schemes), "one scheme for all weights"
        )
    return packings.pop()


def _read_fp8_scheme(name: str, scheme: dict[str, Any]) -> Packing:
    prefix, weights = (
        f"quantization_config.config_groups.{name}.weights.",
        scheme.get("weights") or {},
    )
    require(weights, _FP8_WEIGHT_OPTIONS, prefix)
    block = weights.get("block_structure") if weights["strategy"] == "block" else None
    return fp8.in_blocks(f"{prefix}block_structure", block)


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
        reorders_inputs=weights.get("actorder") in _SCATTERING,
    )


def unpack(
    files: TensorFiles, module: str, shape: tuple[int, int], packing: Packing
) -> Quantized | None:
    if f"{module}.weight" in files:
        return None
    (outputs, inputs), bits = shape, packing.bits
    groups, group_size = groups_of(inputs, packing.group_size)
    per_word = 32 // bits
    words = files.read(f"{module}.weight_packed", (outputs, -(-inputs // per_word)), [torch.int32])
    zeros = torch.full((outputs, groups), 2 ** (bits - 1), dtype=torch.uint8)
    if packing.has_zeros:
        stored = files.read(
            f"{module}.weight_zero_point", (-(-outputs // per_word), groups), [torch.int32]
        )
        zeros = unpack_columns(stored.T, bits)[:outputs]
    else:  # some exports of a symmetric scheme keep zero points, which stand for 0
        files.unread.discard(f"{module}.weight_zero_point")
    codes = unpack_words(words, bits)[:, :inputs].contiguous()
    scales = files.read(f"{module}.weight_scale", (outputs, groups))
    weight = Quantized(codes, scales, zeros, bits, group_size)
    if not packing.reorders_inputs:
        return weight
    name = f"{module}.weight_g_idx"
    return in_groups(weight, files.read(name, (inputs,), [torch.int32]), name)
