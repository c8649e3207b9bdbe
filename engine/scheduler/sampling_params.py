"""How a request's tokens are chosen, and when it ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from warmkv.engine.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 32
MAX_STOP_STRING_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_ALLOWED_TOKENS = 2**18
MAX_BAD_WORDS = 128
MAX_BAD_WORD_CHARS = 256

_OPTIONAL = {"seed", "max_tokens", "logprobs", "prompt_logprobs", "thinking_token_budget"}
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
    "thinking_token_budget": (Integral, -1, math.inf),
}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form of an answer: one of the first five. Names and meanings follow vLLM's class."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    json_object: bool | None = None
    whitespace_pattern: str | None = None  # between the parts of JSON, which is else on one line
    disable_any_whitespace: bool = False  # as it is by default

    def __post_init__(self) -> None:
        kinds = self.json, self.regex, self.choice, self.grammar, self.json_object or None
        if sum(kind is not None for kind in kinds) != 1:
            raise RequestError(
                "structured_outputs needs exactly one of json, regex, choice, grammar and "
                "json_object.",
                "structured_outputs",
            )
        if self.choice is not None and (isinstance(self.choice, str) or not self.choice):
            raise RequestError("choice must be a list of one or more texts.", "structured_outputs")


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
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    thinking_token_budget: int | None = None  # -1, like None, is no limit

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
        _check_count("allowed_token_ids", len(self.allowed_token_ids or ()), MAX_ALLOWED_TOKENS)
        _check_count("bad_words", len(self.bad_words or ()), MAX_BAD_WORDS)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, Real, -100, 100)
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            for token in getattr(self, name) or ():
                _check_range(name, token, Integral, 0, math.inf)
        _check_texts("stop", "stop string", self.stop_strings, MAX_STOP_STRING_CHARS)
        if isinstance(self.bad_words, str):
            raise RequestError("bad_words must be a list.", "bad_words")
        _check_texts("bad_words", "bad word", self.bad_words or (), MAX_BAD_WORD_CHARS)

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


def _check_texts(name: str, noun: str, texts: Sequence[str], longest: int) -> None:
    if not all(isinstance(text, str) and 0 < len(text) <= longest for text in texts):
        raise RequestError(f"Each {noun} must have 1 to {longest} characters.", name)
