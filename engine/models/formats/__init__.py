"""Weight formats. Each turns its own layout into `Quantized`, which every device's kernels take."""

from typing import Any, Protocol

from warmkv.engine.models.formats import awq, compressed_tensors, fp8, gptq, mxfp4
from warmkv.engine.models.options import require
from warmkv.engine.models.spec import Packing
from warmkv.engine.models.tensor_files import TensorFiles
from warmkv.kernels.weights import Quantized


class PackedFormat(Protocol):
    """A module that reads one kind of quantized checkpoint."""

    def read_config(self, config: dict[str, Any]) -> Packing:
        """Describe a `quantization_config`, or refuse the option that is not implemented."""

    def unpack(
        self, files: TensorFiles, module: str, shape: tuple[int, int], packing: Packing
    ) -> Quantized | None:
        """The matrix of one module, unless that is dense. `shape` is its outputs and inputs."""


LAYOUTS: dict[str, PackedFormat] = {  # by `quant_method`
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "mxfp4": mxfp4,
}


def read_packing(config: dict[str, Any]) -> Packing:
    require(config, {"quant_method": list(LAYOUTS)}, "quantization_config.")
    return LAYOUTS[config["quant_method"]].read_config(config)
