"""What a family's file says, and what several of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from warmkv.engine.errors import StartupError
from warmkv.engine.models.options import unsupported
from warmkv.engine.models.spec import Experts
from warmkv.kernels.dimensions import Recurrence

Config = Any  # transformers' for the family, with its defaults filled in
Fields = dict[str, Any]  # of `ModelSpec`

WINDOWS = ("sliding_window",)
RECURRENT = "linear_attention"  # a layer type, which transformers also makes of "mamba"
MAX_KEY_SIZE = 256  # of a recurrence; a GPU keeps that many rows of its matrix in registers


@dataclass(frozen=True)
class Family:
    """How the models of one `model_type` differ from Llama."""

    architecture: str
    describe: Callable[[Config], Fields] = lambda config: {}
    # The options and layer types that `config.py` would refuse, but it implements or ignores.
    reads: tuple[str, ...] = ()
    requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # allowed values
    # Rewrites a config.json that today's transformers would misread.
    modernize: Callable[[dict[str, Any]], dict[str, Any]] = lambda written: written
    outgrows_float16: bool = False  # its activations do, whatever its weights are stored in


def biased(config: Config, *options: str) -> frozenset[str]:
    parts = {"attention_bias": ("qkv", "attention_out"), "mlp_bias": ("mlp",)}
    parts |= {"mamba_proj_bias": ("recurrent",), "mamba_conv_bias": ("convolution",)}
    return frozenset(part for it in options if getattr(config, it) for part in parts[it])


def experts(
    config: Config, inner_size: int, counts: tuple[int, int] | None = None, **details: Any
) -> Experts:
    """`counts` are of all experts and of a token's, where the config names them its own way."""
    count, top_k = counts or (config.num_local_experts, config.num_experts_per_tok)
    if not 1 <= top_k <= count:
        raise unsupported("num_experts_per_tok", top_k, f"from 1 to the {count} experts")
    everywhere: Fields = {"layers": frozenset(range(config.num_hidden_layers))}
    return Experts(count, top_k, inner_size, **everywhere | details)


def recurrent(config: Config, shape: Recurrence) -> Fields:
    layers = frozenset(at for at, kind in enumerate(config.layer_types) if kind == RECURRENT)
    if not layers:
        return {}
    _, *sizes = shape
    if (
        min(sizes) < 1
        or shape.taps < 2
        or shape.value_heads % shape.key_heads
        or shape.key_size > MAX_KEY_SIZE
    ):
        raise StartupError(
            f"The model's recurrent layers have {shape.key_heads} key heads of {shape.key_size}, "
            f"{shape.value_heads} value heads of {shape.value_size} and a convolution of "
            f"{shape.taps}. Supported: key heads of up to {MAX_KEY_SIZE} that divide the value "
            "heads, and a convolution of 2 or more."
        )
    if len(layers) == config.num_hidden_layers:
        raise unsupported("layer_types", [RECURRENT], "at least one layer with attention")
    return {"recurrence": shape, "recurrent_layers": layers}
