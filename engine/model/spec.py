"""A model's description as plain data, so that a replica need not import transformers."""

from dataclasses import dataclass

from warmkv.engine.model.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    checkpoint: Checkpoint
    dtype: str  # the checkpoint's own: "bfloat16", "float16" or "float32"
    vocab_size: int
    context_limit: int
    end_tokens: frozenset[int]
    layers: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_theta: float
    tied_embeddings: bool
