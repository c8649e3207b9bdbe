"""Digests that tell what a new config changes, and so which processes stay. Imports no Ray."""

import functools
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from pathlib import Path

from xxhash import xxh3_64

from warmkv.deployments.api.settings import ApiSettings
from warmkv.deployments.settings import IN_PLACE, SERVER_WIDE, ServerSettings
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.paths import expanded

_ROOT = Path(__file__).parents[1]


@functools.cache
def code_version() -> str:
    folders = (_ROOT / name for name in ("deployments", "engine", "kernels"))
    files = sorted(file for folder in folders for file in folder.glob("**/*.py"))
    return xxh3_64(b"".join(file.read_bytes() for file in files)).hexdigest()


def model_version(settings: ServerSettings, spec: ModelSpec) -> str:
    """The weights, the meaning of token ids, and the way in which prefixes are hashed."""
    return _digest(_identity(spec), settings.quantization, settings.block_size)


def engine_version(settings: ServerSettings, spec: ModelSpec, model_version: str) -> str:
    fixed = {k: v for k, v in asdict(settings).items() if k not in IN_PLACE | SERVER_WIDE}
    draft = spec.draft and _identity(spec.draft)
    return _digest(code_version(), model_version, draft, fixed, settings.has_adapters)


def api_version(settings: ServerSettings, engine_version: str) -> str:
    """What turns a request into token ids, and checks it."""
    names = {declared.name for declared in fields(ApiSettings)} - SERVER_WIDE
    read = {name: getattr(settings, name) for name in names}
    stamps = _stamps([expanded(settings.chat_template or "")])  # it may be no path
    return _digest(engine_version, read, settings.max_streams_per_request, stamps)


def ingress_version(settings: ServerSettings) -> str:
    fixed = {name: getattr(settings, name) for name in SERVER_WIDE - IN_PLACE}
    return _digest(code_version(), fixed)


def _identity(spec: ModelSpec) -> object:
    """Without its draft model, which changes no answer."""
    files = () if spec.checkpoint.revision else spec.checkpoint.files()
    return asdict(replace(spec, draft=None)), _stamps(files)


def _stamps(files: Iterable[Path]) -> dict[str, tuple[int, int]]:
    """Sizes and times, since reading a large model through would hold up every deploy."""
    found = {str(it): it.stat() for it in files if os.path.isfile(it)}  # noqa: PTH113 - never raises
    return {name: (it.st_size, it.st_mtime_ns) for name, it in found.items()}


def _digest(*parts: object) -> str:
    return xxh3_64(json.dumps(parts, sort_keys=True, default=sorted).encode()).hexdigest()
