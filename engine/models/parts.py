"""Loads what layers are made of into a device's kernels: matmuls, norms and vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from warmkv.engine.models.adapted_modules import Module
from warmkv.engine.models.loader import WeightSource
from warmkv.engine.models.spec import ModelSpec, Rope
from warmkv.kernels.adapters import LowRank
from warmkv.kernels.interface import (
    Activation,
    Batch,
    Branch,
    GatedLinear,
    Kernels,
    Norm,
    Parameters,
    Projection,
)
from warmkv.kernels.weights import select_outputs

P = TypeVar("P", bound=Parameters)


@dataclass(frozen=True)
class Matmul:
    """Some modules side by side, with whatever a step's adapters add to them."""

    linear: GatedLinear  # or a plain one
    modules: Sequence[Module]

    def __call__(self, out: Tensor, x: Tensor, batch: Batch) -> Tensor:
        """Returns the rows of `out` that it has written."""
        out, term = out[: len(x)], None
        if batch.adapters:
            widths = tuple(it.width for it in self.modules)
            term = LowRank(batch.adapters, self.modules[0].number, widths)
        self.linear.multiply(out, x, term)
        return out


class Parts:
    """It notes each tensor that comes from the checkpoint, so that a swap can overwrite them all.

    The residual is kept divided by `embedding_scale`, so that no kernel has to apply that. A norm
    of the residual undoes the division, if its epsilon is scaled alike.
    """

    def __init__(
        self, spec: ModelSpec, weights: WeightSource, kernels: Kernels, tokens: int, positions: int
    ) -> None:
        self.spec, self.weights, self.kernels = spec, weights, kernels
        self.activation = Activation[spec.activation.upper()]
        self._tokens, self._positions = tokens, positions
        self._loaded: list[Tensor] = []
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._tables: dict[Rope, Tensor] = {}

    def take_loaded(self) -> list[Tensor]:
        """The tensors since the last call."""
        loaded, self._loaded = self._loaded, []
        return loaded

    def keep(self, parameters: P) -> P:
        self._loaded += parameters.tensors
        return parameters

    def buffer(self, purpose: str, width: int) -> Tensor:
        """A row for each token of the largest step. All layers share it."""
        if (purpose, width) not in self._buffers:
            dtype, device = self.kernels.dtype, self.kernels.device
            self._buffers[purpose, width] = torch.empty(
                self._tokens, width, dtype=dtype, device=device
            )
        return self._buffers[purpose, width]

    def table(self, rope: Rope) -> Tensor:
        if rope not in self._tables:
            self._tables[rope] = rotation_table(rope, self._positions).to(self.kernels.device)
        return self._tables[rope]

    def matmul(self, modules: Sequence[Module], part: str, *, is_precise: bool = False) -> Matmul:
        """`part` is as `ModelSpec.biased` names it."""
        projection = self.projection(modules, part, is_precise=is_precise)
        return Matmul(self.keep(self.kernels.linear(*projection)), modules)

    def projection(
        self, modules: Sequence[Module], part: str, *, is_precise: bool = False
    ) -> Projection:
        sizes = {f"model.{it.name}": it.outputs for it in modules}
        weight, bias = self.weights.matrix(sizes, modules[0].inputs, is_precise=is_precise), None
        if part in self.spec.biased:
            bias = torch.cat([self.weights.vector(f"{it}.bias", sizes[it]) for it in sizes])
        if all(it.order is None for it in modules):
            return weight, bias
        firsts = np.cumsum([0, *sizes.values()])
        rows = [first + it.rows for first, it in zip(firsts, modules, strict=False)]
        return select((weight, bias), torch.from_numpy(np.concatenate(rows)))

    def read(self, name: str, *shape: int) -> Tensor:
        """In float32, on the host."""
        return self.weights.vector(name, *shape).float()

    def upload(self, floats: Tensor) -> Tensor:
        self._loaded.append(uploaded := floats.contiguous().to(self.kernels.device, copy=True))
        return uploaded

    def norm(self, module: str, size: int, factor: float = 1.0) -> Norm:
        weight = (self.read(f"{module}.weight", size) + self.spec.norm_offset) * factor
        return Norm(self.upload(weight), self.spec.norm_epsilon)

    def of_residual(self, norm: Norm) -> Norm:
        return norm._replace(epsilon=norm.epsilon / self.spec.embedding_scale**2)

    def residual_norm(self, module: str, factor: float = 1.0) -> Norm:
        return self.of_residual(self.norm(module, self.spec.hidden_size, factor))

    def branch(self, norm: Norm | None) -> Branch:
        return Branch(self.spec.branch_scale / self.spec.embedding_scale, norm)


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


def select(projection: Projection, rows: Tensor) -> Projection:
    weight, bias = projection
    return select_outputs(weight, rows), None if bias is None else bias[rows]
