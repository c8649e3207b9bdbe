"""The part of a layer in which a token sees earlier ones: attention, or a recurrence.

A mixer is called with its input in `x`, and leaves its output there. With `kv_only` it stops once
the cache is written.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from warmkv.engine.models.adapted_modules import LayerModules, channel_order
from warmkv.engine.models.parts import Parts
from warmkv.engine.models.spec import Attention
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.interface import (
    Batch,
    Gate,
    KVBlocks,
    LayerCache,
    Norm,
    RecurrentWeights,
    Rotation,
    Scoring,
    StateSlots,
)


class AttentionMixer:
    def __init__(self, parts: Parts, layer: int, shape: Attention, modules: LayerModules) -> None:
        spec, prefix = parts.spec, f"model.layers.{layer}.self_attn."
        self._kernels, self._heads, self._window = parts.kernels, shape.heads, shape.window
        self._source = layer if shape.kv_source is None else shape.kv_source
        self._in = parts.matmul(modules.mixer_in, "qkv")
        self._out = parts.matmul(modules.mixer_out, "attention_out")
        size = shape.heads.size
        queries, keys = shape.heads.query * size, shape.heads.kv * size
        self._gates = queries if spec.gates_attention else 0
        self._projected = parts.buffer("projected", sum(it.width for it in modules.mixer_in))
        self._mixed = parts.buffer("mixed", queries)

        query_norm = key_norm = value_norm = None
        self._projection_norms: list[tuple[slice, Norm]] = []
        if spec.qk_norm == "projection":
            self._projection_norms = [
                (slice(queries), parts.norm(f"{prefix}q_norm", queries)),
                (slice(queries, queries + keys), parts.norm(f"{prefix}k_norm", keys)),
            ]
        elif spec.qk_norm == "head":
            query_norm = parts.norm(f"{prefix}q_norm", size)
            key_norm = parts.norm(f"{prefix}k_norm", size) if self._source == layer else None
        if self._source != layer:  # published checkpoints have these all the same
            parts.weights.skip(f"{prefix}{it}." for it in ("k_proj", "v_proj", "k_norm"))
        elif spec.normalizes_values:
            value_norm = Norm(torch.ones(size, device=parts.kernels.device), spec.norm_epsilon)
        self._rotation = Rotation(
            parts.table(spec.rope_of(layer)), query_norm, key_norm, value_norm
        )
        sinks = None
        if spec.has_sinks:
            sinks = parts.upload(parts.read(f"{prefix}sinks", shape.heads.query))
        self._scoring = Scoring(spec.attention_scale, spec.attention_soft_cap, sinks)

    def __call__(self, x: Tensor, batch: Batch, cache: Sequence[LayerCache], kv_only: bool) -> None:
        kernels, heads, blocks = self._kernels, self._heads, cache[self._source]
        assert isinstance(blocks, KVBlocks)
        batch, mixed = batch.with_table(blocks.table), self._mixed[: len(x)]
        gates, qkv = self._in(self._projected, x, batch).tensor_split([self._gates], dim=1)
        for columns, norm in self._projection_norms:
            kernels.normalize(qkv[:, columns], norm)
        kernels.rotate_and_store(qkv, heads, self._rotation, blocks, batch)
        if kv_only:
            return
        kernels.attend(mixed, qkv, heads, blocks, batch, self._window, self._scoring)
        if self._gates:
            kernels.gate(mixed, mixed, gates, Gate.SIGMOID)
        self._out(x, mixed, batch)


class RecurrentMixer:
    def __init__(self, parts: Parts, layer: int, shape: Recurrence, modules: LayerModules) -> None:
        self._kernels, self._layer = parts.kernels, layer
        self._in = parts.matmul(modules.mixer_in, "recurrent")
        self._out = parts.matmul(modules.mixer_out, "recurrent")
        self._steps = None
        if modules.steps:  # a few rows, whose errors add up over a whole context
            self._steps = parts.matmul(modules.steps, "recurrent", is_precise=True)
        self._projected = parts.buffer("projected", sum(it.width for it in modules.mixer_in))
        self._step_logits = parts.buffer("steps", 2 * shape.value_heads)
        self._mixed = parts.buffer("mixed", shape.values)

        prefix = f"model.layers.{layer}.{parts.spec.names.recurrent}."
        self._weights = _load_recurrence(parts, prefix, shape)
        # The delta rule has one norm that serves each head, and Mamba-2 one for each key head.
        count, size = (
            (1, shape.value_size) if shape.rule == "delta" else (shape.key_heads, shape.values)
        )
        weights = parts.read(f"{prefix}norm.weight", size).chunk(count)
        self._norms = [Norm(parts.upload(it), parts.spec.norm_epsilon) for it in weights]

    def __call__(self, x: Tensor, batch: Batch, cache: Sequence[LayerCache], kv_only: bool) -> None:
        kernels, shape, state = self._kernels, self._weights.shape, cache[self._layer]
        assert isinstance(state, StateSlots)
        edges, mixed = [shape.channels, shape.channels + shape.values], self._mixed[: len(x)]
        qkv, gates, steps = self._in(self._projected, x, batch).tensor_split(edges, dim=1)
        if self._steps:
            steps = self._steps(self._step_logits, x, batch)
        kernels.recur(mixed, qkv, steps, self._weights, state, batch)
        if kv_only:
            return
        if shape.rule == "delta":
            kernels.normalize(mixed.view(-1, shape.value_size), *self._norms)
        kernels.gate(mixed, mixed, gates, Gate.SILU)
        if shape.rule == "mamba2":
            for columns, norm in zip(mixed.chunk(shape.key_heads, 1), self._norms, strict=True):
                kernels.normalize(columns, norm)
        self._out(x, mixed, batch)


def _load_recurrence(parts: Parts, prefix: str, shape: Recurrence) -> RecurrentWeights:
    heads, order = shape.value_heads, torch.from_numpy(channel_order(shape))
    convolution = parts.read(f"{prefix}conv1d.weight", shape.channels, 1, shape.taps)[order, 0].T
    bias, skips = torch.zeros(shape.channels), torch.zeros(heads)
    if "convolution" in parts.spec.biased:
        bias = parts.read(f"{prefix}conv1d.bias", shape.channels)[order]
    if shape.rule == "mamba2":
        skips = parts.read(f"{prefix}D", heads)
    step_bias = parts.read(f"{prefix}dt_bias", heads)
    # Rounded from float64, so that the last bit does not depend on which CPU loads the model.
    rates = -parts.read(f"{prefix}A_log", heads).double().exp().float()
    return RecurrentWeights(shape, *map(parts.upload, (convolution, bias, step_bias, rates, skips)))
