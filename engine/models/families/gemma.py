"""Gemma 2 and 3, with GELU and a norm on either side of each branch."""

from warmkv.engine.models.families.family import WINDOWS, Config, Family, Fields, biased
from warmkv.engine.models.spec import Names

_NAMES = Names(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
)
_READS = (
    *(*WINDOWS, "sliding_window_pattern", "attention_bias", "query_pre_attn_scalar"),
    *("hidden_act", "final_logit_softcapping"),
)
_GELU = {"hidden_activation": (None, "gelu_pytorch_tanh")}


def _common(config: Config) -> Fields:
    return {
        "names": _NAMES,
        "biased": biased(config, "attention_bias"),
        "norm_offset": 1.0,
        "activation": "gelu",
        "embedding_scale": config.hidden_size**0.5,
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "logit_soft_cap": config.final_logit_softcapping,
    }


def _gemma2(config: Config) -> Fields:
    return _common(config) | {"attention_soft_cap": config.attn_logit_softcapping}


def _gemma3(config: Config) -> Fields:
    return _common(config) | {"qk_norm": "head"}


FAMILIES = {
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _gemma2,
        (*_READS, "attn_logit_softcapping"),
        _GELU,
        outgrows_float16=True,
    ),
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma3, _READS, _GELU, outgrows_float16=True),
}
