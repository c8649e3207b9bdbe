"""The CPU's kernels behind the common interface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from warmkv.kernels.cpu import sampling, spans
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.blocks import paged, rotation_of
from warmkv.kernels.cpu.floating import attention as float_attention
from warmkv.kernels.cpu.floating import blocks as float_blocks
from warmkv.kernels.cpu.floating import linear as float_linear
from warmkv.kernels.cpu.floating import packing as float_packing
from warmkv.kernels.cpu.integer import attention as integer_attention
from warmkv.kernels.cpu.integer import blocks as integer_blocks
from warmkv.kernels.cpu.integer import linear as integer_linear
from warmkv.kernels.cpu.integer.blocks import INT16_PAIRS
from warmkv.kernels.cpu.integer.packing import pack_dense, pack_quantized
from warmkv.kernels.cpu.memory import Arena
from warmkv.kernels.cpu.norm import add_norm
from warmkv.kernels.cpu.program import Call, Program
from warmkv.kernels.cpu.workers import Workers
from warmkv.kernels.interface import Batch, BlockShapes, Heads, KVBlocks, Norm, Rotation
from warmkv.kernels.weights import Quantized, Weight, WeightFormat, format_of


@dataclass(frozen=True)
class CpuLinear:
    multiplication: Callable[[Tensor, Tensor], list[Call]]
    look_up: Callable[[Tensor, Tensor], Call]
    stream: "_Stream"

    def multiply(self, out: Tensor, x: Tensor) -> None:
        self.stream.submit(*self.multiplication(out, x))

    def lookup(self, out: Tensor, token_ids: Tensor) -> None:
        self.stream.submit(self.look_up(out, token_ids))


class _Stream:
    """Runs each call at once, or collects it while a program is being recorded."""

    def __init__(self, threads: int) -> None:
        self._workers = Workers(threads)
        self._workspace = torch.empty(0, dtype=torch.float32)
        self._recording: list[Call] | None = None

    def workspace(self, floats: int) -> Tensor:
        """Memory in which one call leaves a result for the next.

        Recordings keep the smaller ones that they were given. Doubling bounds the sum of those.
        """
        if floats > len(self._workspace):
            self._workspace = torch.empty(
                max(floats, 2 * len(self._workspace)), dtype=torch.float32
            )
        return self._workspace

    def submit(self, *calls: Call) -> None:
        if self._recording is None:
            self._workers.run(Program(list(calls)))
        else:
            self._recording += calls

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        self._recording = []
        try:
            calls()
            return partial(self._workers.run, Program(self._recording))
        finally:
            self._recording = None


class CpuKernels:
    """For one thread at a time. Kernels take raw addresses, and trust shapes and indices."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads: int, arithmetic: Arithmetic = Arithmetic.FLOAT32) -> None:
        """`arithmetic` is that of the weights. Attention follows the dtype of its blocks."""
        self.arithmetic = arithmetic
        self.formats: set[WeightFormat] = set()  # of the weights so far, for the guard
        self._stream = _Stream(threads)
        self._threads = threads
        self._arena = Arena()

    def linear(self, weight: Weight, bias: Tensor | None = None) -> CpuLinear:
        return self._linear(weight, bias, gated=False)

    def gated_linear(self, gate_up: Weight, bias: Tensor | None = None) -> CpuLinear:
        return self._linear(gate_up, bias, gated=True)

    def _linear(self, weight: Weight, bias: Tensor | None, *, gated: bool) -> CpuLinear:
        self.formats.add(format_of(weight, bias))
        if self.arithmetic is Arithmetic.FLOAT32:
            floats = float_packing.pack(weight, bias, self._arena, gated=gated)
            multiply = partial(float_linear.multiply, floats, self._threads, gated)
            return CpuLinear(multiply, partial(float_linear.lookup, floats), self._stream)
        if isinstance(weight, Quantized):
            takes_int8 = weight.allows_int8_inputs and self.arithmetic is Arithmetic.INT8
            rounded = torch.int8 if takes_int8 else torch.int16
            panels = pack_quantized(weight, bias, self._arena, rounded, gated=gated)
        else:
            panels = pack_dense(weight, bias, self._arena, self._stream.submit, gated=gated)
        multiply = partial(
            integer_linear.multiply, panels, self._threads, self._stream.workspace, gated
        )
        return CpuLinear(multiply, partial(integer_linear.lookup, panels), self._stream)

    def block_shapes(self, heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
        shapes = integer_blocks.block_shapes if dtype == INT16_PAIRS else float_blocks.block_shapes
        return shapes(heads, block_size)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return Arena().take(shape, dtype)

    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        self._stream.submit(add_norm(out, residual, delta, norm))

    def rotate_and_store(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
    ) -> None:
        layout = integer_blocks if kv.keys.dtype == INT16_PAIRS else float_blocks
        arguments = rotation_of(paged(qkv, heads, kv, batch), rotation)
        self._stream.submit(layout.rotate_and_store.call(arguments, len(qkv), spans.MAX_HEAD_SIZE))

    def attend(
        self, out: Tensor, qkv: Tensor, heads: Heads, kv: KVBlocks, batch: Batch, window: int | None
    ) -> None:
        # Decodes come first. Sharing tasks with a prompt's tokens, a few would hold most keys.
        lead = len(batch.block_table) - 1 if batch.longest_query > 1 else 0
        stream, threads = self._stream, self._threads
        for part in [slice(lead), slice(lead, None)] if lead else [slice(None)]:
            source = paged(qkv[part], heads, kv, batch)._replace(
                positions=batch.positions[part], sequence_ids=batch.sequence_ids[part]
            )
            work = spans.divide(out[part], source, window, threads)
            if kv.keys.dtype == INT16_PAIRS:
                stream.submit(*integer_attention.attend(work, threads, stream.workspace))
            else:
                stream.submit(float_attention.attend(work, threads))

    def sample(self, tokens: Tensor, logits: Tensor, controls: Tensor) -> None:
        self._stream.submit(sampling.sample(tokens, logits, controls))

    def log_sum_exp(self, out: Tensor, logits: Tensor) -> None:
        self._stream.submit(sampling.log_sum_exp(out, logits))

    def prepare(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self.record(calls)

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self._stream.record(calls)
