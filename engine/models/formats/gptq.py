"""GPTQ, as AutoGPTQ and GPTQModel write it: matrices transposed, and inputs side by side in a word.

Zero points are stored one too low.
"""

from typing import Any

import torch

from warmkv.engine.errors import StartupError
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

_OPTIONS = {
    "bits": (4, 8),
    "checkpoint_format": (None, "gptq"),
    "format": (None, "gptq"),
    "is_marlin_format": (None, False),
    "pack_dtype": (None, "int32"),
}


def read_config(config: dict[str, Any]) -> Packing:
    require(config, _OPTIONS, "quantization_config.")
    # Rules that start with "-:" only leave modules dense, which their tensors show.
    if overrides := [it for it in config.get("dynamic") or {} if not it.startswith("-:")]:
        raise unsupported(
            "quantization_config.dynamic",
            {overrides[0]: config["dynamic"][overrides[0]]},
            'rules that leave modules dense ("-:")',
        )
    group_size = read_group_size("quantization_config.group_size", config.get("group_size", 128))
    reorders = bool(config.get("desc_act") and group_size and not config.get("static_groups"))
    return Packing("gptq", config["bits"], group_size, has_zeros=True, reorders_inputs=reorders)


def unpack(
    files: TensorFiles, module: str, shape: tuple[int, int], packing: Packing
) -> Quantized | None:
    if f"{module}.weight" in files:
        return None
    (outputs, inputs), bits = shape, packing.bits
    groups, group_size = groups_of(inputs, packing.group_size)
    per_word, one_in_each = 32 // bits, 0xFFFFFFFF // (2**bits - 1)
    words = files.read(f"{module}.qweight", (-(-inputs // per_word), outputs), [torch.int32])
    zeros = files.read(f"{module}.qzeros", (groups, -(-outputs // per_word)), [torch.int32])
    weight = Quantized(
        codes=unpack_words(words.T, bits)[:, :inputs].contiguous(),
        scales=files.read(f"{module}.scales", (groups, outputs)).T.contiguous(),
        zeros=unpack_columns(zeros + one_in_each, bits)[:outputs],
        bits=bits,
        group_size=group_size,
    )
    # Some exporters give every matrix a bias, of zeros where the model has none.
    if (bias := f"{module}.bias") in files and files.read(bias, (outputs,)).any():
        files.unread.add(bias)
    if (name := f"{module}.g_idx") in files or packing.reorders_inputs:
        weight = in_groups(weight, files.read(name, (inputs,), [torch.int32]), name)
    if weight.input_order is not None and not packing.reorders_inputs:
        raise StartupError(f"Tensor {name!r} has an activation order, but desc_act is not set.")
    return weight
