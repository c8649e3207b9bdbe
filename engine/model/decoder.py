"""The forward pass over a flat batch, written once for every device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warmkv.engine.model.loader import WeightSource
from warmkv.engine.model.spec import ModelSpec
from warmkv.kernels.interface import (
    Batch,
    GatedLinear,
    Heads,
    Kernels,
    Linear,
    Norm,
    Pages,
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
        self, spec: ModelSpec, weights: WeightSource, kernels: Kernels, max_step_tokens: int
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.heads = heads = Heads(spec.query_heads, spec.kv_heads, spec.head_size)
        hidden = spec.hidden_size

        self.embedding = self.head = kernels.linear(
            weights.matrix({"model.embed_tokens": spec.vocab_size}, hidden)
        )
        if not spec.tied_embeddings:
            self.head = kernels.linear(weights.matrix({"lm_head": spec.vocab_size}, hidden))
        table = _rotation_table(spec).to(kernels.device)
        self.layers = [self._load_layer(weights, index, table) for index in range(spec.layers)]
        self.final_norm = self._load_norm(weights, "model.norm", hidden)

        qkv, attended = (heads.query + 2 * heads.kv) * heads.size, heads.query * heads.size
        self._buffers = [
            torch.empty(max_step_tokens, width, dtype=kernels.dtype, device=kernels.device)
            for width in (hidden, hidden, qkv, attended, spec.intermediate_size)
        ]
        self.hidden = self._buffers[1]

    def forward(self, batch: Batch, cache: list[Pages]) -> None:
        """Store the batch's KV, and leave `head`'s input in the first rows of `hidden`."""
        kernels, heads = self.kernels, self.heads
        residual, x, qkv, attended, gated = (rows[: len(batch.token_ids)] for rows in self._buffers)
        self.embedding.lookup(residual, batch.token_ids)
        for index, (layer, pages) in enumerate(zip(self.layers, cache, strict=True)):
            kernels.add_norm(x, residual, x if index else None, layer.attention_norm)
            layer.qkv.multiply(qkv, x)
            kernels.rotate_and_store(qkv, heads, layer.rotation, pages, batch)
            kernels.attend(attended, qkv, heads, pages, batch, layer.window)
            layer.attention_out.multiply(x, attended)
            kernels.add_norm(x, residual, x, layer.mlp_norm)
            layer.gate_up.multiply(gated, x)
            layer.down.multiply(x, gated)
        kernels.add_norm(x, residual, x, self.final_norm)

    def _load_layer(self, weights: WeightSource, index: int, table: Tensor) -> Layer:
        spec, kernels, name = self.spec, self.kernels, f"model.layers.{index}"
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size

        def matrix(block: str, inputs: int, **outputs: int) -> Weight:
            named = {f"{name}.{block}.{module}": size for module, size in outputs.items()}
            return weights.matrix(named, inputs)

        return Layer(
            attention_norm=self._load_norm(weights, f"{name}.input_layernorm", hidden),
            qkv=kernels.linear(
                matrix("self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys)
            ),
            rotation=Rotation(table),
            window=None,
            attention_out=kernels.linear(matrix("self_attn", queries, o_proj=hidden)),
            mlp_norm=self._load_norm(weights, f"{name}.post_attention_layernorm", hidden),
            gate_up=kernels.gated_linear(matrix("mlp", hidden, gate_proj=inner, up_proj=inner)),
            down=kernels.linear(matrix("mlp", inner, down_proj=hidden)),
        )

    def _load_norm(self, weights: WeightSource, module: str, size: int) -> Norm:
        weight = weights.vector(f"{module}.weight", size)
        return Norm(
            weight.to(self.kernels.device, self.kernels.dtype, copy=True), self.spec.norm_epsilon
        )


def _rotation_table(spec: ModelSpec) -> Tensor:
    exponents = torch.arange(0, spec.head_size, 2).float() / spec.head_size
    angles = torch.outer(torch.arange(spec.context_limit).float(), 1 / spec.rope_theta**exponents)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
