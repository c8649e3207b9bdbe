"""A model's description as plain data, so that a replica need not import transformers."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.kernels.dimensions import Heads, Recurrence

# How the names begin of a multimodal checkpoint's tensors that text never meets.
OTHER_PARTS = (
    r"(model\.)?"
    r"(vision_(tower|embedder)|multi_modal_projector|visual|audio_tower|embed_(vision|audio))\."
)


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


class Attention(NamedTuple):
    heads: Heads
    window: int | None  # how many keys a query sees, with its own; None for all
    kv_source: int | None = None  # the earlier layer whose KV it reads. It then stores none


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    inner_size: int
    layers: frozenset[int]  # the others have an ordinary MLP
    renormalizes: bool = True
    shared_size: int = 0  # of a dense MLP that every token takes as well
    has_own_norms: bool = False  # and a scale for each expert, as in Gemma 4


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
    stacked_experts: tuple[str, str] | None = None  # in place of those, in some checkpoints
    # A shared expert without a gate is named like a dense MLP.
    shared_gate: str | None = None
    shared_gate_up: tuple[str, ...] = ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj")
    shared_down: str = "mlp.shared_expert.down_proj"
    recurrent: str = "mamba"
    recurrent_in: tuple[str, ...] = ("in_proj",)  # within `recurrent`
    recurrent_steps: tuple[str, ...] = ()
    gain: str | None = None  # one number, which multiplies the residual after the layer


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
    # "qkv", "attention_out", "recurrent", "convolution" and "mlp", which has the router.
    biased: frozenset[str] = frozenset()
    norm_offset: float = 0.0  # added to every norm's weights, but for a recurrence's

    qk_norm: Literal["head", "projection"] | None = None  # what one norm spans
    window: int | None = None  # how many keys a query sees in `windowed_layers`
    windowed_layers: frozenset[int] = frozenset()
    windowed_rope: Rope | None = None  # where those layers have their own
    unrotated_layers: frozenset[int] = frozenset()
    rotates_neighbours: bool = False  # pairs are elements 0 and 1 and so on, not half a head apart
    attention_scale: float | None = None
    attention_soft_cap: float | None = None
    has_sinks: bool = False
    gates_attention: bool = False  # its output, by a second half of the queries' projection
    normalizes_values: bool = False  # each head, without weights
    full_values_are_keys: bool = False  # before their norms, in the layers without a window
    full_heads: Heads | None = None  # of the layers without a window, where those have their own
    first_sharing_layer: int | None = None  # from here on, each reads the last KV of its own kind

    recurrence: Recurrence | None = None  # what `recurrent_layers` have in place of attention
    recurrent_layers: frozenset[int] = frozenset()

    activation: Literal["silu", "gelu", "clamped_swiglu"] = "silu"
    experts: Experts | None = None
    interleaves_gate_up: bool = False  # in the experts' stacked tensors, which are also transposed
    doubles_sharing_mlps: bool = False  # the inner size, from `first_sharing_layer` on
    layer_input_size: int = 0  # of the embedding that each layer has of its own

    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of attention's and the MLP's outputs
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    draft: "ModelSpec | None" = field(default=None, compare=False)  # it changes no answer

    def mixer_of(self, layer: int) -> Attention | Recurrence:
        """How a layer's tokens see earlier ones, and so what the cache must keep for it."""
        if self.recurrence and layer in self.recurrent_layers:
            return self.recurrence
        slides = layer in self.windowed_layers
        heads = Heads(self.query_heads, self.kv_heads, self.head_size)
        heads, window = (heads, self.window) if slides else (self.full_heads or heads, None)
        if self.first_sharing_layer is None or layer < self.first_sharing_layer:
            return Attention(heads, window)
        storing = range(self.first_sharing_layer)
        source = max(it for it in storing if (it in self.windowed_layers) == slides)
        return Attention(heads, window, source)

    @property
    def mixers(self) -> list[Attention | Recurrence]:
        return [self.mixer_of(layer) for layer in range(self.layers)]

    @property
    def attentions(self) -> list[Attention]:
        return [it for it in self.mixers if isinstance(it, Attention)]

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def dense_size(self, layer: int) -> int:
        """The inner size of the MLP that every token takes, or 0."""
        experts, first = self.experts_of(layer), self.first_sharing_layer
        is_doubled = self.doubles_sharing_mlps and first is not None and layer >= first
        return (experts.shared_size if experts else self.intermediate_size) * (1 + is_doubled)

    def rope_of(self, layer: int) -> Rope:
        if layer in self.unrotated_layers:
            return self.rope._replace(size=0, speeds=())
        return (layer in self.windowed_layers and self.windowed_rope) or self.rope
