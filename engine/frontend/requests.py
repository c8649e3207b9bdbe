"""From a prompt and its sampling parameters to what an engine is asked."""

from __future__ import annotations

import dataclasses
import secrets
from array import array
from collections.abc import Iterable
from typing import Any

from warmkv.engine.errors import RequestError, StartupError
from warmkv.engine.models.checkpoint import read_json
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Request
from warmkv.engine.scheduler.sampling_params import SamplingParams

_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def sampling_defaults(spec: ModelSpec) -> dict[str, Any]:
    """The `SamplingParams` that the model's generation config recommends."""
    path = spec.checkpoint.folder() / "generation_config.json"
    config = read_json(path) if path.exists() else {}
    defaults = {name: config[name] for name in _MODEL_DEFAULTS if config.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(f"In {path}: {error}") from error
    return defaults


def token_array(tokens: Iterable[int]) -> array[int]:
    try:
        return array("i", tokens)
    except (OverflowError, TypeError) as error:
        raise RequestError("A prompt must be text or the model's token ids.", "prompt") from error


def choice_requests(request: Request) -> list[Request]:
    """One request for each of `params.n`, with a seed and without what concerns only text."""
    params = request.params
    seed = secrets.randbits(63) if params.seed is None else params.seed
    single = dataclasses.replace(params, n=1, stop=None)
    return [
        dataclasses.replace(
            request, id=f"{request.id}-{choice}", params=single, seed=seed, choice=choice
        )
        for choice in range(params.n)
    ]
