"""The memory that a model and its cache need, from its description alone."""

from typing import NamedTuple

from warmkv.engine.models.adapted_modules import layer_modules
from warmkv.engine.models.spec import Experts, ModelSpec
from warmkv.engine.settings import EngineSettings


class Parameters(NamedTuple):
    """Those in matrices, which are all but about one in ten thousand."""

    vocabulary: int  # the embeddings and the head
    attention: int  # with recurrent layers and the routers
    mlp: int
    active_mlp: int  # that one token reads

    @property
    def total(self) -> int:
        return self.vocabulary + self.attention + self.mlp

    @property
    def active(self) -> int:
        return self.vocabulary + self.attention + self.active_mlp


def count_parameters(spec: ModelSpec) -> Parameters:
    hidden, layer_inputs = spec.hidden_size, spec.layers * spec.layer_input_size
    vocabulary = spec.vocab_size * (hidden * (1 if spec.tied_embeddings else 2) + layer_inputs)
    mixers, dense = 0, 3 * hidden * layer_inputs
    for layer in layer_modules(spec):
        mixers += sum(
            it.outputs * it.inputs for it in layer.mixer_in + layer.steps + layer.mixer_out
        )
        dense += sum(it.outputs * it.inputs for it in layer.gate_up + layer.down)
    experts = spec.experts or Experts(0, 0, 0, frozenset())
    count, top_k, layers = experts.count, experts.top_k, len(experts.layers)
    expert = layers * 3 * hidden * experts.inner_size
    routers = layers * count * hidden
    return Parameters(vocabulary, mixers + routers, dense + count * expert, dense + top_k * expert)


def weight_bytes(spec: ModelSpec, settings: EngineSettings, *, dense_bits: float) -> int:
    """A quantized checkpoint is taken to leave its embeddings and head dense, as most do."""
    parameters, packing = count_parameters(spec), spec.packing
    other_bits = attention_bits = mlp_bits = 8 if settings.quantization else dense_bits
    if packing:
        mlp_bits = packing.bits + 24 / min(packing.group_size or 128, 128)  # with scales and zeros
        attention_bits = other_bits if packing.layout == "mxfp4" else mlp_bits
    bits = parameters.vocabulary * other_bits + parameters.attention * attention_bits
    return int(bits + parameters.mlp * mlp_bits) // 8


def kv_bytes_per_token(spec: ModelSpec, settings: EngineSettings, *, has_scales: bool) -> int:
    """`has_scales` says whether the default pool has one for each head, as a CPU's does."""
    return kv_bytes(spec, settings, 1, has_scales=has_scales)


def kv_bytes(spec: ModelSpec, settings: EngineSettings, tokens: int, *, has_scales: bool) -> int:
    """Of one sequence, whose windowed layers keep only what they can still read."""
    element_bytes = {"float32": 4, "int8": 1}.get(settings.kv_cache_dtype, 2)
    has_scales = settings.kv_cache_dtype == "int8" or (
        has_scales and settings.kv_cache_dtype == "auto"
    )
    return sum(
        min(window or tokens, tokens) * 2 * heads.kv * (heads.size * element_bytes + 4 * has_scales)
        for heads, window, source in spec.attentions
        if source is None
    )


def state_bytes(spec: ModelSpec) -> int:
    """Of one sequence's recurrent layers, and so of a snapshot."""
    return len(spec.recurrent_layers) * spec.recurrence.state_bytes if spec.recurrence else 0
