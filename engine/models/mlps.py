"""The part of a layer that sees one token alone: a dense MLP, routed experts, or both.

Each is called with its input in `x`, and leaves its output there.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from warmkv.engine.errors import StartupError
from warmkv.engine.models.adapted_modules import LayerModules, Module
from warmkv.engine.models.parts import Matmul, Parts, select
from warmkv.engine.models.spec import Experts
from warmkv.kernels.interface import Batch, Branch, Gate, Mixture, Norm, Projection, Routing
from warmkv.kernels.weights import format_of

Mlp = Callable[[Tensor, Tensor, Batch], None]  # `x`, the residual that it is a norm of, the batch


def load_mlp(parts: Parts, layer: int, modules: LayerModules) -> Mlp:
    if not (experts := parts.spec.experts_of(layer)):
        return DenseMlp(parts, modules)
    if experts.has_own_norms:
        return NormalizedExperts(parts, layer, experts, modules)
    if experts.shared_size:
        return ExpertsWithShared(parts, layer, experts, modules)
    mixture = _load_mixture(parts, layer, experts)
    return lambda x, residual, batch: mixture.multiply(x, x)


class DenseMlp:
    def __init__(self, parts: Parts, modules: LayerModules) -> None:
        gated = parts.kernels.gated_linear(
            *parts.projection(modules.gate_up, "mlp"), parts.activation
        )
        self._gate_up = Matmul(parts.keep(gated), modules.gate_up)
        self._down = parts.matmul(modules.down, "mlp")
        self._inner = parts.buffer("inner", modules.down[0].inputs)

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        self.multiply(x, x, batch)

    def multiply(self, out: Tensor, x: Tensor, batch: Batch) -> Tensor:
        return self._down(out, self._gate_up(self._inner, x, batch), batch)


class ExpertsWithShared:
    """Every token also takes a dense MLP, which may have a gate."""

    def __init__(self, parts: Parts, layer: int, experts: Experts, modules: LayerModules) -> None:
        self._kernels, self._mixture = parts.kernels, _load_mixture(parts, layer, experts)
        self._shared, self._gate = DenseMlp(parts, modules), None
        if modules.shared_gate:
            self._gate = parts.matmul(modules.shared_gate, "mlp", is_precise=True)
        self._beside = parts.buffer("beside", parts.spec.hidden_size)
        self._gate_logits = parts.buffer("shared gate", 1)

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        shared = self._shared.multiply(self._beside, x, batch)
        if self._gate:
            logits = self._gate(self._gate_logits, x, batch)
            self._kernels.gate(shared, shared, logits, Gate.SIGMOID)
        self._mixture.multiply(x, x)
        self._kernels.add_norm(x, shared, x, None)


class NormalizedExperts:
    """Gemma 4's. Experts and router each normalize the residual, and both results have norms."""

    def __init__(self, parts: Parts, layer: int, experts: Experts, modules: LayerModules) -> None:
        prefix, hidden = f"model.layers.{layer}.", parts.spec.hidden_size
        scales = parts.upload(parts.read(f"{prefix}router.per_expert_scale", experts.count))
        self._kernels, self._mixture = parts.kernels, _load_mixture(parts, layer, experts, scales)
        self._shared = DenseMlp(parts, modules)
        weight = parts.upload(parts.read(f"{prefix}router.scale", hidden) / hidden**0.5)
        self._router_norm = parts.of_residual(Norm(weight, parts.spec.norm_epsilon))
        self._experts_norm = parts.residual_norm(f"{prefix}pre_feedforward_layernorm_2")
        self._after_shared, self._after_experts = (
            parts.norm(f"{prefix}post_feedforward_layernorm_{it}", hidden) for it in (1, 2)
        )
        self._beside, self._routed = parts.buffer("beside", hidden), parts.buffer("routed", hidden)

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        kernels, routed = self._kernels, self._routed[: len(x)]
        shared = self._shared.multiply(self._beside, x, batch)
        kernels.normalize(shared, self._after_shared)
        kernels.add_norm(routed, residual, None, self._router_norm)
        kernels.add_norm(x, residual, None, self._experts_norm)
        self._mixture.multiply(x, x, routed)
        kernels.add_norm(x, shared, x, None, Branch(norm=self._after_experts))


def _load_mixture(
    parts: Parts, layer: int, experts: Experts, scales: Tensor | None = None
) -> Mixture:
    spec, names, weights = parts.spec, parts.spec.names, parts.weights
    hidden, inner, count = spec.hidden_size, experts.inner_size, experts.count
    prefix, has_bias = f"model.layers.{layer}.", "mlp" in spec.biased

    def each(modules: Sequence[str], outputs: list[int], inputs: int) -> Iterator[Projection]:
        if "{}" not in modules[0]:
            shape = count, sum(outputs), inputs
            yield from weights.stacked_experts(prefix + modules[0], shape, has_bias=has_bias)
            return
        formats = set()
        for expert in range(count):
            own = [
                Module(0, f"layers.{layer}.{name.format(expert)}", size, inputs)
                for name, size in zip(modules, outputs, strict=True)
            ]
            projection = parts.projection(own, "mlp")
            formats.add(format_of(*projection))
            if len(formats) > 1:
                raise StartupError(
                    f"model.{own[0].name} has another format than the other experts."
                )
            yield projection

    gate_up, down = names.expert_gate_up, names.expert_down
    if names.stacked_experts and prefix + names.stacked_experts[0] in weights:
        gate_up, down = names.stacked_experts[:1], names.stacked_experts[1]
    gate_ups, downs = each(gate_up, [inner, inner], hidden), each([down], [hidden], inner)
    if spec.interleaves_gate_up:
        gate_ups = (select(it, torch.arange(2 * inner).view(-1, 2).T.flatten()) for it in gate_ups)
    router = weights.matrix({prefix + names.router: count}, hidden, is_precise=True)
    bias = weights.vector(f"{prefix}{names.router}.bias", count) if has_bias else None
    routing = Routing(experts.top_k, experts.renormalizes)
    return parts.keep(
        parts.kernels.experts((router, bias), gate_ups, downs, routing, parts.activation, scales)
    )
