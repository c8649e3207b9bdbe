"""Reads tensors from safetensors files, and checks each against what its reader expects."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmkv.engine.errors import StartupError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_SLICE_ELEMENTS = 2**18
# In a multimodal checkpoint, as transformers 4 and 5 name them.
_LANGUAGE_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_OTHER_PARTS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class TensorFiles:
    def __init__(self, paths: Sequence[Path], *, is_multimodal: bool = False) -> None:
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    stored = file.keys()
            except (OSError, SafetensorError) as error:
                raise StartupError(
                    f"{path} is damaged or is no safetensors file ({error}). Download it again; "
                    "in a git clone, run `git lfs pull`."
                ) from error
            for name in stored:
                if not is_multimodal:
                    self._places[name] = path, name
                elif not _OTHER_PARTS.match(name):
                    self._places[_LANGUAGE_MODEL.sub("", name)] = path, name
        self.unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __len__(self) -> int:
        return len(self._places)

    def read(
        self, name: str, shape: tuple[int, ...] | None, dtypes: Sequence[torch.dtype] = FLOATS
    ) -> Tensor:
        """A view of the file. The pages that are touched stay resident until it is dropped."""
        if name not in self._places:
            raise StartupError(f"The checkpoint has no tensor {name!r}, which its config implies.")
        self.unread.discard(name)
        path, stored_name = self._places[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name)
        if shape is not None and tensor.shape != shape:
            raise StartupError(
                f"Tensor {name!r} has shape {tuple(tensor.shape)}, but the config implies {shape}."
            )
        if tensor.dtype not in dtypes:
            raise StartupError(
                f"Tensor {name!r} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}."
            )
        return tensor


def in_slices(read: Callable[[], Tensor]) -> Iterator[Tensor]:
    """A matrix a few rows at a time, each through a mapping of its own."""
    outputs, inputs = read().shape
    rows = max(1, _SLICE_ELEMENTS // inputs)
    for first in range(0, outputs, rows):
        yield read()[first : first + rows]
