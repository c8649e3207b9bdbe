"""GLM-4, which rotates neighbours in half of a head. Its later models add norms after branches."""

from warmkv.engine.models.families.family import Config, Family, Fields, biased
from warmkv.engine.models.spec import Names

_GLM = Names(gate_up=("mlp.gate_up_proj",))
_GLM4 = Names(
    gate_up=_GLM.gate_up,
    after_attention_norm="post_self_attn_layernorm",
    after_mlp_norm="post_mlp_layernorm",
)
_READS = ("attention_bias", "partial_rotary_factor")


def _glm(config: Config) -> Fields:
    parts = biased(config, "attention_bias") - {"attention_out"}
    return {"names": _GLM, "biased": parts, "rotates_neighbours": True}


def _glm4(config: Config) -> Fields:
    return _glm(config) | {"names": _GLM4}


FAMILIES = {
    "glm": Family("GlmForCausalLM", _glm, _READS),
    "glm4": Family("Glm4ForCausalLM", _glm4, _READS, outgrows_float16=True),
}
