"""Reads tensors from safetensors files, and checks each against what its reader expects."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmkv.engine.errors import StartupError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_SLICE_ELEMENTS = 2**18


class TensorFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths: dict[str, Path] = {}  # by tensor name
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self.paths.update(dict.fromkeys(file.keys(), path))
            except (OSError, SafetensorError) as error:
                raise StartupError(
                    f"{path} is damaged or is no safetensors file ({error}). Download it again; "
                    "in a git clone, run `git lfs pull`."
                ) from error

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: Sequence[torch.dtype] = FLOATS
    ) -> Tensor:
        """A view of the file. The pages that are touched stay resident until it is dropped."""
        if name not in self.paths:
            raise StartupError(f"The checkpoint has no tensor {name!r}, which its config implies.")
        with safe_open(self.paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"Tensor {name!r} has shape {tuple(tensor.shape)}, but the config implies {shape}."
            )
        if tensor.dtype not in dtypes:
            raise StartupError(
                f"Tensor {name!r} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}."
            )
        return tensor

    def slices(self, name: str, shape: tuple[int, int]) -> Iterator[Tensor]:
        """A matrix a few rows at a time, each through a mapping of its own."""
        rows = max(1, _SLICE_ELEMENTS // shape[1])
        for first in range(0, shape[0], rows):
            yield self.read(name, shape)[first : first + rows]
