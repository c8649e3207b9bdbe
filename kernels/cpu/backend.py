"""The CPU's kernels behind the common interface."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import starmap

import torch
from torch import Tensor

from warmkv.kernels.adapters import AdapterFormat, LowRank
from warmkv.kernels.cpu import adapters, recurrence, rowwise, sampling, spans
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.blocks import paged, rotation_of
from warmkv.kernels.cpu.experts import CpuExperts, Multiplication, stack
from warmkv.kernels.cpu.floating import attention as float_attention
from warmkv.kernels.cpu.floating import blocks as float_blocks
from warmkv.kernels.cpu.floating import linear as float_linear
from warmkv.kernels.cpu.floating import packing as float_packing
from warmkv.kernels.cpu.integer import attention as integer_attention
from warmkv.kernels.cpu.integer import blocks as integer_blocks
from warmkv.kernels.cpu.integer import layout as integer_layout
from warmkv.kernels.cpu.integer import linear as integer_linear
from warmkv.kernels.cpu.integer.blocks import PAIRS
from warmkv.kernels.cpu.integer.packing import pack_dense, pack_quantized
from warmkv.kernels.cpu.memory import Arena, Workspace
from warmkv.kernels.cpu.panels import Addend, Groups
from warmkv.kernels.cpu.program import Call, Program
from warmkv.kernels.cpu.target import TILE_ROWS
from warmkv.kernels.cpu.workers import Workers
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.interface import (
    PLAIN_BRANCH,
    PLAIN_SCORING,
    Activation,
    Batch,
    BlockShapes,
    Branch,
    Gate,
    Heads,
    KVBlocks,
    Norm,
    Projection,
    RecurrentWeights,
    Rotation,
    Routing,
    Scoring,
    StateShapes,
    StateSlots,
)
from warmkv.kernels.weights import Quantized, Weight, WeightFormat, format_of, tensors_among

Panels = float_packing.Panels | integer_layout.Panels

_NO_ACTIVATION = 0


@dataclass(frozen=True)
class CpuLinear:
    multiplication: Multiplication
    look_up: Callable[[Tensor, Tensor], Call]
    stream: "_Stream"
    tensors: list[Tensor]
    addends: Workspace

    def multiply(self, out: Tensor, x: Tensor, term: LowRank | None = None) -> None:
        if term is None:
            self.stream.submit(*self.multiplication(out, x))
        else:
            addend, call = adapters.low_rank(x, term, self.addends)
            self.stream.submit(call, *self.multiplication(out, x, addend=addend))

    def lookup(self, out: Tensor, token_ids: Tensor) -> None:
        self.stream.submit(self.look_up(out, token_ids))


class _Stream:
    """Runs each call at once, or collects it while a program is being recorded."""

    def __init__(self, threads: int) -> None:
        self._workers = Workers(threads)
        self._recording: list[Call] | None = None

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
        # Reading adapters is most of their cost, and float16 is about as fine as 12-bit weights.
        is_float = arithmetic is Arithmetic.FLOAT32
        self.adapter_format = AdapterFormat(torch.float32 if is_float else torch.float16, TILE_ROWS)
        self.formats: set[WeightFormat] = set()  # of the weights so far, for the guard
        self.expert_formats: set[WeightFormat] = set()
        self._stream = _Stream(threads)
        self._threads = threads
        self._arena = Arena()
        self._workspace = Workspace()  # within one matmul, attention or recurrence
        self._mlp_workspace = Workspace()  # around matmuls
        self._addends = Workspace()

    def on_host(self) -> "CpuKernels":
        return CpuKernels(self._threads, self.arithmetic)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> CpuLinear:
        return self._linear(weight, bias, _NO_ACTIVATION)

    def gated_linear(
        self, gate_up: Weight, bias: Tensor | None = None, activation: Activation = Activation.SILU
    ) -> CpuLinear:
        return self._linear(gate_up, bias, int(activation))

    def experts(
        self,
        router: Projection,
        gate_ups: Iterable[Projection],
        downs: Iterable[Projection],
        routing: Routing,
        activation: Activation,
        scales: Tensor | None = None,
    ) -> CpuExperts:
        count, inputs = router[0].shape[0], []

        def stacked(projections: Iterable[Projection], activation: int) -> Panels:
            def pack(weight: Weight, bias: Tensor | None) -> Panels:
                self.expert_formats.add(format_of(weight, bias))
                inputs.append(weight.shape[1])
                return self._pack(weight, bias, Arena(), activation)

            return stack(starmap(pack, projections), count, self._arena)

        # In float32, since a small error here sends a token to another expert.
        exact = float_packing.pack(*router, self._arena, gated=False)
        gate_up, down = stacked(gate_ups, int(activation)), stacked(downs, _NO_ACTIVATION)
        return CpuExperts(
            self._multiplication(exact, _NO_ACTIVATION),
            self._multiplication(gate_up, int(activation)),
            self._multiplication(down, _NO_ACTIVATION),
            count,
            inputs[-1],
            routing,
            scales,
            self._mlp_workspace,
            self._stream.submit,
            tensors_among(*exact, *gate_up, *down),
        )

    def _linear(self, weight: Weight, bias: Tensor | None, activation: int) -> CpuLinear:
        self.formats.add(format_of(weight, bias))
        panels = self._pack(weight, bias, self._arena, activation)
        multiply = self._multiplication(panels, activation)
        tensors = tensors_among(*panels)
        if isinstance(weight, Quantized) and weight.input_order is not None:
            tensors.append(order := weight.input_order.clone())
            multiply = partial(_in_order, multiply, order, self._mlp_workspace)
        if isinstance(panels, float_packing.Panels):
            look_up = partial(float_linear.lookup, panels)
        else:
            look_up = partial(integer_linear.lookup, panels)
        return CpuLinear(multiply, look_up, self._stream, tensors, self._addends)

    def _pack(self, weight: Weight, bias: Tensor | None, arena: Arena, activation: int) -> Panels:
        gated = activation != _NO_ACTIVATION
        if self.arithmetic is Arithmetic.FLOAT32:
            return float_packing.pack(weight, bias, arena, gated=gated)
        if not isinstance(weight, Quantized):
            return pack_dense(weight, bias, arena, self._stream.submit, gated=gated)
        takes_int8 = weight.allows_int8_inputs and self.arithmetic is Arithmetic.INT8
        rounded = torch.int8 if takes_int8 else torch.int16
        return pack_quantized(weight, bias, arena, rounded, gated=gated)

    def _multiplication(self, panels: Panels, activation: int) -> Multiplication:
        if isinstance(panels, float_packing.Panels):
            return partial(float_linear.multiply, panels, self._threads, activation)
        return partial(integer_linear.multiply, panels, self._threads, self._workspace, activation)

    def block_shapes(self, heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
        if dtype in PAIRS:
            return integer_blocks.block_shapes(heads, block_size, dtype)
        return float_blocks.block_shapes(heads, block_size)

    def state_shapes(self, shape: Recurrence, most_drafts: int) -> StateShapes:
        return recurrence.state_shapes(shape, most_drafts)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return Arena().take(shape, dtype)

    def add_norm(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm | None,
        branch: Branch = PLAIN_BRANCH,
    ) -> None:
        self._stream.submit(rowwise.add_norm(out, residual, delta, norm, branch))

    def normalize(self, x: Tensor, norm: Norm) -> None:
        self.add_norm(x, x, None, norm)

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, kind: Gate, scale: float = 1.0) -> None:
        self._stream.submit(rowwise.gate(out, x, gates, kind, scale))

    def recur(
        self,
        out: Tensor,
        qkv: Tensor,
        steps: Tensor,
        weights: RecurrentWeights,
        state: StateSlots,
        batch: Batch,
    ) -> None:
        calls = recurrence.recur(out, qkv, steps, weights, state, batch, self._workspace)
        self._stream.submit(*calls)

    def rotate_and_store(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
    ) -> None:
        layout = integer_blocks if kv.keys.dtype in PAIRS else float_blocks
        if qkv.shape[1] == heads.query * heads.size:
            heads = heads._replace(kv=0)
        arguments = rotation_of(paged(qkv, heads, kv, batch), rotation)
        self._stream.submit(layout.rotate_and_store.call(arguments, len(qkv), spans.MAX_HEAD_SIZE))

    def attention_planner(self, heads: Heads, block_size: int, window: int | None = None) -> None:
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
        # Decodes come first. Sharing tasks with a prompt's tokens, a few would hold most keys.
        lead = len(batch.block_table) - 1 if batch.longest_query > 1 else 0
        stream, threads = self._stream, self._threads
        for part in [slice(lead), slice(lead, None)] if lead else [slice(None)]:
            source = paged(qkv[part], heads, kv, batch)._replace(
                positions=batch.positions[part], sequence_ids=batch.sequence_ids[part]
            )
            work = spans.divide(out[part], source, window, scoring, threads)
            if kv.keys.dtype in PAIRS:
                stream.submit(*integer_attention.attend(work, threads, self._workspace))
            else:
                stream.submit(float_attention.attend(work, threads))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._stream.submit(rowwise.soft_cap(logits, cap))

    def sample(self, tokens: Tensor, logits: Tensor, controls: Tensor) -> None:
        self._stream.submit(sampling.sample(tokens, logits, controls))

    def log_sum_exp(self, out: Tensor, logits: Tensor) -> None:
        self._stream.submit(sampling.log_sum_exp(out, logits))

    def prepare(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self.record(calls)

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self._stream.record(calls)


def _in_order(
    multiply: Multiplication,
    order: Tensor,
    workspace: Workspace,
    out: Tensor,
    x: Tensor,
    groups: Groups | None = None,
    addend: Addend | None = None,
) -> list[Call]:
    [ordered] = workspace.cut(x.shape)
    return [rowwise.reorder(ordered, x, order), *multiply(out, ordered, groups, addend)]
