"""Weight formats. Each turns its own layout into `Quantized`, which every device's kernels take."""

from typing import Any, Protocol

from warmkv.engine.models.formats import awq, compressed_tensors
from warmkv.engine.models.options import require
from warmkv.engine.models.spec import Packing
from warmkv.engine.models.tensor_files import TensorFiles
from warmkv.kernels.weights import Quantized


class PackedFormat(Protocol):
    """A module that reads one kind of quantized checkpoint."""

    TENSORS: list[str]  # what a quantized module may store in place of its `weight`

    def read_config(self, config: dict[str, Any]) -> Packing:
        """Describe a `quantization_config`, or refuse the option that is not implemented."""

    def unpack(
        self, files: TensorFiles, module: str, shape: tuple[int, int], packing: Packing
    ) -> Quantized:
        """The matrix of one module. `shape` is its outputs and inputs."""


PACKED_FORMATS: dict[str, PackedFormat] = {"awq": awq, "compressed-tensors": compressed_tensors}


def read_packing(config: dict[str, Any]) -> Packing:
    require(config, {"quant_method": list(PACKED_FORMATS)}, "quantization_config.")
    return PACKED_FORMATS[config["quant_method"]].read_config(config)
