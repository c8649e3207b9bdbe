"""The forward pass over a flat batch, written once for every device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warmkv.engine.models.loader import EMBEDDING, HEAD, WeightSource
from warmkv.engine.models.spec import ModelSpec
from warmkv.kernels.interface import (
    Batch,
    GatedLinear,
    Heads,
    Kernels,
    KVBlocks,
    Linear,
    Norm,
    Rotation,
)
from warmkv.kernels.weights import Weight


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    rotation: Rotation
    window: int | None
    attention_out: Linear
    mlp_norm: Norm
    gate_up: GatedLinear
    down: Linear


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
        self.heads = heads = Heads(spec.query_heads, spec.kv_heads, spec.head_size)
        hidden = spec.hidden_size

        # The largest matrices come first, while there is room for a passing second copy.
        self.embedding = self.head = kernels.linear(
            weights.matrix({EMBEDDING: spec.vocab_size}, hidden)
        )
        if not spec.tied_embeddings:
            self.head = kernels.linear(weights.matrix({HEAD: spec.vocab_size}, hidden))
        positions = min(max_positions or spec.context_limit, spec.context_limit)
        table = rotation_table(spec, positions).to(kernels.device)
        self.layers = [self._load_layer(weights, index, table) for index in range(spec.layers)]
        self.final_norm = self._load_norm(weights, "model.norm", hidden)

        qkv, attended = (heads.query + 2 * heads.kv) * heads.size, heads.query * heads.size
        self._buffers = [
            torch.empty(max_step_tokens, width, dtype=kernels.dtype, device=kernels.device)
            for width in (hidden, hidden, qkv, attended, spec.intermediate_size)
        ]
        self.hidden = self._buffers[1]

    def forward(self, batch: Batch, cache: list[KVBlocks], *, kv_only: bool = False) -> None:
        """Store the batch's KV and, unless `kv_only`, leave `head`'s input in `hidden`."""
        kernels, heads = self.kernels, self.heads
        residual, x, qkv, attended, gated = (rows[: len(batch.token_ids)] for rows in self._buffers)
        self.embedding.lookup(residual, batch.token_ids)
        for index, (layer, blocks) in enumerate(zip(self.layers, cache, strict=True)):
            kernels.add_norm(x, residual, x if index else None, layer.attention_norm)
            layer.qkv.multiply(qkv, x)
            kernels.rotate_and_store(qkv, heads, layer.rotation, blocks, batch)
            if kv_only and layer is self.layers[-1]:
                return
            kernels.attend(attended, qkv, heads, blocks, batch, layer.window)
            layer.attention_out.multiply(x, attended)
            kernels.add_norm(x, residual, x, layer.mlp_norm)
            layer.gate_up.multiply(gated, x)
            layer.down.multiply(x, gated)
        kernels.add_norm(x, residual, x, self.final_norm)

    def _load_layer(self, weights: WeightSource, index: int, table: Tensor) -> Layer:
        spec, kernels, name = self.spec, self.kernels, f"model.layers.{index}"
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size

        def stacked(block: str, inputs: int, **outputs: int) -> tuple[Weight, Tensor | None]:
            modules = {f"{name}.{block}.{module}": size for module, size in outputs.items()}
            weight = weights.matrix(modules, inputs)
            if spec.biased.isdisjoint(outputs):
                return weight, None
            biases = [weights.vector(f"{module}.bias", size) for module, size in modules.items()]
            return weight, torch.cat(biases)

        head_norms = [
            self._load_norm(weights, f"{name}.self_attn.{module}", spec.head_size)
            for module in (("q_norm", "k_norm") if spec.qk_norm else ())
        ]
        return Layer(
            attention_norm=self._load_norm(weights, f"{name}.input_layernorm", hidden),
            qkv=kernels.linear(
                *stacked("self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys)
            ),
            rotation=Rotation(table, *head_norms),
            window=spec.window if index in spec.windowed_layers else None,
            attention_out=kernels.linear(*stacked("self_attn", queries, o_proj=hidden)),
            mlp_norm=self._load_norm(weights, f"{name}.post_attention_layernorm", hidden),
            gate_up=kernels.gated_linear(*stacked("mlp", hidden, gate_proj=inner, up_proj=inner)),
            down=kernels.linear(*stacked("mlp", inner, down_proj=hidden)),
        )

    def _load_norm(self, weights: WeightSource, module: str, size: int) -> Norm:
        weight = weights.vector(f"{module}.weight", size)
        return Norm(
            weight.to(self.kernels.device, self.kernels.dtype, copy=True), self.spec.norm_epsilon
        )


def rotation_table(spec: ModelSpec, positions: int) -> Tensor:
    """Computed in float32, as in training: more exact angles would be further from the model's."""
    exponents = torch.arange(0, spec.head_size, 2).float() / spec.head_size
    frequencies = 1 / spec.rope_theta**exponents
    if spec.rope_speeds:
        frequencies *= torch.tensor(spec.rope_speeds)
    table = torch.outer(torch.arange(positions).float(), frequencies.repeat(2))
    cosines, sines = table.chunk(2, dim=1)
    cosines.cos_()
    sines.sin_()
    return table.mul_(spec.rope_amplitude)
