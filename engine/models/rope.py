"""Reads a config's RoPE scaling, which slows some rotations down to fit a longer context.

Each scaling gives every pair of a head's values a share, from 0 to 1, of the whole slowdown.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmkv.engine.models.options import require, unsupported
from warmkv.engine.models.spec import Rope

_ORIGINAL_LIMIT = "original_max_position_embeddings"
_COMMON_PARAMETERS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LIMIT}
# Each scaling's own. "dynamic" is missing: its frequencies move with a sequence's length, so a
# cached key would depend on what follows it. "longrope" has two sets, and an engine takes one.
_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"}
    | {"mscale", "mscale_all_dim", "attn_factor"},  # transformers and vLLM ignore the last
    "proportional": {"factor"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


class Scaling(NamedTuple):
    context_limit: int
    rope: Rope


def read_scaling(
    rope: Mapping[str, Any], head_size: int, max_positions: int, max_length: int | None = None
) -> Scaling:
    """`max_length` is the setting `max_model_len`."""
    require(rope, {"rope_type": list(_PARAMETERS)})
    kind, theta = rope["rope_type"], rope["rope_theta"]
    size = int(head_size * (rope.get("partial_rotary_factor") or 1))
    if size % 2 or not 0 < size <= head_size:
        raise unsupported("partial_rotary_factor", rope["partial_rotary_factor"], "whole pairs")
    unknown = rope.keys() - _COMMON_PARAMETERS - _PARAMETERS[kind]
    require(rope, dict.fromkeys(unknown, (None,)), "the RoPE parameter ")
    if type(theta) not in (int, float) or not theta > 1:
        raise unsupported("rope_theta", theta, "a number above 1")
    if kind == "default":
        return Scaling(max_positions, Rope(theta, size))
    if kind == "proportional":  # pairs and frequencies are a whole head's, but most stand still
        speeds = (1 / rope.get("factor", 1),) * (size // 2) + (0.0,) * ((head_size - size) // 2)
        return Scaling(max_positions, Rope(theta, head_size, speeds))
    if kind == "longrope":
        return Scaling(max_positions, _long_rope(rope, size, max_positions, max_length))

    factor, shares, amplitude = rope["factor"], [1.0] * (size // 2), 1.0
    if kind == "llama3":
        shares = _llama3_shares(rope, size)
    elif kind == "yarn":
        factor = factor or max_positions / rope[_ORIGINAL_LIMIT]
        shares, amplitude = _yarn_shares(rope, size), _yarn_amplitude(rope, factor)
        # Qwen has its users add YaRN to a config and leave max_position_embeddings as it is.
        max_positions = max(max_positions, int(factor * rope[_ORIGINAL_LIMIT]))
    clamped = (min(max(share, 0), 1) for share in shares)
    speeds = tuple(1 - it + it / factor for it in clamped)
    return Scaling(max_positions, Rope(theta, size, speeds, amplitude))


def _long_rope(
    rope: Mapping[str, Any], size: int, max_positions: int, max_length: int | None
) -> Rope:
    original = rope[_ORIGINAL_LIMIT]
    # The KV pool has no say: replicas with pools of different sizes must rotate alike.
    chosen = "long_factor" if (max_length or max_positions) > original else "short_factor"
    if len(factors := rope[chosen]) != size // 2:
        raise unsupported(f"the RoPE parameter {chosen}", factors, f"{size // 2} numbers")
    stretch = max(rope.get("factor") or max_positions / original, 1)
    amplitude = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, original))
    return Rope(rope["rope_theta"], size, tuple(1 / it for it in factors), amplitude)


def _llama3_shares(rope: Mapping[str, Any], head_size: int) -> list[float]:
    """Linear in the number of turns that a pair makes over the original context."""
    few, many = rope["low_freq_factor"], rope["high_freq_factor"]
    most_turns = rope[_ORIGINAL_LIMIT] / math.tau
    turns = (most_turns / rope["rope_theta"] ** (at / head_size) for at in range(0, head_size, 2))
    return [(many - it) / (many - few or 1e-9) for it in turns]


def _yarn_shares(rope: Mapping[str, Any], head_size: int) -> list[float]:
    """Linear in the pair's index, between those that make `beta_fast` and `beta_slow` turns."""
    first, last = (
        head_size / 2 * math.log(rope[_ORIGINAL_LIMIT] / math.tau / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return [(pair - first) / (last - first or 1e-3) for pair in range(head_size // 2)]


def _yarn_amplitude(rope: Mapping[str, Any], factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    gain = math.log(max(factor, 1)) / 10
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + gain * rope["mscale"]) / (1 + gain * rope["mscale_all_dim"]))
    return 1 + gain
