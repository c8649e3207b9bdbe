"""Hands the decoder a checkpoint's weights one matrix at a time, by their Hugging Face names."""

import ctypes
import itertools
import logging
import time
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from warmkv.engine.errors import StartupError
from warmkv.engine.models.formats import PACKED_FORMATS, int8
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.models.tensor_files import TensorFiles
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.weights import Quantized, Weight, format_of

logger = logging.getLogger(__name__)

LOG_PERIOD_S = 3.0
_MATRICES_PER_TRIM = 4  # about a layer; pages that were given back take time to fault in again
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
_PROJECTIONS = [f"self_attn.{name}_proj" for name in "qkvo"]
_PROJECTIONS += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


class WeightSource(Protocol):
    def vector(self, name: str, size: int) -> Tensor:
        """A norm's weight or a bias, by its full name."""

    def matrix(self, outputs: dict[str, int], inputs: int) -> Weight:
        """The weights of some modules, given with their numbers of outputs, stacked in order."""


class CheckpointWeights:
    def __init__(self, spec: ModelSpec, settings: EngineSettings) -> None:
        self._spec = spec
        self._quantization = settings.quantization
        self._files = TensorFiles(spec.checkpoint.weight_files())
        self._refuse_unused_tensors()
        self._progress = _Progress(len(_matrix_modules(spec)))
        self._handed_out = itertools.count(1)

    def vector(self, name: str, size: int) -> Tensor:
        return self._files.read(name, (size,))

    def matrix(self, outputs: dict[str, int], inputs: int) -> Weight:
        if next(self._handed_out) % _MATRICES_PER_TRIM == 0:
            _return_freed_memory()
        parts = [self._read(name, size, inputs) for name, size in outputs.items()]
        formats = (format_of(part, None) for part in parts)
        if len({form._replace(scale_dtype=None, dense_dtype=None) for form in formats}) > 1:
            raise StartupError(
                f"{', '.join(outputs)} are multiplied as one, so all or none must be quantized."
            )
        self._progress.advance(len(outputs))
        return _stack(parts)

    def _read(self, module: str, outputs: int, inputs: int) -> Weight:
        if module == EMBEDDING and self._spec.tied_embeddings:
            module = self._tied_module()
        name, shape = f"{module}.weight", (outputs, inputs)
        if (packing := self._spec.packing) and name not in self._files.paths:
            return PACKED_FORMATS[packing.method].unpack(self._files, module, shape, packing)
        if self._quantization == "int8":
            return int8.quantize_slices(self._files.slices(name, shape), shape, None)
        if self._quantization == "w8a8":
            rounded = int8.quantize_slices(self._files.slices(name, shape), shape, int8.W8A8_GROUP)
            # The head's input alone would cause a third of the error of 8-bit activations.
            return replace(rounded, allows_int8_inputs=module not in (EMBEDDING, HEAD))
        return self._files.read(name, shape)

    def _tied_module(self) -> str:
        """Exporters store tied embeddings under either name, or under both."""
        stored = [module for module in (EMBEDDING, HEAD) if f"{module}.weight" in self._files.paths]
        if len(stored) == 2:
            shape = self._spec.vocab_size, self._spec.hidden_size
            copies = (self._files.slices(f"{module}.weight", shape) for module in stored)
            if not all(map(torch.equal, *copies)):
                raise StartupError(
                    "The model's config sets tie_word_embeddings, but lm_head.weight differs "
                    "from the embeddings. Set it to false if the head was trained apart."
                )
        return stored[0] if stored else EMBEDDING

    def _refuse_unused_tensors(self) -> None:
        """A tensor that nothing reads stands for a computation that we would leave out."""
        spec = self._spec
        kinds = ["weight", *(PACKED_FORMATS[spec.packing.method].TENSORS if spec.packing else ())]
        known = {f"{module}.{kind}" for module in _matrix_modules(spec) for kind in kinds}
        known |= {f"{HEAD}.weight", *_vectors(spec)}
        # Old exports hold the rotary frequencies, which follow from the config.
        unused = [name for name in self._files.paths.keys() - known if "rotary_emb." not in name]
        if unused:
            raise StartupError(
                f"The checkpoint has the tensor {min(unused)!r}, which its config does not "
                f"explain ({len(unused)} such in all)."
            )


class _Progress:
    """A bar on a terminal; elsewhere, such as in a replica, an occasional log line."""

    def __init__(self, matrices: int) -> None:
        self._total, self._done = matrices, 0
        self._logged_at = time.monotonic()
        self._bar = tqdm(
            desc="Loading weights", total=matrices, unit=" matrices", leave=False, disable=None
        )

    def advance(self, matrices: int) -> None:
        self._done += matrices
        self._bar.update(matrices)
        if self._bar.disable and time.monotonic() - self._logged_at >= LOG_PERIOD_S:
            logger.info("Loading weights: %d of %d matrices.", self._done, self._total)
            self._logged_at = time.monotonic()
        if self._done == self._total:
            self._bar.close()


def _return_freed_memory() -> None:
    """Gives the system the pages that earlier matrices passed through.

    Small objects that stay split the holes that their copies leave in glibc's heap, so the next
    matrix may not fit them. Those holes would add up to a quarter of a small model's size.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _in_every_layer(spec: ModelSpec, names: list[str]) -> list[str]:
    return [f"model.layers.{index}.{name}" for index in range(spec.layers) for name in names]


def _matrix_modules(spec: ModelSpec) -> list[str]:
    return [
        EMBEDDING,
        *([] if spec.tied_embeddings else [HEAD]),
        *_in_every_layer(spec, _PROJECTIONS),
    ]


def _vectors(spec: ModelSpec) -> list[str]:
    names = ["input_layernorm.weight", "post_attention_layernorm.weight"]
    names += [f"{name}.bias" for name in _PROJECTIONS if name.split(".")[1] in spec.biased]
    if spec.qk_norm:
        names += ["self_attn.q_norm.weight", "self_attn.k_norm.weight"]
    return ["model.norm.weight", *_in_every_layer(spec, names)]


def _stack(parts: list[Weight]) -> Weight:
    if len(parts) == 1:
        return parts[0]
    if dense := [part for part in parts if isinstance(part, Tensor)]:
        return torch.cat(dense)
    quantized = [part for part in parts if isinstance(part, Quantized)]
    return replace(
        quantized[0],
        codes=torch.cat([part.codes for part in quantized]),
        scales=torch.cat([part.scales for part in quantized]),
        zeros=torch.cat([part.zeros for part in quantized]),
    )
