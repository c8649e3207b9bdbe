"""What a family's file says, and what several of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from warmkv.engine.models.options import unsupported
from warmkv.engine.models.spec import Experts

Config = Any  # transformers' for the family, with its defaults filled in
Fields = dict[str, Any]  # of `ModelSpec`

WINDOWS = ("sliding_window",)


@dataclass(frozen=True)
class Family:
    """How the models of one `model_type` differ from Llama."""

    architecture: str
    describe: Callable[[Config], Fields] = lambda config: {}
    # Of the options that `config.py` would refuse, those that it implements or ignores.
    reads: tuple[str, ...] = ()
    requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # allowed values
    # Rewrites a config.json that today's transformers would misread.
    modernize: Callable[[dict[str, Any]], dict[str, Any]] = lambda written: written
    outgrows_float16: bool = False  # its activations do, whatever its weights are stored in


def biased(config: Config, *options: str) -> frozenset[str]:
    parts = {"attention_bias": ("qkv", "attention_out"), "mlp_bias": ("mlp",)}
    return frozenset(part for it in options if getattr(config, it) for part in parts[it])


def experts(config: Config, inner_size: int, **details: Any) -> Experts:
    count, top_k = config.num_local_experts, config.num_experts_per_tok
    if not 1 <= top_k <= count:
        raise unsupported("num_experts_per_tok", top_k, f"from 1 to the {count} experts")
    everywhere: Fields = {"layers": frozenset(range(config.num_hidden_layers))}
    return Experts(count, top_k, inner_size, **everywhere | details)
