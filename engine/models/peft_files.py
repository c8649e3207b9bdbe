"""Reads a LoRA adapter's folder, and checks it against a model. Imports no torch.

The files are read once, into memory. So a digest describes the very bytes that become weights,
whatever happens to the folder meanwhile. Messages go to clients, and name no path.
"""

import json
import math
import operator
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmkv.engine.errors import AdapterError
from warmkv.engine.models.adapted_modules import Module, all_modules
from warmkv.engine.models.peft_config import CONFIG, MAX_CONFIG_BYTES, PeftConfig
from warmkv.engine.models.spec import OTHER_PARTS, ModelSpec

WEIGHTS = "adapter_model.safetensors"
FILES = (CONFIG, WEIGHTS)
MAX_HEADER_BYTES = 2**24
MAX_WEIGHT = 65504.0  # float16's

Floats = NDArray[np.float32]

_DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_FACTOR = re.compile(
    r"base_model\.model\.(?P<path>(?:model|model\.language_model|language_model\.model)\."
    r"(?P<module>.+))\.lora_A\.weight"
)
_OTHER_PARTS = re.compile(r"base_model\.model\." + OTHER_PARTS)
_DAMAGED = f"{WEIGHTS} is damaged, or is still being written."


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # in bytes, after the header
    stop: int


class _Pair(NamedTuple):
    a: _Entry
    b: _Entry
    scale: float


@dataclass(frozen=True)
class PeftAdapter:
    digest: str  # of all that decides its arithmetic
    data: bytes
    modules: list[tuple[Module, _Pair | None]]

    @property
    def rank(self) -> int:
        return max(pair.a.shape[0] for _, pair in self.modules if pair)

    def check_values(self) -> None:
        for _ in self.factors():
            pass

    def factors(self) -> Iterator[tuple[Floats, Floats] | None]:
        """For each of the model's modules A, and B with the scale in it."""
        for module, pair in self.modules:
            if pair is None:
                yield None
                continue
            a, b = self._floats(pair.a), self._floats(pair.b)
            peaks = float(abs(a).max()), float(abs(b).max()) * abs(pair.scale)
            if not all(peak <= MAX_WEIGHT for peak in peaks):
                raise AdapterError(f"The weights of {module.name} are NaN or beyond float16.")
            yield a, np.float32(pair.scale) * (b if module.order is None else b[module.order])

    def _floats(self, entry: _Entry) -> Floats:
        values = np.frombuffer(self.data, _DTYPES[entry.dtype], math.prod(entry.shape), entry.start)
        if entry.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(entry.shape)


class PeftReader:
    def __init__(self, spec: ModelSpec, max_rank: int) -> None:
        self.modules = all_modules(spec)
        self._by_name = {module.name: module for module in self.modules}
        self._is_multimodal, self._max_rank = spec.is_multimodal, max_rank

    def read(self, folder: Path) -> PeftAdapter:
        if missing := [name for name in FILES if not os.path.isfile(folder / name)]:  # noqa: PTH113 - it never raises
            hint = " Weights are not read from .bin files." if missing == [WEIGHTS] else ""
            raise AdapterError(f"Its folder has no {missing[0]}.{hint}")
        try:
            with (folder / CONFIG).open("rb") as file:
                config = PeftConfig(file.read(MAX_CONFIG_BYTES))
            with (folder / WEIGHTS).open("rb") as file:
                entries = _read_header(file)
                pairs = self._pair_up(entries, config)  # which bounds what is read
                data = file.read(size := max(entry.stop for entry in entries.values()))
        except OSError as error:
            raise AdapterError(f"Its files cannot be read: {error.strerror}.") from error
        if len(data) != size:
            raise AdapterError(_DAMAGED)
        digest = sha256(repr(sorted(pairs.items())).encode())
        digest.update(data)
        modules = [(module, pairs.get(module.number)) for module in self.modules]
        return PeftAdapter(digest.hexdigest()[:32], data, modules)

    def _pair_up(self, entries: dict[str, _Entry], config: PeftConfig) -> dict[int, _Pair]:
        """By the modules' numbers. Adapters of a vision tower change no text."""
        left = {it for it in entries if not (self._is_multimodal and _OTHER_PARTS.match(it))}
        pairs = {}
        for match in filter(None, map(_FACTOR.fullmatch, entries)):
            names = match[0], match[0].replace(".lora_A.", ".lora_B.")
            module = self._by_name.get(match["module"])
            if module and module.number not in pairs and names[1] in entries:
                a, b = map(entries.__getitem__, names)
                self._check_shapes(module, config.rank(match["path"]), a, b)
                pairs[module.number] = _Pair(a, b, config.scale(match["path"]))
                left -= set(names)
        if left:
            raise AdapterError(
                f"It has the tensor {min(left)!r} ({len(left)} such in all). Only lora_A and "
                "lora_B of this model's attention, recurrent and dense MLP projections are "
                "supported."
            )
        if not pairs:
            raise AdapterError(f"{WEIGHTS} has no tensor of the language model.")
        return pairs

    def _check_shapes(self, module: Module, rank: float, a: _Entry, b: _Entry) -> None:
        if not 0 < rank <= self._max_rank:
            raise AdapterError(
                f"{module.name} has the rank {rank:g}, and max_lora_rank is {self._max_rank}."
            )
        if (a.shape, b.shape) != ((rank, module.inputs), (module.outputs, rank)):
            raise AdapterError(
                f"The factors of {module.name} have the shapes {a.shape} and {b.shape}, but here "
                f"it has {module.inputs} inputs, {module.outputs} outputs and the rank {rank:g}. "
                "Was the adapter trained on another model?"
            )


def _read_header(file: BinaryIO) -> dict[str, _Entry]:
    """The library reads only by path, or with a copy that holds up every other thread."""
    length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
    try:
        entries = {
            name: _Entry(str(it["dtype"]), *_integers(it["shape"], it["data_offsets"]))
            for name, it in json.loads(file.read(length)).items()
            if name != "__metadata__"
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise AdapterError(_DAMAGED) from error
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].start):
        if entry.dtype not in _DTYPES:
            raise AdapterError(f"Tensor {name!r} is {entry.dtype!r}, not F32, F16 or BF16.")
        size = math.prod(entry.shape) * _DTYPES[entry.dtype].itemsize
        if (entry.start, entry.stop) != (end, end + size):
            raise AdapterError(_DAMAGED)
        end = entry.stop
    if file.tell() + end != os.fstat(file.fileno()).st_size:
        raise AdapterError(_DAMAGED)
    return entries


def _integers(shape: list[int], offsets: list[int]) -> tuple[tuple[int, ...], int, int]:
    start, stop = map(operator.index, offsets)
    return tuple(map(operator.index, shape)), start, stop
