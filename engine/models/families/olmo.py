"""OLMo 2 and 3, which normalize what leaves a branch, and not what enters it."""

from typing import Any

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


def _rope_by_layer_type(written: dict[str, Any]) -> dict[str, Any]:
    """One theta holds for all layers, and a scaling only for those that do not slide.

    transformers 5.0 to 5.12 saved one flat `rope_parameters`, all of which later versions pass
    over. In a config of transformers 4, they keep `rope_theta` from the sliding layers.
    """
    flat = written.get("rope_parameters") or {}
    if "full_attention" in flat:
        return written
    theta = flat.get("rope_theta", written.get("rope_theta"))
    plain = {} if theta is None else {"rope_theta": theta}
    scaled = plain | (written.get("rope_scaling") or flat)
    scaled.setdefault("rope_type", scaled.get("type", "default"))
    nested = {"full_attention": scaled, "sliding_attention": plain | {"rope_type": "default"}}
    kept = {key: value for key, value in written.items() if key != "rope_scaling"}
    return kept | {"rope_parameters": nested}


FAMILIES = {
    "olmo2": Family("Olmo2ForCausalLM", _olmo, ("attention_bias",)),
    "olmo3": Family(
        "Olmo3ForCausalLM", _olmo, ("attention_bias", *WINDOWS), modernize=_rope_by_layer_type
    ),
}
