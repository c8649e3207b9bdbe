"""gpt-oss: a mixture of experts with biases throughout, and attention sinks."""

from warmkv.engine.models.families.family import WINDOWS, Config, Family, Fields, biased, experts
from warmkv.engine.models.spec import Names

_NAMES = Names(
    router="mlp.router",
    expert_gate_up=("mlp.experts.gate_up_proj",),
    expert_down="mlp.experts.down_proj",
)


def _gpt_oss(config: Config) -> Fields:
    return {
        "names": _NAMES,
        "biased": biased(config, "attention_bias") | {"mlp"},
        "has_sinks": True,
        "activation": "clamped_swiglu",
        "experts": experts(config, config.intermediate_size),
        "interleaves_gate_up": True,
    }


FAMILIES = {
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _gpt_oss,
        (*WINDOWS, "attention_bias", "num_local_experts"),
        {"swiglu_alpha": (None, 1.702), "swiglu_limit": (None, 7)},  # built into the kernels
    )
}
