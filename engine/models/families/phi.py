"""Phi-3 and Phi-4, whose projections are stored stacked."""

from warmkv.engine.models.families.family import WINDOWS, Family
from warmkv.engine.models.spec import Names

_NAMES = Names(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))

FAMILIES = {
    "phi3": Family(
        "Phi3ForCausalLM",
        lambda config: {"names": _NAMES},
        # The published configs still name the code that transformers has since taken in.
        (*WINDOWS, "partial_rotary_factor", "auto_map"),
        {"lm_head_bias": (None, False)},
    )
}
