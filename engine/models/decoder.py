"""The forward pass over a flat batch, written once for every device."""

from collections.abc import Sequence

from torch import Tensor

from warmkv.engine.models.adapted_modules import layer_modules
from warmkv.engine.models.layer_inputs import LayerInputs
from warmkv.engine.models.layers import Layer
from warmkv.engine.models.loader import EMBEDDING, HEAD, WeightSource
from warmkv.engine.models.parts import Parts
from warmkv.engine.models.spec import ModelSpec
from warmkv.kernels.interface import PLAIN_BRANCH, Batch, Kernels, LayerCache


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        weights: WeightSource,
        kernels: Kernels,
        max_step_tokens: int,
        max_positions: int | None = None,
    ) -> None:
        """`max_positions` saves memory where no sequence can reach the model's own limit."""
        self.spec = spec
        self.kernels = kernels
        positions = min(max_positions or spec.context_limit, spec.context_limit)
        parts, hidden = Parts(spec, weights, kernels, max_step_tokens, positions), spec.hidden_size

        # The largest matrices come first, while there is room for a passing second copy.
        self._layer_inputs = LayerInputs(parts) if spec.layer_input_size else None
        self._embedding = self._head = parts.keep(
            kernels.linear(weights.matrix({EMBEDDING: spec.vocab_size}, hidden))
        )
        self._parameters = {"the embeddings": parts.take_loaded()}
        if not spec.tied_embeddings:
            self._head = parts.keep(kernels.linear(weights.matrix({HEAD: spec.vocab_size}, hidden)))
        self._parameters["the head"] = parts.take_loaded()
        self.layers = []
        for index, modules in enumerate(layer_modules(spec)):
            self.layers.append(Layer(parts, index, modules))
            self._parameters[f"layer {index}"] = parts.take_loaded()
        self._final_norm = parts.residual_norm("model.norm", spec.logit_scale)
        self._parameters["the final norm"] = parts.take_loaded()
        weights.finish()

        self._last_storing = self.layers[(spec.first_sharing_layer or spec.layers) - 1]
        self._residual, self.hidden = parts.buffer("residual", hidden), parts.buffer("x", hidden)

    def parameters(self) -> dict[str, list[Tensor]]:
        """All that came from the checkpoint, as the kernels hold it, by the part that it is of."""
        return self._parameters

    def forward(self, batch: Batch, cache: Sequence[LayerCache], *, kv_only: bool = False) -> None:
        """Store the batch's KV and state. Unless `kv_only`, leave `project`'s input in `hidden`.

        `cache` has an entry for each of the spec's `mixers`.
        """
        residual, x = self._residual[: len(batch.token_ids)], self.hidden[: len(batch.token_ids)]
        self._embedding.lookup(residual, batch.token_ids)
        if self._layer_inputs:
            self._layer_inputs.compute(batch.token_ids, residual)
        delta, branch = None, PLAIN_BRANCH
        for layer in self.layers:
            is_last = kv_only and layer is self._last_storing
            self.kernels.add_norm(x, residual, delta, layer.first_norm, branch)
            layer.forward(x, residual, batch, cache, is_last)
            if is_last:
                return
            delta, branch = x, layer.last_branch
        self.kernels.add_norm(x, residual, delta, self._final_norm, branch)

    def project(self, logits: Tensor, hidden: Tensor) -> None:
        self._head.multiply(logits, hidden)
        if self.spec.logit_soft_cap:
            self.kernels.soft_cap(logits, self.spec.logit_soft_cap)
