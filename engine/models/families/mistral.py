"""Mistral, which Mistral Small 3 also is, and Mixtral."""

from typing import Any

from warmkv.engine.models.families.family import WINDOWS, Config, Family, Fields, experts
from warmkv.engine.models.spec import Names

_MIXTRAL = Names(
    router="block_sparse_moe.gate",
    expert_gate_up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    expert_down="block_sparse_moe.experts.{}.w2",
)


def _mixtral(config: Config) -> Fields:
    return {"names": _MIXTRAL, "experts": experts(config, config.intermediate_size)}


def _as_ministral(written: dict[str, Any]) -> dict[str, Any]:
    """As `AutoConfig.from_pretrained` does, since only that class reads `layer_types`."""
    return written | {"model_type": "ministral"} if written.get("layer_types") else written


FAMILIES = {
    "mistral": Family("MistralForCausalLM", reads=WINDOWS, modernize=_as_ministral),
    "ministral": Family("MinistralForCausalLM", reads=WINDOWS),
    "mixtral": Family("MixtralForCausalLM", _mixtral, (*WINDOWS, "num_local_experts")),
}
