"""OLMo 2 and 3, which normalize what leaves a branch, and not what enters it."""

from warmkv.engine.models.families.family import WINDOWS, Config, Family, Fields, biased
from warmkv.engine.models.spec import Names

_NAMES = Names(
    attention_norm=None,
    after_attention_norm="post_attention_layernorm",
    mlp_norm=None,
    after_mlp_norm="post_feedforward_layernorm",
)


def _olmo(config: Config) -> Fields:
    return {"names": _NAMES, "biased": biased(config, "attention_bias"), "qk_norm": "projection"}


FAMILIES = {
    "olmo2": Family("Olmo2ForCausalLM", _olmo, ("attention_bias",)),
    "olmo3": Family("Olmo3ForCausalLM", _olmo, ("attention_bias", *WINDOWS)),
}
