"""Gemma 4. Its full layers have heads of their own, and its last layers may read earlier KV."""

from typing import Any

from warmkv.engine.models.families.family import WINDOWS, Config, Family, Fields, biased, experts
from warmkv.engine.models.options import unsupported
from warmkv.engine.models.spec import Names

_NAMES = Names(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    router="router.proj",
    expert_gate_up=("experts.{}.gate_proj", "experts.{}.up_proj"),
    expert_down="experts.{}.down_proj",
    stacked_experts=("experts.gate_up_proj", "experts.down_proj"),
    gain="layer_scalar",
)
_READS = (
    *(*WINDOWS, "attention_bias", "hidden_act", "final_logit_softcapping", "num_experts"),
    *("per_layer_config", "proportional"),
)
_REQUIRES: dict[str, tuple[Any, ...]] = {
    "hidden_activation": (None, "gelu_pytorch_tanh"),
    "use_bidirectional_attention": (None, "vision"),  # which text never meets
}


def _unified(config: Config) -> Fields:
    """The 12B model, which has neither experts nor per-layer embeddings."""
    return {
        "names": _NAMES,
        "biased": biased(config, "attention_bias"),
        "activation": "gelu",
        "embedding_scale": config.hidden_size**0.5,
        "logit_soft_cap": config.final_logit_softcapping,
        "qk_norm": "head",
        "normalizes_values": True,
        "attention_scale": 1.0,
        "full_values_are_keys": config.attention_k_eq_v,
        "first_sharing_layer": _first_sharing_layer(config),
        "doubles_sharing_mlps": config.use_double_wide_mlp,
    }


def _gemma4(config: Config) -> Fields:
    if (
        config.hidden_size_per_layer_input
        and config.vocab_size_per_layer_input != config.vocab_size
    ):
        raise unsupported(
            "vocab_size_per_layer_input", config.vocab_size_per_layer_input, "vocab_size"
        )
    fields = _unified(config) | {"layer_input_size": config.hidden_size_per_layer_input or 0}
    if config.enable_moe_block:
        details = {"shared_size": config.intermediate_size, "has_own_norms": True}
        counts = config.num_experts, config.top_k_experts
        fields["experts"] = experts(config, config.moe_intermediate_size, counts, **details)
    return fields


def _first_sharing_layer(config: Config) -> int | None:
    if not (sharing := config.num_kv_shared_layers):
        return None
    first: int = config.num_hidden_layers - sharing
    if sharing < 0 or set(config.layer_types[: max(first, 0)]) != set(config.layer_types):
        raise unsupported(
            "num_kv_shared_layers", sharing, "a number that leaves KV of each layer type"
        )
    return first


FAMILIES = {
    "gemma4_text": Family("Gemma4ForCausalLM", _gemma4, _READS, _REQUIRES, outgrows_float16=True),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM", _unified, _READS, _REQUIRES, outgrows_float16=True
    ),
}
