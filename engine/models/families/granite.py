"""Granite, which scales its embeddings, scores, branches and logits. Granite 4 adds Mamba-2."""

import math
from dataclasses import replace

from warmkv.engine.models.families.family import (
    RECURRENT,
    Config,
    Family,
    Fields,
    biased,
    experts,
    recurrent,
)
from warmkv.engine.models.options import unsupported
from warmkv.engine.models.spec import Names
from warmkv.kernels.dimensions import Recurrence

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier")
_COMMON = (*_MULTIPLIERS, "logits_scaling", "attention_bias")
_MOE = Names(
    router="block_sparse_moe.router.layer",
    expert_gate_up=("block_sparse_moe.input_linear",),
    expert_down="block_sparse_moe.output_linear",
)
_GRANITE_4 = replace(_MOE, gate_up=("shared_mlp.input_linear",), down="shared_mlp.output_linear")


def _common(config: Config) -> Fields:
    return {
        "biased": biased(config, "attention_bias"),
        "embedding_scale": config.embedding_multiplier,
        "attention_scale": config.attention_multiplier,
        "branch_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


def _dense(config: Config) -> Fields:
    return _common(config) | {"biased": biased(config, "attention_bias", "mlp_bias")}


def _moe(config: Config) -> Fields:
    return _common(config) | {"names": _MOE, "experts": experts(config, config.intermediate_size)}


def _granite4(config: Config) -> Fields:
    if (limit := config.time_step_limit) not in (None, (0, math.inf)):
        raise unsupported("time_step_limit", limit, "[0, Infinity]")
    heads = config.mamba_n_groups, config.mamba_n_heads
    shape = Recurrence(
        "mamba2", *heads, config.mamba_d_state, config.mamba_d_head, config.mamba_d_conv
    )
    rotates, shared_size = config.position_embedding_type == "rope", config.shared_intermediate_size
    fields = (
        _common(config)
        | recurrent(config, shape)
        | {
            "names": _GRANITE_4,
            "biased": biased(config, "attention_bias", "mamba_proj_bias", "mamba_conv_bias"),
            "intermediate_size": shared_size,
            "unrotated_layers": frozenset(() if rotates else range(config.num_hidden_layers)),
        }
    )
    if config.num_local_experts:
        fields["experts"] = experts(config, config.intermediate_size, shared_size=shared_size)
    return fields


FAMILIES = {
    "granite": Family("GraniteForCausalLM", _dense, (*_COMMON, "mlp_bias")),
    "granitemoe": Family("GraniteMoeForCausalLM", _moe, (*_COMMON, "num_local_experts")),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        _granite4,
        (*_COMMON, "num_local_experts", RECURRENT),
        {
            "position_embedding_type": (None, "rope", "nope"),
            "normalization_function": (None, "rmsnorm"),
        },
    ),
}
