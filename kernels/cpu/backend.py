"""The CPU's kernels behind the common interface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from warmkv.kernels.cpu import attention, linear, sampling
from warmkv.kernels.cpu.memory import Arena
from warmkv.kernels.cpu.norm import add_norm
from warmkv.kernels.cpu.pages import page_shapes, paged, rotate_and_store
from warmkv.kernels.cpu.panels import Panels, pack
from warmkv.kernels.cpu.program import Call, Program
from warmkv.kernels.cpu.workers import Workers
from warmkv.kernels.interface import Batch, Heads, Norm, Pages, Rotation
from warmkv.kernels.weights import Weight


@dataclass(frozen=True)
class CpuLinear:
    panels: Panels
    gated: bool
    submit: Callable[[Call], None]

    def multiply(self, out: Tensor, x: Tensor) -> None:
        self.submit(linear.multiply(out, x, self.panels, gated=self.gated))

    def lookup(self, out: Tensor, token_ids: Tensor) -> None:
        self.submit(linear.lookup(out, token_ids, self.panels))


class _Stream:
    """Runs each call at once, or collects it while a program is being recorded."""

    def __init__(self, threads: int) -> None:
        self._workers = Workers(threads)
        self._recording: list[Call] | None = None

    def submit(self, call: Call) -> None:
        if self._recording is None:
            self._workers.run(Program([call]))
        else:
            self._recording.append(call)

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

    def __init__(self, threads: int) -> None:
        self._stream = _Stream(threads)
        self._threads = threads
        self._arena = Arena()

    def linear(self, weight: Weight, bias: Tensor | None = None) -> CpuLinear:
        return CpuLinear(pack(weight, bias, self._arena, gated=False), False, self._stream.submit)

    def gated_linear(self, gate_up: Weight, bias: Tensor | None = None) -> CpuLinear:
        return CpuLinear(pack(gate_up, bias, self._arena, gated=True), True, self._stream.submit)

    def page_shapes(self, heads: Heads, page_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return page_shapes(heads, page_size)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return Arena().take(shape, dtype)

    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        self._stream.submit(add_norm(out, residual, delta, norm))

    def rotate_and_store(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, pages: Pages, batch: Batch
    ) -> None:
        target = paged(qkv, heads, pages, batch)
        self._stream.submit(rotate_and_store(target, rotation, qkv.shape[0]))

    def attend(
        self, out: Tensor, qkv: Tensor, heads: Heads, pages: Pages, batch: Batch, window: int | None
    ) -> None:
        self._stream.submit(
            attention.attend(out, paged(qkv, heads, pages, batch), window, self._threads)
        )

    def sample(self, tokens: Tensor, logits: Tensor, controls: Tensor) -> None:
        self._stream.submit(sampling.sample(tokens, logits, controls))

    def log_sum_exp(self, out: Tensor, logits: Tensor) -> None:
        self._stream.submit(sampling.log_sum_exp(out, logits))

    def prepare(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self.record(calls)

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self._stream.record(calls)
