"""Reads tensors from safetensors files, and checks each against what its reader expects."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmkv.engine.errors import StartupError
from warmkv.engine.models.spec import OTHER_PARTS

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "I32": torch.int32,
    "U8": torch.uint8,
}
_SLICE_ELEMENTS = 2**18
# In a multimodal checkpoint, as transformers 4 and 5 name them. Qwen3.5's text part keeps
# that name when it is saved alone.
_LANGUAGE_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


class _Place(NamedTuple):
    path: Path
    start: int  # in bytes, from the file's beginning
    end: int
    dtype: str
    shape: tuple[int, ...]


class TensorFiles:
    """Reads each header once. A quantized mixture of experts has 70,000 tensors in one file, and
    `safe_open` would parse all their entries for each mapping.
    """

    def __init__(
        self, source: Sequence[Path] | Mapping[str, Tensor], *, is_multimodal: bool = False
    ) -> None:
        """Contiguous tensors in the host's memory may stand in for the files."""
        self._places: dict[str, _Place | Tensor] = {}
        found = source if isinstance(source, Mapping) else dict(chain(*map(_read_header, source)))
        for name, place in found.items():
            if not (is_multimodal and re.match(OTHER_PARTS, name)):
                self._places[_LANGUAGE_MODEL.sub("", name)] = place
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
        place = self._places[name]
        if shape is not None and place.shape != shape:
            raise StartupError(
                f"Tensor {name!r} has shape {tuple(place.shape)}, but the config implies {shape}."
            )
        dtype = place.dtype if isinstance(place, Tensor) else _DTYPES.get(place.dtype)
        if dtype is None or dtype not in dtypes:
            raise StartupError(
                f"Tensor {name!r} is {dtype or place.dtype}, not {' or '.join(map(str, dtypes))}."
            )
        if isinstance(place, Tensor):
            return place
        mapping = torch.from_file(str(place.path), shared=False, size=place.end, dtype=torch.uint8)
        content = mapping[place.start :]
        if place.start % dtype.itemsize:  # early exporters did not pad the header
            content = content.clone()
        return content.view(dtype).view(place.shape)


def _read_header(path: Path) -> Iterator[tuple[str, _Place]]:
    try:
        # The library checks the header, and that each tensor has the bytes that its shape needs.
        with safe_open(path, "pt"), path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            base = file.tell()
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"{path} is damaged or is no safetensors file ({error}). Download it again; "
            "in a git clone, run `git lfs pull`."
        ) from error
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        yield name, _Place(path, base + start, base + end, entry["dtype"], tuple(entry["shape"]))


def in_slices(read: Callable[[], Tensor]) -> Iterator[Tensor]:
    """A matrix a few rows at a time, each through a mapping of its own."""
    outputs, inputs = read().shape
    rows = max(1, _SLICE_ELEMENTS // inputs)
    for first in range(0, outputs, rows):
        yield read()[first : first + rows]
