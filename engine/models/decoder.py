"""The forward pass over a flat batch, written once for every device."""

import torch
from torch import Tensor

from warmkv.engine.models.layers import LayerLoader
from warmkv.engine.models.loader import EMBEDDING, HEAD, WeightSource
from warmkv.engine.models.spec import ModelSpec
from warmkv.kernels.interface import PLAIN_BRANCH, Batch, Heads, Kernels, KVBlocks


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
        self._embedding = self._head = kernels.linear(
            weights.matrix({EMBEDDING: spec.vocab_size}, hidden)
        )
        if not spec.tied_embeddings:
            self._head = kernels.linear(weights.matrix({HEAD: spec.vocab_size}, hidden))
        positions = min(max_positions or spec.context_limit, spec.context_limit)
        loader = LayerLoader(spec, weights, kernels, max_step_tokens, positions)
        self.layers = [loader.layer(index) for index in range(spec.layers)]
        self._final_norm = loader.final_norm()
        weights.finish()

        qkv, attended = (heads.query + 2 * heads.kv) * heads.size, heads.query * heads.size
        self._buffers = [
            torch.empty(max_step_tokens, width, dtype=kernels.dtype, device=kernels.device)
            for width in (hidden, hidden, qkv, attended)
        ]
        self.hidden = self._buffers[1]

    def forward(self, batch: Batch, cache: list[KVBlocks], *, kv_only: bool = False) -> None:
        """Store the batch's KV and, unless `kv_only`, leave `project`'s input in `hidden`."""
        kernels, heads = self.kernels, self.heads
        residual, x, qkv, attended = (rows[: len(batch.token_ids)] for rows in self._buffers)
        self._embedding.lookup(residual, batch.token_ids)
        delta, branch = None, PLAIN_BRANCH
        for layer, blocks in zip(self.layers, cache, strict=True):
            kernels.add_norm(x, residual, delta, layer.attention_norm, branch)
            layer.qkv.multiply(qkv, x)
            for columns, norm in layer.projection_norms:
                kernels.normalize(qkv[:, columns], norm)
            kernels.rotate_and_store(qkv, heads, layer.rotation, blocks, batch)
            if kv_only and layer is self.layers[-1]:
                return
            kernels.attend(attended, qkv, heads, blocks, batch, layer.window, layer.scoring)
            layer.attention_out.multiply(x, attended)
            kernels.add_norm(x, residual, x, layer.mlp_norm, layer.attention_branch)
            layer.mlp.multiply(x, x)
            delta, branch = x, layer.mlp_branch
        kernels.add_norm(x, residual, delta, self._final_norm, branch)

    def project(self, logits: Tensor, hidden: Tensor) -> None:
        self._head.multiply(logits, hidden)
        if self.spec.logit_soft_cap:
            self.kernels.soft_cap(logits, self.spec.logit_soft_cap)
