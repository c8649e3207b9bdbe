"""Fills in the settings whose defaults depend on the device and the model. Imports no torch."""

import dataclasses
import logging
import os
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil

from warmkv.engine.errors import StartupError
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.cuda import flash_probe

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=EngineSettings)
FlashProbe = Callable[[], flash_probe.Fault | None]

_DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {"block_size": 16, "max_num_seqs": 64},
    "cuda": {"block_size": 16, "max_num_seqs": 256},
}
_KV_CACHE_FRACTION = {"cpu": 0.25, "cuda": 0.9}
_KV_STORE_GB = 16.0
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_FILES = [  # in cgroup v2 and in v1: the limit, the usage, and the field that counts there
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]

FLASH_ATTN_BLOCK_SIZE = 256  # its block size must be a multiple of this
FLASH_ATTN_HEAD_SIZE = 256  # at most
MAX_HEAD_SIZE = 512


def resolve(
    settings: S,
    spec: ModelSpec,
    device: Literal["cpu", "cuda"],
    probe: FlashProbe = flash_probe.find_fault,
) -> S:
    """Choose, once for a whole fleet, all that its engines and its router must agree on.

    `probe` looks for flash-attn where the engines will run, by default in this process.
    """
    if (settings.max_model_len or 0) > spec.context_limit:
        raise StartupError(
            f"max_model_len is {settings.max_model_len}, "
            f"but the model's limit is {spec.context_limit}."
        )
    for name, model in (("model", spec), ("draft model", spec.draft)):
        if model and (size := max(it.heads.size for it in model.attentions)) > MAX_HEAD_SIZE:
            raise StartupError(f"The {name}'s head size is {size}; the limit is {MAX_HEAD_SIZE}.")
    if spec.draft and spec.draft.recurrent_layers:
        raise StartupError(
            "The draft model has recurrent layers, which only the served model may have. "
            "Choose another, or none: prompts and grammars still give drafts."
        )
    if spec.packing and settings.quantization:  # published codes keep 16-bit activations
        settings = dataclasses.replace(settings, quantization="int8")
    if device == "cuda":
        settings = _resolve_gpu(settings, spec, probe)
    chosen = {name: getattr(settings, name) or value for name, value in _DEFAULTS[device].items()}
    if settings.kv_cache_tokens is None:
        chosen["kv_cache_fraction"] = settings.kv_cache_fraction or _KV_CACHE_FRACTION[device]
    if settings.kv_store_dir:
        chosen["kv_store_gb"] = settings.kv_store_gb or _KV_STORE_GB
    if settings.enable_speculation is None:
        chosen["enable_speculation"] = device == "cpu" or settings.exact or bool(spec.draft)
    return dataclasses.replace(settings, device=device, **chosen)


def _resolve_gpu(settings: S, spec: ModelSpec, probe: FlashProbe) -> S:
    chosen: dict[str, Any] = {"dtype": settings.dtype}
    if settings.dtype == "auto":
        chosen["dtype"] = "float16" if spec.dtype == "float16" else "bfloat16"
    if settings.kv_cache_dtype not in ("auto", "int8", chosen["dtype"]):
        raise StartupError(
            f"On a GPU the KV pool has the precision of 'dtype', here {chosen['dtype']}, or int8, "
            f"so 'kv_cache_dtype' cannot be {settings.kv_cache_dtype}."
        )
    chosen["attention_backend"] = _attention_backend(settings, spec, probe)
    if chosen["attention_backend"] == "flash-attn":
        chosen["block_size"] = settings.block_size or FLASH_ATTN_BLOCK_SIZE
    return dataclasses.replace(settings, **chosen)


def _attention_backend(settings: EngineSettings, spec: ModelSpec, probe: FlashProbe) -> str:
    if settings.attention_backend == "triton":
        return "triton"
    is_required = settings.attention_backend == "flash-attn"
    if obstacle := _flash_attn_obstacle(settings, spec):
        if is_required:
            raise StartupError(f"Setting 'attention_backend' is flash-attn, which {obstacle}.")
        logger.info("Attention is Triton's, because flash-attn %s.", obstacle)
        return "triton"
    fault = probe()
    # A node that could not be asked refuses for itself, since each engine resolves again.
    if fault is None or (is_required and not fault.is_certain):
        return "flash-attn"
    if is_required:
        raise StartupError(
            f"Setting 'attention_backend' is flash-attn, which {fault.reason}. Install release "
            f"{flash_probe.SUPPORTED} on every GPU node, or set 'attention_backend' to triton."
        )
    level = logging.INFO if fault == flash_probe.NOT_INSTALLED else logging.WARNING
    logger.log(level, "Attention is Triton's, because flash-attn %s.", fault.reason)
    return "triton"


def _flash_attn_obstacle(settings: EngineSettings, spec: ModelSpec) -> str | None:
    if settings.exact:
        return "cannot give 'exact' answers"
    if (settings.block_size or 0) % FLASH_ATTN_BLOCK_SIZE:
        return f"needs a 'block_size' of {FLASH_ATTN_BLOCK_SIZE} or more"
    if settings.kv_cache_dtype == "int8":
        return "cannot read a 'kv_cache_dtype' of int8"
    if any(model and model.has_sinks for model in (spec, spec.draft)):
        return "has no attention sinks"
    for size in (it.heads.size for model in (spec, spec.draft) if model for it in model.attentions):
        if size % 8 or size > FLASH_ATTN_HEAD_SIZE:
            return f"needs a head size up to {FLASH_ATTN_HEAD_SIZE} in multiples of 8, not {size}"
    return None


def context_length(settings: EngineSettings, spec: ModelSpec, pool_tokens: int) -> int:
    """The `max_model_len` of an engine whose pool holds `pool_tokens`."""
    if (settings.max_model_len or 2) > pool_tokens:
        raise StartupError(
            f"The KV pool holds {pool_tokens} tokens, too few for one request of "
            f"{settings.max_model_len or 2}. Enlarge the pool or lower max_model_len."
        )
    return settings.max_model_len or min(spec.context_limit, pool_tokens)


def available_cores() -> int:
    """Physical cores that this process may use, within a container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers(
        "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    return min(cores, max(1, quota[0] // quota[1])) if quota else cores


def available_memory_bytes() -> int:
    """Host memory that this process could still take, within a container's limit."""
    available: int = psutil.virtual_memory().available
    for limit_file, usage_file, field in _MEMORY_FILES:
        if limit := _cgroup_numbers(limit_file):
            # The container's file cache counts against its limit too, but gives way.
            usage = dict(pairwise(_cgroup_words(usage_file)))  # a sandbox may lack this file
            available = min(available, max(0, limit[0] - int(usage.get(field, 0))))
    return available


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in some limit files; none if there is no such limit."""
    words = _cgroup_words(*names)
    return [] if "max" in words or "-1" in words else [int(word) for word in words]


def _cgroup_words(*names: str) -> list[str]:
    paths = [_CGROUP / name for name in names]
    return [word for path in paths if path.exists() for word in path.read_text().split()]
