"""Qwen3-Next and Qwen3.5, with Gated DeltaNet in most layers and gated attention in the rest."""

from dataclasses import replace
from typing import Any

from warmkv.engine.models.families.family import (
    RECURRENT,
    Config,
    Family,
    Fields,
    biased,
    experts,
    recurrent,
)
from warmkv.engine.models.spec import Names
from warmkv.kernels.dimensions import Recurrence

_QWEN3_5 = Names(
    recurrent="linear_attn",
    recurrent_in=("in_proj_qkv", "in_proj_z"),
    recurrent_steps=("in_proj_b", "in_proj_a"),
    shared_gate="mlp.shared_expert_gate",
    stacked_experts=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)
_NEXT = replace(_QWEN3_5, recurrent_in=("in_proj_qkvz",), recurrent_steps=("in_proj_ba",))
_READS = ("attention_bias", "partial_rotary_factor", RECURRENT)
_MOE = (*_READS, "num_experts")
_GATES: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (None, True),
    "output_gate_type": (None, "silu", "swish"),
}


def _dense(config: Config) -> Fields:
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    sizes = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    return recurrent(config, Recurrence("delta", *heads, *sizes)) | {
        "names": _QWEN3_5,
        "biased": biased(config, "attention_bias"),
        "norm_offset": 1.0,
        "qk_norm": "head",
        "gates_attention": True,
    }


def _moe(config: Config, **details: Any) -> Fields:
    details["shared_size"] = config.shared_expert_intermediate_size
    counts = config.num_experts, config.num_experts_per_tok
    return _dense(config) | {
        "experts": experts(config, config.moe_intermediate_size, counts, **details)
    }


def _next(config: Config) -> Fields:
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - {*config.mlp_only_layers}
    return _moe(config, layers=layers, renormalizes=config.norm_topk_prob) | {"names": _NEXT}


def _for_text(written: dict[str, Any]) -> dict[str, Any]:
    """Images have three axes of positions. In text those are equal, and the rotation is plain."""

    def plain(rope: dict[str, Any]) -> dict[str, Any]:
        return {key: it for key, it in rope.items() if not key.startswith("mrope_")}

    ropes = (key for key in ("rope_parameters", "rope_scaling") if written.get(key))
    return written | {key: plain(written[key]) for key in ropes}


def _moe_for_text(written: dict[str, Any]) -> dict[str, Any]:
    """No layer of it has a dense MLP, so its config has no size for one."""
    return {"intermediate_size": 1} | _for_text(written)


FAMILIES = {
    "qwen3_next": Family("Qwen3NextForCausalLM", _next, _MOE, _GATES),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _dense, _READS, _GATES, _for_text),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", _moe, _MOE, _GATES, _moe_for_text),
}
