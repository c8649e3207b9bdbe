"""One layer: a mixer and an MLP, each between a norm and the residual."""

from collections.abc import Sequence

from torch import Tensor

from warmkv.engine.models.adapted_modules import LayerModules
from warmkv.engine.models.layer_inputs import LayerInputBranch
from warmkv.engine.models.mixers import AttentionMixer, RecurrentMixer
from warmkv.engine.models.mlps import load_mlp
from warmkv.engine.models.parts import Parts
from warmkv.engine.models.spec import Attention
from warmkv.kernels.interface import Batch, Branch, LayerCache, Norm


class Layer:
    """Its caller applies `first_norm` and `last_branch`, since one kernel does the two together."""

    def __init__(self, parts: Parts, index: int, modules: LayerModules) -> None:
        spec, names, prefix = parts.spec, parts.spec.names, f"model.layers.{index}."

        def before(module: str | None) -> Norm | None:
            return parts.residual_norm(prefix + module) if module else None

        def after(module: str | None) -> Branch:
            return parts.branch(parts.norm(prefix + module, spec.hidden_size) if module else None)

        self._kernels, shape = parts.kernels, spec.mixer_of(index)
        self.first_norm = before(names.attention_norm)
        self._mixer = (
            AttentionMixer(parts, index, shape, modules)
            if isinstance(shape, Attention)
            else RecurrentMixer(parts, index, shape, modules)
        )
        self._mixer_branch = after(names.after_attention_norm)
        self._mlp_norm, self._mlp = before(names.mlp_norm), load_mlp(parts, index, modules)
        self._mlp_branch = after(names.after_mlp_norm)
        self._own_input = LayerInputBranch(parts, index) if spec.layer_input_size else None
        self.last_branch = self._own_input.branch if self._own_input else self._mlp_branch
        if names.gain:
            gain = parts.upload(parts.read(prefix + names.gain, 1))
            self.last_branch = self.last_branch._replace(gain=gain)

    def forward(
        self, x: Tensor, residual: Tensor, batch: Batch, cache: Sequence[LayerCache], kv_only: bool
    ) -> None:
        """From the normalized residual in `x`, to the last branch's output there."""
        self._mixer(x, batch, cache, kv_only)
        if kv_only:
            return
        self._kernels.add_norm(x, residual, x, self._mlp_norm, self._mixer_branch)
        self._mlp(x, residual, batch)
        if self._own_input:
            self._kernels.add_norm(x, residual, x, None, self._mlp_branch)
            self._own_input(x)
