"""Hands the decoder a checkpoint's weights one matrix at a time, by their Hugging Face names."""

import contextlib
import ctypes
import itertools
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from warmkv.engine.errors import StartupError
from warmkv.engine.models.formats import LAYOUTS, int8, mxfp4
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.models.tensor_files import TensorFiles, in_slices
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.interface import Projection
from warmkv.kernels.weights import Quantized, Weight, format_of

logger = logging.getLogger(__name__)

LOG_PERIOD_S = 3.0
_MATRICES_PER_TRIM = 4  # about a layer; pages that were given back take time to fault in again
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
LAYER_EMBEDDING = "model.embed_tokens_per_layer"
# Rotary frequencies follow from the config, and activations and KV are not quantized by the file's
# scales. A packed head is left over where the embeddings are tied. `mtp` only drafts tokens.
_NEEDLESS = re.compile(
    r"rotary_emb\.|\.((input|output|act|activation|[qkv]|kv)_scale|weight_shape)$"
    r"|^lm_head\.(?!bias)|^mtp\."
)


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor, such as a norm's weight or a bias, by its full name."""

    def matrix(self, outputs: dict[str, int], inputs: int, *, is_precise: bool = False) -> Weight:
        """The weights of some modules, given with their numbers of outputs, stacked in order.

        The setting `quantization` leaves a precise one as it is.
        """

    def stacked_experts(
        self, module: str, shape: tuple[int, int, int], *, has_bias: bool
    ) -> Iterator[Projection]:
        """One by one, where one tensor holds them all. `shape` is experts, outputs and inputs."""

    def skip(self, prefixes: Iterable[str]) -> None:
        """The model never reads the tensors whose names begin so, if there are any."""

    def finish(self) -> None:
        """All that the model needs has been taken."""


class CheckpointWeights:
    def __init__(
        self, spec: ModelSpec, settings: EngineSettings, tensors: Mapping[str, Tensor] | None = None
    ) -> None:
        """`tensors` take the place of the checkpoint's files."""
        self._spec = spec
        self._quantization = settings.quantization
        source = spec.checkpoint.weight_files() if tensors is None else tensors
        self._files = TensorFiles(source, is_multimodal=spec.is_multimodal)
        self._progress = _Progress(len(self._files))
        self._handed_out = itertools.count(1)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._files.read(name, shape)

    def matrix(self, outputs: dict[str, int], inputs: int, *, is_precise: bool = False) -> Weight:
        self._pause()
        parts = [self._read(name, (size, inputs), is_precise) for name, size in outputs.items()]
        formats = (format_of(part, None) for part in parts)
        if len({form._replace(scale_dtype=None, dense_dtype=None) for form in formats}) > 1:
            raise StartupError(
                f"{', '.join(outputs)} are multiplied as one, so all or none must be quantized."
            )
        orders = [it.input_order for it in parts if isinstance(it, Quantized)]
        if any(it is not None and not torch.equal(it, orders[0]) for it in orders):  # type: ignore[arg-type]
            raise StartupError(
                f"{', '.join(outputs)} are multiplied as one, so they need one activation order."
            )
        return _stack(parts)

    def stacked_experts(
        self, module: str, shape: tuple[int, int, int], *, has_bias: bool
    ) -> Iterator[Projection]:
        count, outputs, inputs = shape

        def read_dense(expert: int) -> Tensor:
            if self._spec.interleaves_gate_up:
                return self._files.read(module, (count, inputs, outputs))[expert].T.contiguous()
            return self._files.read(module if module in self else f"{module}.weight", shape)[expert]

        for expert in range(count):
            self._pause()
            bias = (
                self._files.read(f"{module}_bias", (count, outputs))[expert] if has_bias else None
            )
            if f"{module}_blocks" in self._files and self._spec.packing:
                yield mxfp4.unpack_expert(self._files, module, shape, expert), bias
            else:
                yield self._rounded(partial(read_dense, expert), allows_int8_inputs=True), bias

    def skip(self, prefixes: Iterable[str]) -> None:
        starts = tuple(prefixes)
        self._files.unread -= {name for name in self._files.unread if name.startswith(starts)}

    def finish(self) -> None:
        """A tensor that nothing has read stands for a computation that we would leave out."""
        self._progress.show(len(self._files))
        self._progress.close()
        if unused := [name for name in self._files.unread if not _NEEDLESS.search(name)]:
            raise StartupError(
                f"The checkpoint has the tensor {min(unused)!r}, which its config does not "
                f"explain ({len(unused)} such in all)."
            )

    def _pause(self) -> None:
        self._progress.show(len(self._files) - len(self._files.unread))
        if next(self._handed_out) % _MATRICES_PER_TRIM == 0:
            _return_freed_memory()

    def _read(self, module: str, shape: tuple[int, int], is_precise: bool) -> Weight:
        is_vocabulary = module in (EMBEDDING, HEAD, LAYER_EMBEDDING)
        module = self._stored_as(module) if module in (EMBEDDING, HEAD) else module
        if (packing := self._spec.packing) and (
            packed := LAYOUTS[packing.layout].unpack(self._files, module, shape, packing)
        ):
            return packed
        read = partial(self._files.read, f"{module}.weight", shape)
        # The head's input alone would cause a third of the error of 8-bit activations.
        return read() if is_precise else self._rounded(read, allows_int8_inputs=not is_vocabulary)

    def _rounded(self, read: Callable[[], Tensor], *, allows_int8_inputs: bool) -> Weight:
        if self._quantization is None:
            return read()
        outputs, inputs = read().shape
        if self._quantization == "int8":
            return int8.quantize_slices(in_slices(read), (outputs, inputs), None)
        rounded = int8.quantize_slices(in_slices(read), (outputs, inputs), int8.W8A8_GROUP)
        return replace(rounded, allows_int8_inputs=allows_int8_inputs)

    def _stored_as(self, module: str) -> str:
        """Exporters store tied embeddings under either name, or under both."""
        spec, files = self._spec, self._files
        stored = [name for name in (EMBEDDING, HEAD) if f"{name}.weight" in files]
        if not spec.tied_embeddings:
            # A multimodal config may tie them outside of its text part.
            has_head = any(name.startswith(HEAD) for name in files.unread)
            return EMBEDDING if spec.is_multimodal and not has_head else module
        if len(stored) == 2:
            shape = spec.vocab_size, spec.hidden_size
            copies = (in_slices(partial(files.read, f"{name}.weight", shape)) for name in stored)
            if not all(map(torch.equal, *copies)):
                raise StartupError(
                    "The model's config sets tie_word_embeddings, but lm_head.weight differs "
                    "from the embeddings. Set it to false if the head was trained apart."
                )
        return stored[0] if stored else EMBEDDING


class _Progress:
    """A bar on a terminal; elsewhere, such as in a replica, an occasional log line."""

    def __init__(self, tensors: int) -> None:
        self._total, self._logged_at = tensors, time.monotonic()
        self._bar = tqdm(
            desc="Loading weights", total=tensors, unit=" tensors", leave=False, disable=None
        )
        self.close = self._bar.close

    def show(self, done: int) -> None:
        self._bar.update(done - self._bar.n)
        if self._bar.disable and time.monotonic() - self._logged_at >= LOG_PERIOD_S:
            logger.info("Loading weights: %d of %d tensors.", done, self._total)
            self._logged_at = time.monotonic()


@contextlib.contextmanager
def on_all_cores(threads: int) -> Iterator[None]:
    """Ray gives torch one thread in a replica that has a GPU, too few to unpack a large model."""
    usual = torch.get_num_threads()
    torch.set_num_threads(max(usual, threads))
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _return_freed_memory() -> None:
    """Gives the system the pages that earlier matrices passed through.

    Small objects that stay split the holes that their copies leave in glibc's heap, so the next
    matrix may not fit them. Those holes would add up to a quarter of a small model's size.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _stack(parts: list[Weight]) -> Weight:
    if len(parts) == 1:
        return parts[0]
    if dense := [part for part in parts if isinstance(part, Tensor)]:
        return torch.cat(dense)
    quantized = [part for part in parts if isinstance(part, Quantized)]
    zeros = [part.zeros for part in quantized if part.zeros is not None]
    return replace(
        quantized[0],
        codes=torch.cat([part.codes for part in quantized]),
        scales=torch.cat([part.scales for part in quantized]),
        zeros=torch.cat(zeros) if zeros else None,
    )
