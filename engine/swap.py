"""Replaces a loaded model's weights in place.

`stage` does all that is slow or may fail, beside the steps and in the host's memory. `commit` only
copies. No address changes, so recorded steps and CUDA graphs go on as they are.
"""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_128

from warmkv.engine.defaults import available_cores, available_memory_bytes
from warmkv.engine.errors import StartupError, SwapError
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.models.decoder import Decoder
from warmkv.engine.models.loader import CheckpointWeights, on_all_cores
from warmkv.engine.models.tensor_files import FLOATS
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.settings import EngineSettings


class Staged(NamedTuple):
    version: str
    copies: list[tuple[Tensor, Tensor]]  # each of the decoder's tensors, and its new contents


class Weights:
    """A version is a hub commit or a digest of the contents, and so the same on every machine."""

    def __init__(self, decoder: Decoder, scheduler: Scheduler, settings: EngineSettings) -> None:
        self._decoder, self._scheduler, self._settings = decoder, scheduler, settings

    @cached_property
    def first_version(self) -> str:
        """Slow for a model in a folder, whose weights it reads through."""
        return self._decoder.spec.checkpoint.weights_version()

    @property
    def version(self) -> str:
        return self._scheduler.weights or self.first_version

    def stage(self, source: Checkpoint | Mapping[str, Tensor]) -> Staged:
        """On any thread. It changes nothing, and raises `SwapError` for weights that won't do."""
        self._check_memory()
        try:
            if isinstance(source, Checkpoint):
                return self._stage_files(source)
            tensors = _on_host(source)
            return Staged(_digest(tensors), self._pack(self._decoder.spec.checkpoint, tensors))
        except (StartupError, OSError, RuntimeError) as error:  # torch's, for a lost file
            raise SwapError(str(error)) from error

    def unchanged(self) -> Staged:
        """Committing it only makes requests name the loaded version."""
        return Staged(self.version, [])

    def commit(self, staged: Staged) -> list[str]:
        """On the engine's thread. Aborts any requests that are left, and returns their ids."""
        aborted = self._scheduler.change_weights(staged.version)
        for live, new in staged.copies:  # on a GPU, these queue up behind a step in flight
            live.view(torch.uint8).copy_(new.view(torch.uint8))
        return aborted

    def _stage_files(self, checkpoint: Checkpoint) -> Staged:
        before = _identities(checkpoint)
        with ThreadPoolExecutor(1, "warmkv-digest") as thread:
            version = thread.submit(checkpoint.weights_version)
            copies = self._pack(checkpoint, None)
        if _identities(checkpoint) != before:
            raise SwapError(f"The weights in {checkpoint.name!r} changed while they were read.")
        return Staged(version.result(), copies)

    def _pack(
        self, checkpoint: Checkpoint, tensors: Mapping[str, Tensor] | None
    ) -> list[tuple[Tensor, Tensor]]:
        spec = replace(self._decoder.spec, checkpoint=checkpoint)
        weights = CheckpointWeights(spec, self._settings, tensors)
        copies: list[tuple[Tensor, Tensor]] = []
        with on_all_cores(self._settings.threads or available_cores()):
            packed = Decoder(spec, weights, self._decoder.kernels.on_host(), 1, 1).parameters()
            for part, live in self._decoder.parameters().items():
                _check_part(part, live, packed[part])
                copies += zip(live, packed[part], strict=True)
        return copies

    def _check_memory(self) -> None:
        needed = sum(it.nbytes for part in self._decoder.parameters().values() for it in part)
        if needed > (free := available_memory_bytes()):
            raise SwapError(
                f"A swap needs {needed / 2**30:.1f} GiB of the host's memory for a second copy "
                f"of the weights, but {free / 2**30:.1f} GiB are free."
            )


def _check_part(part: str, live: list[Tensor], new: list[Tensor]) -> None:
    if [(it.shape, it.dtype) for it in live] != [(it.shape, it.dtype) for it in new]:
        raise SwapError(
            f"The new weights of {part} have another dtype or quantization than the loaded ones."
        )
    # Rounding a weight that is not finite to an integer leaves a scale that is not.
    floats = (it for it in new if it.dtype in FLOATS)
    if not all(math.isfinite(extreme) for it in floats for extreme in it.aminmax()):
        raise SwapError(f"The new weights of {part} have a NaN or an infinity.")


def _identities(checkpoint: Checkpoint) -> list[tuple[int, int, int]]:
    found = (path.stat() for path in checkpoint.weight_files())
    return [(it.st_ino, it.st_size, it.st_mtime_ns) for it in found]


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor)):
            raise SwapError(f"Weights are tensors by name, but {name!r} is a {type(tensor)}.")
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name!r} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
