"""Gemma 4's per-layer embeddings: each layer ends with a branch that reads the token once more.

A layer's input is `(sqrt(size) * embedding + norm(projection)) / sqrt(2)`. We keep it divided by
`sqrt(size / 2)`. The norm at the end of the branch undoes that, since its epsilon is scaled alike.
"""

from torch import Tensor

from warmkv.engine.models.loader import LAYER_EMBEDDING
from warmkv.engine.models.parts import Parts
from warmkv.kernels.interface import Branch, Gate, Linear


class LayerInputs:
    def __init__(self, parts: Parts) -> None:
        spec, self._kernels = parts.spec, parts.kernels
        self._size = size = spec.layer_input_size
        width = spec.layers * size
        self._embedding = _linear(parts, LAYER_EMBEDDING, spec.vocab_size, width)
        # Its scale cancels that of the embeddings, which the residual lacks as well.
        self._projection = _linear(
            parts, "model.per_layer_model_projection", width, spec.hidden_size
        )
        self._branch = Branch(size**-0.5, parts.norm("model.per_layer_projection_norm", size))
        self._inputs = parts.buffer("layer inputs", width)
        self._projected = parts.buffer("projected", width)

    def compute(self, token_ids: Tensor, embedded: Tensor) -> None:
        inputs, projected = self._inputs[: len(embedded)], self._projected[: len(embedded)]
        self._embedding.lookup(inputs, token_ids)
        self._projection.multiply(projected, embedded)
        inputs, projected = inputs.view(-1, self._size), projected.view(-1, self._size)
        self._kernels.add_norm(projected, inputs, projected, None, self._branch)


class LayerInputBranch:
    def __init__(self, parts: Parts, layer: int) -> None:
        spec, prefix, self._kernels = parts.spec, f"model.layers.{layer}.", parts.kernels
        hidden, size, self._scale = spec.hidden_size, spec.layer_input_size, spec.embedding_scale
        self._gate = _linear(parts, f"{prefix}per_layer_input_gate", size, hidden)
        self._projection = _linear(parts, f"{prefix}per_layer_projection", hidden, size)
        norm = parts.norm(f"{prefix}post_per_layer_input_norm", hidden)
        self.branch = parts.branch(norm._replace(epsilon=norm.epsilon / (size / 2)))
        self._input = parts.buffer("layer inputs", spec.layers * size).split(size, dim=1)[layer]
        self._gates = parts.buffer("inner", size)

    def __call__(self, x: Tensor) -> None:
        """From the residual itself in `x`, to the branch's output there."""
        gates = self._gates[: len(x)]
        self._gate.multiply(gates, x)
        self._kernels.gate(gates, self._input[: len(x)], gates, Gate.GELU, self._scale)
        self._projection.multiply(x, gates)


def _linear(parts: Parts, module: str, outputs: int, inputs: int) -> Linear:
    return parts.keep(parts.kernels.linear(parts.weights.matrix({module: outputs}, inputs)))
