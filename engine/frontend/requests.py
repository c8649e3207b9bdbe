"""From a prompt and its sampling parameters to what an engine is asked."""

from __future__ import annotations

import dataclasses
import secrets
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from warmkv.engine.errors import RequestError, StartupError
from warmkv.engine.frontend.reply_formats import Thinking, Thoughts
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.models.checkpoint import read_json
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Request, ThinkingBudget, TokenRules
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.settings import EngineSettings

_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def sampling_defaults(spec: ModelSpec) -> dict[str, Any]:
    """The `SamplingParams` that the model's generation config recommends."""
    path = spec.checkpoint.folder() / "generation_config.json"
    config = read_json(path) if path.exists() else {}
    defaults = {name: config[name] for name in _MODEL_DEFAULTS if config.get(name) is not None}
    if isinstance(suppressed := config.get("suppress_tokens"), list):  # Gemma 4 12B needs them
        known = range(spec.vocab_size)
        defaults["logit_bias"] = {it: -100 for it in suppressed if type(it) is int and it in known}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(f"In {path}: {error}") from error
    return defaults


def takes_snapshots(settings: EngineSettings, spec: ModelSpec) -> bool:
    """Whether an engine has a use for a request's `stable_tokens`."""
    return settings.enable_prefix_caching and bool(spec.recurrent_layers or spec.windowed_layers)


def token_array(tokens: Iterable[int]) -> array[int]:
    try:
        return array("i", tokens)
    except (OverflowError, TypeError) as error:
        raise RequestError("A prompt must be text or the model's token ids.", "prompt") from error


def token_rules(
    tokenizer: Tokenizer, params: SamplingParams, thinking: Thinking, thoughts: Thoughts
) -> TokenRules | None:
    allowed = None
    if params.allowed_token_ids:  # an id beyond the vocabulary is for `TokenLimits` to refuse
        size = len(tokenizer.token_bytes)
        is_allowed = np.zeros(size, bool)
        is_allowed[[token for token in params.allowed_token_ids if token < size]] = True
        allowed = np.packbits(is_allowed, bitorder="little").tobytes()
    banned = {
        tuple(tokenizer.continuation(space + word.lstrip()))
        for word in params.bad_words or ()
        for space in ("", " ")
        if word.strip()
    }
    budget = None
    if thinking != "never" and params.thinking_token_budget not in (None, -1):
        opener = thoughts.opener if thinking == "optional" else ""
        markers = tokenizer.control_tokens(opener + thoughts.closer)
        budget = ThinkingBudget(
            (params.thinking_token_budget or 0) + len(tokenizer.continuation(opener)),
            opener.encode(),
            thoughts.closer.encode(),
            tuple(tokenizer.continuation(thoughts.closer)),
            tuple((token, tokenizer.token_bytes[token]) for token in markers),
        )
    return TokenRules(allowed, tuple(banned), budget) if allowed or banned or budget else None


def choice_requests(request: Request) -> list[Request]:
    """One request for each of `params.n`, with a seed and without what an engine does not read."""
    params = request.params
    seed = secrets.randbits(63) if params.seed is None else params.seed
    single = dataclasses.replace(
        params, n=1, stop=None, structured_outputs=None, allowed_token_ids=None, bad_words=None
    )
    return [
        dataclasses.replace(
            request, id=f"{request.id}-{choice}", params=single, seed=seed, choice=choice
        )
        for choice in range(params.n)
    ]
