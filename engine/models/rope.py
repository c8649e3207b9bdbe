"""Reads a config's RoPE scaling, which slows some rotations down to fit a longer context.

Each scaling gives every pair of a head's values a share, from 0 to 1, of the whole slowdown.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmkv.engine.models.options import require, unsupported

_ORIGINAL_LIMIT = "original_max_position_embeddings"
_COMMON_PARAMETERS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LIMIT}
# Each scaling's own. Those whose frequencies move with a sequence's length ("dynamic", "longrope")
# would make a cached key depend on what follows it.
_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"}
    | {"mscale", "mscale_all_dim"},
}


class Scaling(NamedTuple):
    context_limit: int
    speeds: tuple[float, ...] = ()  # for each pair, as a share of its unscaled frequency
    amplitude: float = 1.0


def read_scaling(rope: Mapping[str, Any], head_size: int, max_positions: int) -> Scaling:
    require(rope, {"rope_type": list(_PARAMETERS), "partial_rotary_factor": (None, 1)})
    kind, theta = rope["rope_type"], rope["rope_theta"]
    unknown = rope.keys() - _COMMON_PARAMETERS - _PARAMETERS[kind]
    require(rope, dict.fromkeys(unknown, (None,)), "the RoPE parameter ")
    if type(theta) not in (int, float) or not theta > 1:
        raise unsupported("rope_theta", theta, "a number above 1")
    if kind == "default":
        return Scaling(max_positions)

    factor, shares, amplitude = rope["factor"], [1.0] * (head_size // 2), 1.0
    if kind == "llama3":
        shares = _llama3_shares(rope, head_size)
    elif kind == "yarn":
        factor = factor or max_positions / rope[_ORIGINAL_LIMIT]
        shares, amplitude = _yarn_shares(rope, head_size), _yarn_amplitude(rope, factor)
        # Qwen has its users add YaRN to a config and leave max_position_embeddings as it is.
        max_positions = max(max_positions, int(factor * rope[_ORIGINAL_LIMIT]))
    clamped = (min(max(share, 0), 1) for share in shares)
    return Scaling(max_positions, tuple(1 - it + it / factor for it in clamped), amplitude)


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
