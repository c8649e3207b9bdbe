"""`Kernels` for an NVIDIA GPU. Calls are queued on the current stream, and none waits for it.

Temporaries come from torch's caching allocator, or from the graphs' shared pool when recorded.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from warmkv.gc_pause import collector_paused
from warmkv.kernels.adapters import AdapterFormat, LowRank
from warmkv.kernels.cuda import blocks, recurrence, rowwise, sampling
from warmkv.kernels.cuda.adapters import BLOCK_TOKENS, add_low_rank
from warmkv.kernels.cuda.attention import TritonAttention
from warmkv.kernels.cuda.attention_plan import Planner
from warmkv.kernels.cuda.experts import CudaExperts, Stacked
from warmkv.kernels.cuda.flash import FlashAttention
from warmkv.kernels.cuda.matmul import Matrix
from warmkv.kernels.cuda.tuning import Tuner
from warmkv.kernels.interface import (
    PLAIN_SCORING,
    Activation,
    Batch,
    BlockShapes,
    Heads,
    KVBlocks,
    Projection,
    Routing,
    Scoring,
)
from warmkv.kernels.weights import Quantized, Weight, WeightFormat, format_of, tensors_among


@dataclass(frozen=True)
class CudaLinear:
    matrix: Matrix
    bias: Tensor | None
    tuner: Tuner
    exact: bool
    input_order: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_among(*self.matrix.tensors, self.bias, self.input_order)

    def multiply(self, out: Tensor, x: Tensor, term: LowRank | None = None) -> None:
        self._multiply(out, x)
        if term:
            add_low_rank(out, x, term)

    def _multiply(self, out: Tensor, x: Tensor) -> None:
        if self.input_order is not None:
            x = x.index_select(1, self.input_order)
        # Logits go to Triton too, which stores its float32 sums without rounding them to 16 bits.
        if self.exact or self.matrix.scales is not None or out.dtype != x.dtype:
            self.matrix.multiply(out, x, self.bias, self.tuner, exact=self.exact)
        elif self.bias is None:
            torch.mm(x, self.matrix.data.T, out=out)
        else:
            torch.addmm(self.bias, x, self.matrix.data.T, out=out)

    def lookup(self, out: Tensor, token_ids: Tensor) -> None:
        self.matrix.lookup(out, token_ids)


@dataclass(frozen=True)
class CudaGatedLinear:
    gate_up: CudaLinear
    activation: Activation

    @property
    def tensors(self) -> list[Tensor]:
        return self.gate_up.tensors

    def multiply(self, out: Tensor, x: Tensor, term: LowRank | None = None) -> None:
        both = out.new_empty(len(out), 2 * out.shape[1])
        self.gate_up.multiply(both, x, term)
        rowwise.activate(out, both, self.activation)


class CudaKernels:
    add_norm = staticmethod(rowwise.add_norm)
    normalize = staticmethod(rowwise.normalize)
    gate = staticmethod(rowwise.gate)
    state_shapes = staticmethod(recurrence.state_shapes)
    recur = staticmethod(recurrence.recur)
    soft_cap = staticmethod(rowwise.soft_cap)
    rotate_and_store = staticmethod(blocks.rotate_and_store)
    sample = staticmethod(sampling.sample)
    log_sum_exp = staticmethod(sampling.log_sum_exp)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, flash: bool = False, exact: bool = False
    ) -> None:
        assert not (flash and exact)
        self.device = device
        self.dtype = dtype
        self.adapter_format = AdapterFormat(dtype, BLOCK_TOKENS)
        self.exact = exact
        self.tuner = Tuner()
        self.attention = FlashAttention() if flash else TritonAttention(self.tuner, exact)
        self.formats: set[WeightFormat] = set()  # of the weights so far, for the guard
        self.expert_formats: set[WeightFormat] = set()
        self._graph_pool: Any = None  # graphs never run side by side, so they share temporaries

    def on_host(self) -> "CudaKernels":
        return CudaKernels(torch.device("cpu"), self.dtype)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> CudaLinear:
        self.formats.add(format_of(weight, bias))
        order = weight.input_order if isinstance(weight, Quantized) else None
        order = None if order is None else order.to(self.device, copy=True)
        return CudaLinear(*self._upload(weight, bias), self.tuner, self.exact, order)

    def gated_linear(
        self, gate_up: Weight, bias: Tensor | None = None, activation: Activation = Activation.SILU
    ) -> CudaGatedLinear:
        return CudaGatedLinear(self.linear(gate_up, bias), activation)

    def experts(
        self,
        router: Projection,
        gate_ups: Iterable[Projection],
        downs: Iterable[Projection],
        routing: Routing,
        activation: Activation,
        scales: Tensor | None = None,
    ) -> CudaExperts:
        def upload(weight: Weight, bias: Tensor | None) -> tuple[Matrix, Tensor | None]:
            self.expert_formats.add(format_of(weight, bias))
            return self._upload(weight, bias)

        count = router[0].shape[0]
        gate_up, down = (Stacked.of(starmap(upload, it), count) for it in (gate_ups, downs))
        matrix, bias = self._upload(*router)
        return CudaExperts(
            matrix, bias, gate_up, down, routing, scales, activation, self.tuner, self.exact
        )

    def _upload(self, weight: Weight, bias: Tensor | None) -> tuple[Matrix, Tensor | None]:
        matrix = Matrix.upload(weight, self.device, self.dtype)
        return matrix, None if bias is None else bias.to(self.device, self.dtype, copy=True)

    def block_shapes(self, heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
        shape = blocks.block_shape(heads, block_size, dtype)
        return shape, shape

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def attention_planner(
        self, heads: Heads, block_size: int, window: int | None = None
    ) -> Planner | None:
        if isinstance(self.attention, TritonAttention):
            return self.attention.planner(heads, block_size, window)
        return None

    def attend(
        self,
        out: Tensor,
        qkv: Tensor,
        heads: Heads,
        kv: KVBlocks,
        batch: Batch,
        window: int | None,
        scoring: Scoring = PLAIN_SCORING,
    ) -> None:
        self.attention(out, qkv, heads, kv, batch, window, scoring)

    def prepare(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Also runs `calls` once: a capture may not load kernels or set cuBLAS up."""
        calls()
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(
            graph, self._graph_pool, self._capture_stream, capture_error_mode="thread_local"
        )
        # Destroying a graph, such as a discarded engine's, would invalidate a capture under way.
        with collector_paused(), capture:
            calls()
        self._graph_pool = graph.pool()
        return graph.replay

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        """Not torch's shared one: a stream's cuBLAS workspace goes with any engine's graphs."""
        return torch.cuda.Stream()
