"""Qwen2, with biases, and Qwen3, with norms on queries and keys, also as a mixture of experts."""

from warmkv.engine.models.families.family import WINDOWS, Config, Family, Fields, biased, experts

_QWEN3 = (*WINDOWS, "attention_bias", "qk_norm", "use_qk_norm", "qk_layernorm")


def _qwen2(config: Config) -> Fields:
    return {"biased": frozenset({"qkv"})}


def _qwen3(config: Config) -> Fields:
    return {"biased": biased(config, "attention_bias"), "qk_norm": "head"}


def _qwen3_moe(config: Config) -> Fields:
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - {*config.mlp_only_layers}
    details = {"layers": layers, "renormalizes": config.norm_topk_prob}
    return _qwen3(config) | {"experts": experts(config, config.moe_intermediate_size, **details)}


FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, (*WINDOWS, "attention_bias")),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, _QWEN3),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", _qwen3_moe, (*_QWEN3, "num_experts", "num_local_experts")
    ),
}
