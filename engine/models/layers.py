"""Loads one layer's weights into a device's kernels, as a `ModelSpec` names and arranges them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from warmkv.engine.errors import StartupError
from warmkv.engine.models.loader import WeightSource
from warmkv.engine.models.spec import Experts, ModelSpec, Rope
from warmkv.kernels.interface import (
    Activation,
    Branch,
    GatedLinear,
    Kernels,
    Linear,
    Mlp,
    Norm,
    Projection,
    Rotation,
    Routing,
    Scoring,
)
from warmkv.kernels.weights import format_of, select_outputs


@dataclass(frozen=True)
class DenseMlp:
    gate_up: GatedLinear
    down: Linear
    buffer: Tensor

    def multiply(self, out: Tensor, x: Tensor) -> None:
        gated = self.buffer[: len(x)]
        self.gate_up.multiply(gated, x)
        self.down.multiply(out, gated)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    projection_norms: list[tuple[slice, Norm]]  # of some columns of `qkv`
    rotation: Rotation
    window: int | None
    scoring: Scoring
    attention_out: Linear
    attention_branch: Branch
    mlp_norm: Norm | None
    mlp: Mlp
    mlp_branch: Branch


class LayerLoader:
    """The residual is kept divided by `embedding_scale`, so that no kernel has to apply that.

    A norm of the residual undoes the division, if its epsilon is scaled alike.
    """

    def __init__(
        self, spec: ModelSpec, weights: WeightSource, kernels: Kernels, tokens: int, positions: int
    ) -> None:
        self._spec, self._weights, self._kernels = spec, weights, kernels
        self._activation = Activation[spec.activation.upper()]
        self._table = functools.cache(
            lambda rope: rotation_table(rope, positions).to(kernels.device)
        )
        shape = tokens, spec.intermediate_size
        self._buffer = functools.cache(
            lambda: torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        )

    def final_norm(self) -> Norm:
        norm = self._residual_norm("model.norm")
        return norm._replace(weight=norm.weight * self._spec.logit_scale)

    def layer(self, index: int) -> Layer:
        spec, names, prefix = self._spec, self._spec.names, f"model.layers.{index}."
        hidden, size = spec.hidden_size, spec.head_size
        queries, keys = spec.query_heads * size, spec.kv_heads * size
        qkv = self._projection(prefix, names.qkv, (queries, keys, keys), hidden, "qkv")
        if spec.rotates_neighbours:
            qkv = _select(qkv, _pairs_apart(spec))
        out = self._projection(prefix, (names.attention_out,), (hidden,), queries, "attention_out")

        norm_sizes = {"head": (size, size), "projection": (queries, keys), None: ()}[spec.qk_norm]
        qk_norms = [
            self._norm(f"{prefix}self_attn.{it}_norm", width)
            for it, width in zip("qk", norm_sizes, strict=False)
        ]
        columns = (slice(queries), slice(queries, queries + keys)) * (spec.qk_norm == "projection")
        sinks = (
            self._floats(f"{prefix}self_attn.sinks", spec.query_heads) if spec.has_sinks else None
        )

        def before(module: str | None) -> Norm | None:
            return self._residual_norm(prefix + module) if module else None

        def after(module: str | None) -> Branch:
            norm = self._norm(prefix + module, hidden) if module else None
            return Branch(spec.branch_scale / spec.embedding_scale, norm)

        experts = spec.experts if spec.experts and index in spec.experts.layers else None
        return Layer(
            attention_norm=before(names.attention_norm),
            qkv=self._kernels.linear(*qkv),
            projection_norms=list(zip(columns, qk_norms, strict=False)),
            rotation=Rotation(self._table(spec.rope_of(index)), *(() if columns else qk_norms)),
            window=spec.window if index in spec.windowed_layers else None,
            scoring=Scoring(spec.attention_scale, spec.attention_soft_cap, sinks),
            attention_out=self._kernels.linear(*out),
            attention_branch=after(names.after_attention_norm),
            mlp_norm=before(names.mlp_norm),
            mlp=self._experts(prefix, experts) if experts else self._dense_mlp(prefix),
            mlp_branch=after(names.after_mlp_norm),
        )

    def _dense_mlp(self, prefix: str) -> DenseMlp:
        names, kernels = self._spec.names, self._kernels
        hidden, inner = self._spec.hidden_size, self._spec.intermediate_size
        return DenseMlp(
            kernels.gated_linear(
                *self._projection(prefix, names.gate_up, (inner, inner), hidden, "mlp"),
                self._activation,
            ),
            kernels.linear(*self._projection(prefix, (names.down,), (hidden,), inner, "mlp")),
            self._buffer(),
        )

    def _experts(self, prefix: str, experts: Experts) -> Mlp:
        spec, names = self._spec, self._spec.names
        hidden, inner, count = spec.hidden_size, experts.inner_size, experts.count
        has_bias = "mlp" in spec.biased

        def each(
            modules: tuple[str, ...], outputs: tuple[int, ...], inputs: int
        ) -> Iterator[Projection]:
            if "{}" not in modules[0]:
                shape = count, sum(outputs), inputs
                yield from self._weights.stacked_experts(
                    prefix + modules[0], shape, has_bias=has_bias
                )
                return
            formats = set()
            for expert in range(count):
                own = tuple(module.format(expert) for module in modules)
                projection = self._projection(prefix, own, outputs, inputs, "mlp")
                formats.add(format_of(*projection))
                if len(formats) > 1:
                    raise StartupError(
                        f"{prefix}{own[0]} has another format than the other experts."
                    )
                yield projection

        gate_ups = each(names.expert_gate_up, (inner, inner), hidden)
        if spec.interleaves_gate_up:
            gate_ups = (
                _select(it, torch.arange(2 * inner).view(-1, 2).T.flatten()) for it in gate_ups
            )
        router = self._weights.matrix({prefix + names.router: count}, hidden, is_precise=True)
        bias = self._weights.vector(f"{prefix}{names.router}.bias", count) if has_bias else None
        downs, routing = (
            each((names.expert_down,), (hidden,), inner),
            Routing(experts.top_k, experts.renormalizes),
        )
        return self._kernels.experts((router, bias), gate_ups, downs, routing, self._activation)

    def _projection(
        self,
        prefix: str,
        modules: tuple[str, ...],
        outputs: tuple[int, ...],
        inputs: int,
        part: str,
    ) -> Projection:
        """There is a module for each of `outputs`, or one for all."""
        outputs = outputs if len(modules) > 1 else (sum(outputs),)
        sizes = {prefix + module: size for module, size in zip(modules, outputs, strict=True)}
        weight = self._weights.matrix(sizes, inputs)
        if part not in self._spec.biased:
            return weight, None
        return weight, torch.cat([self._weights.vector(f"{it}.bias", sizes[it]) for it in sizes])

    def _residual_norm(self, module: str) -> Norm:
        norm = self._norm(module, self._spec.hidden_size)
        return norm._replace(epsilon=norm.epsilon / self._spec.embedding_scale**2)

    def _norm(self, module: str, size: int) -> Norm:
        weight = self._floats(f"{module}.weight", size) + self._spec.norm_offset
        return Norm(weight, self._spec.norm_epsilon)

    def _floats(self, name: str, size: int) -> Tensor:
        return self._weights.vector(name, size).to(self._kernels.device, torch.float32, copy=True)


def rotation_table(rope: Rope, positions: int) -> Tensor:
    """Computed in float32, as in training: more exact angles would be further from the model's."""
    exponents = torch.arange(0, rope.size, 2).float() / rope.size
    frequencies = 1 / rope.theta**exponents
    if rope.speeds:
        frequencies *= torch.tensor(rope.speeds)
    table = torch.outer(torch.arange(positions).float(), frequencies.repeat(2))
    cosines, sines = table.tensor_split(2, dim=1)
    cosines.cos_()
    sines.sin_()
    return table.mul_(rope.amplitude)


def _pairs_apart(spec: ModelSpec) -> Tensor:
    """An order of `qkv`'s outputs that moves a head's rotating neighbours half of those apart.

    Queries and keys change alike, so their dot products stay.
    """
    rows = torch.arange((spec.query_heads + 2 * spec.kv_heads) * spec.head_size)
    rotating = rows.view(-1, spec.head_size)[: -spec.kv_heads, : spec.rope.size]
    rotating.copy_(torch.cat([rotating[:, 0::2], rotating[:, 1::2]], dim=1))
    return rows


def _select(projection: Projection, rows: Tensor) -> Projection:
    weight, bias = projection
    return select_outputs(weight, rows), None if bias is None else bias[rows]
