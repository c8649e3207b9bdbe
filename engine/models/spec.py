"""A model's description as plain data, so that a replica need not import transformers."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from warmkv.engine.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Packing:
    """How a quantized checkpoint stores its matrices. Some of them may still be dense."""

    layout: str  # a key of `formats.LAYOUTS`
    bits: int
    group_size: int | None  # None: a whole row
    has_zeros: bool = False  # for integers without zero points, the middle code means 0
    block_rows: int = 1  # that share a scale
    reorders_inputs: bool = False


class Rope(NamedTuple):
    theta: float
    size: int  # how many of a head's elements rotate
    speeds: tuple[float, ...] = ()  # what a scaling multiplies theta's frequencies by
    amplitude: float = 1.0  # of the cosines and sines; YaRN raises it


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    inner_size: int
    layers: frozenset[int]  # the others have an ordinary MLP
    renormalizes: bool = True


@dataclass(frozen=True, kw_only=True)
class Names:
    """A layer's modules. Where several are listed, their outputs follow each other."""

    attention_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    after_attention_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    after_mlp_norm: str | None = None
    router: str = "mlp.gate"
    # Without a place for the expert's number, one tensor holds all the experts.
    expert_gate_up: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    expert_down: str = "mlp.experts.{}.down_proj"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The defaults are Llama's."""

    checkpoint: Checkpoint
    dtype: str  # "bfloat16", "float16" or "float32": the checkpoint's own, unless it overflows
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
    rope: Rope
    tied_embeddings: bool
    packing: Packing | None = None
    is_multimodal: bool = False  # then the tensors of its other parts are left out

    names: Names = field(default_factory=Names)
    biased: frozenset[str] = frozenset()  # "qkv", "attention_out" and "mlp", which has the router
    norm_offset: float = 0.0  # added to every norm's weights

    qk_norm: Literal["head", "projection"] | None = None  # what one norm spans
    window: int | None = None  # how many keys a query sees in `windowed_layers`
    windowed_layers: frozenset[int] = frozenset()
    windowed_rope: Rope | None = None  # where those layers have their own
    unrotated_layers: frozenset[int] = frozenset()
    rotates_neighbours: bool = False  # pairs are elements 0 and 1 and so on, not half a head apart
    attention_scale: float | None = None
    attention_soft_cap: float | None = None
    has_sinks: bool = False

    activation: Literal["silu", "gelu", "clamped_swiglu"] = "silu"
    experts: Experts | None = None
    interleaves_gate_up: bool = False  # in the experts' stacked tensors, which are also transposed

    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of attention's and the MLP's outputs
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    draft: "ModelSpec | None" = field(default=None, compare=False)  # it changes no answer

    def rope_of(self, layer: int) -> Rope:
        if layer in self.unrotated_layers:
            return self.rope._replace(size=0, speeds=())
        return (layer in self.windowed_layers and self.windowed_rope) or self.rope
