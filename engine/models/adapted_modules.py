"""The modules side by side in each of a layer's matmuls, which an adapter may change.

The loader, adapters and the count of parameters all follow this one layout. Imports no torch.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmkv.engine.models.spec import Attention, ModelSpec
from warmkv.kernels.dimensions import Recurrence

Rows = NDArray[np.intp]


class Module(NamedTuple):
    number: int  # its place in an adapter's slot
    name: str
    outputs: int  # in the checkpoint
    inputs: int
    order: Rows | None = None  # the checkpoint's row for each of the decoder's

    @property
    def rows(self) -> Rows:
        return np.arange(self.outputs) if self.order is None else self.order

    @property
    def width(self) -> int:
        """In the decoder, which may take a row twice."""
        return self.outputs if self.order is None else len(self.order)


class LayerModules(NamedTuple):
    """A layer lacks the matmuls that are empty. Routed experts are not among these."""

    # Attention: any gates, queries, keys, values.
    # A recurrence: queries, keys, values, gates, and Mamba-2's steps.
    mixer_in: list[Module]
    steps: list[Module]  # the delta rule's, apart because quantized checkpoints leave them dense
    mixer_out: list[Module]
    gate_up: list[Module]
    down: list[Module]
    shared_gate: list[Module]


class _Matmul(NamedTuple):
    names: Sequence[str] = ()  # one for each of `outputs`, or one for all
    outputs: Sequence[int] = ()
    inputs: int = 0
    order: Rows | None = None  # over all its modules, each of which keeps its place


def layer_modules(spec: ModelSpec) -> list[LayerModules]:
    layers, numbers = [], itertools.count()
    for layer, mixer in enumerate(spec.mixers):
        mixing = (
            _attention(spec, mixer) if isinstance(mixer, Attention) else _recurrent(spec, mixer)
        )
        matmuls = *mixing, *_mlp(spec, layer)
        layers.append(LayerModules(*(list(_split(it, layer, numbers)) for it in matmuls)))
    return layers


def all_modules(spec: ModelSpec) -> list[Module]:
    return [module for layer in layer_modules(spec) for matmul in layer for module in matmul]


def _split(matmul: _Matmul, layer: int, numbers: Iterator[int]) -> Iterator[Module]:
    names, outputs, inputs, order = matmul
    first = 0
    for name, count in zip(names, [sum(outputs)] if len(names) == 1 else outputs, strict=True):
        own = None if order is None else order[(order >= first) & (order < first + count)] - first
        yield Module(next(numbers), f"layers.{layer}.{name}", count, inputs, own)
        first += count


def _attention(spec: ModelSpec, attention: Attention) -> tuple[_Matmul, ...]:
    (query_heads, kv_heads, size), names = attention.heads, spec.names.qkv
    queries, keys = query_heads * size, kv_heads * size
    outputs, order = [queries, keys, keys], None
    if attention.kv_source is not None:
        names, outputs = names[:1], outputs[:1]
    elif spec.full_values_are_keys and attention.window is None:
        names, outputs = names[:2], outputs[:2]
        order = np.r_[: queries + keys, queries : queries + keys]
    elif spec.gates_attention:  # stored as each head's query, then its gate
        outputs[0] *= 2
        by_head = np.arange(2 * queries).reshape(query_heads, 2, size)
        order = np.r_[by_head[:, 1].ravel(), by_head[:, 0].ravel(), 2 * queries : sum(outputs)]
    elif spec.rotates_neighbours:
        # They move half of the rotated elements apart. Queries and keys change alike, so their
        # dot products stay.
        order = np.arange(sum(outputs))
        rotating = order.reshape(-1, size)[:-kv_heads, : spec.rope.size]
        rotating[:] = np.concatenate([rotating[:, 0::2], rotating[:, 1::2]], axis=1)
    out = _Matmul([spec.names.attention_out], [spec.hidden_size], queries)
    return _Matmul(names, outputs, spec.hidden_size, order), _Matmul(), out


def _recurrent(spec: ModelSpec, shape: Recurrence) -> tuple[_Matmul, ...]:
    names, hidden, heads = spec.names, spec.hidden_size, shape.value_heads
    out = _Matmul([f"{names.recurrent}.out_proj"], [hidden], shape.values)
    wide, narrow = (
        [f"{names.recurrent}.{it}" for it in modules]
        for modules in (names.recurrent_in, names.recurrent_steps)
    )
    outputs, gated = [shape.channels, shape.values], shape.channels + shape.values
    if shape.rule == "mamba2":  # stored as gates, channels, steps
        order = np.r_[shape.values + channel_order(shape), : shape.values, gated : gated + heads]
        return _Matmul(wide, [*outputs, heads], hidden, order), _Matmul(), out
    if len(wide) > 1:
        return _Matmul(wide, outputs, hidden), _Matmul(narrow, [heads, heads], hidden), out
    parts = shape.keys, shape.keys, shape.values, shape.values
    return (
        _Matmul(wide, outputs, hidden, _from_key_heads(shape, parts)),
        _Matmul(narrow, [heads, heads], hidden, _from_key_heads(shape, (heads, heads))),
        out,
    )


def channel_order(shape: Recurrence) -> Rows:
    """The checkpoint's channel for each of ours. Mamba-2 stores values, keys, queries."""
    if shape.rule == "delta":
        return np.arange(shape.channels)
    queries = shape.values + shape.keys
    order: Rows = np.r_[queries : shape.channels, shape.values : queries, : shape.values]
    return order


def _from_key_heads(shape: Recurrence, parts: Sequence[int]) -> Rows:
    """Where one module has several parts, it stores them key head by key head."""
    by_head = np.arange(sum(parts)).reshape(shape.key_heads, -1)
    edges = np.cumsum(parts[:-1]) // shape.key_heads
    return np.concatenate([part.ravel() for part in np.split(by_head, edges, axis=1)])


def _mlp(spec: ModelSpec, layer: int) -> tuple[_Matmul, ...]:
    names, hidden, inner = spec.names, spec.hidden_size, spec.dense_size(layer)
    if not inner:
        return _Matmul(), _Matmul(), _Matmul()
    gate_up, down, gate = names.gate_up, names.down, _Matmul()
    if spec.experts_of(layer) and names.shared_gate:
        gate_up, down = names.shared_gate_up, names.shared_down
        gate = _Matmul([names.shared_gate], [1], hidden)
    return _Matmul(gate_up, [inner, inner], hidden), _Matmul([down], [hidden], inner), gate
