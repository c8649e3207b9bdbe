"""Llama, and SmolLM3, which leaves some layers unrotated."""

from warmkv.engine.models.families.family import WINDOWS, Config, Family, Fields, biased

_BIASES = ("attention_bias", "mlp_bias")


def _llama(config: Config) -> Fields:
    return {"biased": biased(config, *_BIASES)}


def _smollm3(config: Config) -> Fields:
    rotates = config.no_rope_layers  # in spite of its name
    unrotated = (layer for layer in range(config.num_hidden_layers) if not rotates[layer])
    return _llama(config) | {"unrotated_layers": frozenset(unrotated)}


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, _BIASES),
    "smollm3": Family("SmolLM3ForCausalLM", _smollm3, (*_BIASES, *WINDOWS, "no_rope_layers")),
}
