"""A model's description as plain data, so that a replica need not import transformers."""

from dataclasses import dataclass, field

from warmkv.engine.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Packing:
    """How a quantized checkpoint stores its matrices. Some of them may still be dense."""

    method: str  # a key of `formats.PACKED_FORMATS`
    bits: int
    group_size: int | None  # None: a whole row
    has_zeros: bool  # without zero points, the middle code means 0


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
    rope_speeds: tuple[float, ...] = ()  # what a scaling multiplies theta's frequencies by
    rope_amplitude: float = 1.0  # of the cosines and sines; YaRN raises it
    biased: frozenset[str] = frozenset()  # the projections with a bias, such as "q_proj"
    qk_norm: bool = False
    window: int | None = None  # how many keys a query sees in `windowed_layers`
    windowed_layers: frozenset[int] = frozenset()
    packing: Packing | None = None
    draft: "ModelSpec | None" = field(default=None, compare=False)  # it changes no answer
