"""How a request's tokens are chosen, and when it ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from warmkv.engine.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 32
MAX_STOP_STRING_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids

_OPTIONAL = {"seed", "max_tokens", "logprobs", "prompt_logprobs"}
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, MAX_CHOICES),
    "temperature": (Real, 0, 2),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, 2**31 - 1),
    "min_p": (Real, 0, 1),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "max_tokens": (Integral, 0, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names and meanings follow vLLM's class of the same name."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 both keep every token
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16  # None runs to the context limit
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # How many alternatives to report beside each token. None reports no logprobs at all.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, empty in (("stop_token_ids", ()), ("logit_bias", {})):
            if getattr(self, name) is None:  # as vLLM allows
                object.__setattr__(self, name, empty)
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                _check_range(name, value, kind, low, high)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens.", "min_tokens")
        _check_count("stop", len(self.stop_strings), MAX_STOP_STRINGS)
        _check_count("stop_token_ids", len(self.stop_token_ids), MAX_LISTED_TOKENS)
        _check_count("logit_bias", len(self.logit_bias), MAX_LISTED_TOKENS)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, Real, -100, 100)
        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(self, name):
                _check_range(name, token, Integral, 0, math.inf)
        for text in self.stop_strings:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_STRING_CHARS:
                raise RequestError(
                    f"Each stop string must have 1 to {MAX_STOP_STRING_CHARS} characters.", "stop"
                )

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def counts_output(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)


def _check_range(name: str, value: float, kind: type, low: float, high: float) -> None:
    if not (isinstance(value, kind) and low <= value <= high):
        noun = "an integer" if kind is Integral else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be {noun} {span}, not {value!r}.", name)


def _check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"{name} has {count} entries; the limit is {limit}.", name)
