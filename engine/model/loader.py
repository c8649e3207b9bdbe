"""Reads a checkpoint's tensors one at a time, by their Hugging Face names."""

from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from warmkv.engine.errors import StartupError
from warmkv.engine.model.spec import ModelSpec
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.weights import Weight


class WeightSource(Protocol):
    def vector(self, name: str, size: int) -> Tensor:
        """A norm's weight or a bias, by its full name."""

    def matrix(self, outputs: dict[str, int], inputs: int) -> Weight:
        """The weights of some modules, given with their numbers of outputs, stacked in order."""


class CheckpointWeights:
    def __init__(self, spec: ModelSpec, settings: EngineSettings) -> None:
        self._files = {}
        for path in sorted(spec.checkpoint.folder(with_weights=True).glob("model*.safetensors")):
            with safe_open(path, "pt") as file:
                self._files.update(dict.fromkeys(file.keys(), path))

    def vector(self, name: str, size: int) -> Tensor:
        return self._read(name, (size,))

    def matrix(self, outputs: dict[str, int], inputs: int) -> Weight:
        parts = [self._read(f"{name}.weight", (size, inputs)) for name, size in outputs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._files:
            raise StartupError(f"The checkpoint has no safetensors weight {name!r}.")
        # Opened anew each time: the pages of a mapping that stayed open would stay resident.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"Weight {name!r} has shape {tuple(tensor.shape)}, not {shape}.")
        return tensor
