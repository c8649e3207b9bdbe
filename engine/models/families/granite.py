"""Granite, which scales its embeddings, scores, branches and logits."""

from warmkv.engine.models.families.family import Config, Family, Fields, biased, experts
from warmkv.engine.models.options import unsupported
from warmkv.engine.models.spec import Names

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier")
_COMMON = (*_MULTIPLIERS, "logits_scaling", "attention_bias")
_MOE = Names(
    router="block_sparse_moe.router.layer",
    expert_gate_up=("block_sparse_moe.input_linear",),
    expert_down="block_sparse_moe.output_linear",
)
_SHARED_MLP = Names(gate_up=("shared_mlp.input_linear",), down="shared_mlp.output_linear")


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
    """With attention in every layer, and no experts."""
    if config.num_local_experts:
        raise unsupported("num_local_experts", config.num_local_experts, "0")
    rotates = config.position_embedding_type == "rope"
    return _common(config) | {
        "names": _SHARED_MLP,
        "intermediate_size": config.shared_intermediate_size,
        "unrotated_layers": frozenset(() if rotates else range(config.num_hidden_layers)),
    }


FAMILIES = {
    "granite": Family("GraniteForCausalLM", _dense, (*_COMMON, "mlp_bias")),
    "granitemoe": Family("GraniteMoeForCausalLM", _moe, (*_COMMON, "num_local_experts")),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        _granite4,
        (*_COMMON, "num_local_experts"),
        {
            "position_embedding_type": (None, "rope", "nope"),
            "normalization_function": (None, "rmsnorm"),
        },
    ),
}
