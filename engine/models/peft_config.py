"""Reads the config of a LoRA adapter as the peft library writes it."""

import json
import math
import re
from typing import Any

from warmkv.engine.errors import AdapterError

CONFIG = "adapter_config.json"
MAX_CONFIG_BYTES = 2**20

# The others, such as PiSSA, OLoRA and LoftQ, change the base model's weights as peft loads them.
_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    "init_lora_weights": _INITIALIZATIONS,
}
_READ = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision"),
    # The tensors show which modules these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # For training, for initialization, or for kinds of module that are refused anyway.
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("ensure_weight_tying", "fan_in_fan_out"),
)


class PeftConfig:
    """Any other option that is switched on is refused, so a new variant of LoRA is too."""

    def __init__(self, text: bytes) -> None:
        try:
            options = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise AdapterError(f"{CONFIG} is not valid JSON: {error}.") from error
        if not isinstance(options, dict):
            raise AdapterError(f"{CONFIG} must hold a JSON object.")
        for option in (*_ALLOWED, *options):
            value, is_known = options.get(option), option in (*_READ, *_WITHOUT_EFFECT)
            if value not in _ALLOWED[option] if option in _ALLOWED else value and not is_known:
                raise _unsupported(option, value)
        self._options = options

    def rank(self, module: str) -> float:
        return self._number("r", "rank_pattern", module)

    def scale(self, module: str) -> float:
        """For a module whose rank is positive."""
        rank, alpha = self.rank(module), self._number("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank)

    def _number(self, option: str, exceptions: str, module: str) -> float:
        """The first of the exceptions' patterns that matches the end of the module's name wins."""
        value, patterns = self._options.get(option, 8), self._options.get(exceptions) or {}
        try:
            for pattern, own in patterns.items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    option, value = exceptions, own
                    break
        except (AttributeError, re.error) as error:
            raise _unsupported(exceptions, patterns) from error
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise _unsupported(option, value)
        return float(value)


def _unsupported(option: str, value: Any) -> AdapterError:
    return AdapterError(f"{CONFIG} sets {option!r} to {json.dumps(value)}, which is not supported.")
