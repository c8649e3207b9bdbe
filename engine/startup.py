"""Builds an engine from settings: kernels, weights, the pool, and a warm-up."""

import logging
import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module

import torch
from xxhash import xxh3_64_hexdigest

from warmkv.engine.defaults import available_cores, context_length, resolve
from warmkv.engine.engine import Engine
from warmkv.engine.errors import StartupError
from warmkv.engine.kv.eviction import eviction_policy
from warmkv.engine.kv.fingerprint import Fingerprint, kernel_version
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.models.decoder import Decoder
from warmkv.engine.models.layers import rotation_table
from warmkv.engine.models.loader import CheckpointWeights, WeightSource, on_all_cores
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import TokenLimits
from warmkv.engine.scheduler.reuse_tracker import ReuseTracker
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.settings import EngineSettings
from warmkv.engine.speculation.draft import MAX_DRAFT_TOKENS
from warmkv.engine.speculation.startup import build_speculator
from warmkv.engine.store.disk import DiskStore
from warmkv.engine.store.startup import open_store
from warmkv.engine.worker.devices import Cpu, CpuArithmeticError, Device, Gpu
from warmkv.engine.worker.kv_cache import CacheFormat, KVCache
from warmkv.engine.worker.runner import Runner
from warmkv.engine.worker.warm_up import run_typical_steps, warm_up
from warmkv.kernels.interface import Kernels

logger = logging.getLogger(__name__)


@dataclass
class LoadedEngine:
    engine: Engine
    cache: KVCache
    device: Device
    settings: EngineSettings
    spec: ModelSpec
    store: DiskStore | None = None

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Slow for a model in a folder, whose weights it reads through."""
        versions = (f"{name} {import_module(name).__version__}" for name in self.device.libraries)
        ropes = dict.fromkeys(map(self.spec.rope_of, range(self.spec.layers)))
        tables = (rotation_table(rope, 4096) for rope in ropes)
        return Fingerprint(
            model=self.spec,
            weights=self.spec.checkpoint.weights_version(),
            quantization=self.settings.quantization,
            kv_format=repr(self.cache.format),
            arithmetic=self.device.arithmetic,
            rotation=xxh3_64_hexdigest(b"".join(table.numpy().tobytes() for table in tables)),
            libraries=", ".join(versions),
            kernels=kernel_version(),
        )


def load_engine(
    settings: EngineSettings,
    spec: ModelSpec,
    *,
    kernels: Kernels | None = None,
    weights: WeightSource | None = None,
) -> LoadedEngine:
    """`kernels` and `weights` default to the device's and the checkpoint's."""
    try:
        return _load_on_device(settings, spec, kernels, weights)
    except CpuArithmeticError as error:
        if kernels or settings.compute_dtype != "auto":
            raise
        logger.warning("%s Computing in float32 instead, which is slower.", error)
    # Out here, the traceback no longer holds the first attempt's weights.
    return _load_on_device(replace(settings, compute_dtype="float32"), spec, kernels, weights)


def _load_on_device(
    settings: EngineSettings, spec: ModelSpec, kernels: Kernels | None, weights: WeightSource | None
) -> LoadedEngine:
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available())
    settings = resolve(settings, spec, "cuda" if on_gpu else "cpu")
    device = (Gpu if on_gpu else Cpu)(settings, kernels)
    try:
        if settings.max_num_batched_tokens is None:
            step_tokens = max(device.step_tokens(spec), settings.max_num_seqs or 0)
            settings = replace(settings, max_num_batched_tokens=step_tokens)
        loaded = _load(settings, spec, device, weights or CheckpointWeights(spec, settings))
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"Model {spec.checkpoint.name!r} does not fit in the free memory of {device.name}. "
            "Lower kv_cache_fraction, max_num_batched_tokens or max_num_seqs, "
            "or use quantized weights (quantization: int8)."
        ) from error
    name, tokens = spec.checkpoint.name, loaded.engine.kv.num_tokens
    logger.info("Loaded %s on %s, with a KV pool of %d tokens.", name, device.name, tokens)
    return loaded


def _load(
    settings: EngineSettings, spec: ModelSpec, device: Device, weights: WeightSource
) -> LoadedEngine:
    assert settings.block_size
    assert settings.max_num_seqs
    assert settings.max_num_batched_tokens
    block_size, step_tokens = settings.block_size, settings.max_num_batched_tokens
    rows = sequences = min(settings.max_num_seqs, step_tokens)
    if settings.enable_speculation:  # even a batch of one has room for a whole draft
        rows = min(max(sequences, 1 + MAX_DRAFT_TOKENS), step_tokens)
    longest = min(settings.max_model_len or settings.kv_cache_tokens or 2**31, spec.context_limit)
    with on_all_cores(settings.threads or available_cores()):
        decoders = [Decoder(spec, weights, device.kernels, step_tokens, longest)]
        if spec.draft and settings.enable_speculation:
            weights = CheckpointWeights(spec.draft, settings)
            decoders.append(Decoder(spec.draft, weights, device.kernels, step_tokens, longest))
    device.check_kernels(spec, block_size)
    forms = [_cache_format(decoder, device, block_size) for decoder in decoders]

    def make_runners(blocks: int, length: int) -> list[Runner]:
        """The target's, then any draft model's."""
        return [
            Runner(
                *(decoder, KVCache(form, blocks, device), device, rows),
                min(length, decoder.spec.context_limit),
                scores_all=decoder is not decoders[0],
            )
            for decoder, form in zip(decoders, forms, strict=True)
        ]

    def run_largest_step() -> list[Runner]:
        for trial in (trials := make_runners(0, longest)):
            device.tune(partial(run_typical_steps, trial))
            warm_up(trial, tokens=step_tokens, sequences=rows)
        return trials

    block_bytes = sum(form.block_bytes for form in forms)
    blocks = _pool_blocks(settings, block_bytes, device.free_bytes(run_largest_step), device)
    longest = context_length(settings, spec, blocks * block_size)
    runners = make_runners(blocks, longest)
    for runner in runners:
        if device.overlaps:
            runner.record_steps()  # a capture would wait for the step in flight
            # If the graphs took a full step's memory, the start fails and no request does.
            warm_up(runner, tokens=step_tokens, sequences=rows)
        for tokens in (min(2, step_tokens), 1):  # both kinds of step, so no user waits for a JIT
            warm_up(runner, tokens=tokens, sequences=1)
    eviction = eviction_policy(settings.eviction, time.monotonic)
    kv = KVCacheManager(
        blocks, block_size, caching=settings.enable_prefix_caching, eviction=eviction
    )
    scheduler = Scheduler(
        kv,
        TokenLimits(spec.vocab_size, longest, spec.end_tokens),
        max_sequences=sequences,
        max_step_tokens=step_tokens,
        speculator=build_speculator(kv, *runners) if settings.enable_speculation else None,
        reuse=ReuseTracker(kv, time.monotonic),
    )
    loaded = LoadedEngine(Engine(scheduler, runners[0]), runners[0].cache, device, settings, spec)
    if settings.kv_store_dir:
        loaded.store = scheduler.store = open_store(settings, loaded.fingerprint, kv, runners[0])
    return loaded


def _cache_format(decoder: Decoder, device: Device, block_size: int) -> CacheFormat:
    shapes = device.kernels.block_shapes(decoder.heads, block_size, device.kv_dtype)
    return CacheFormat(decoder.spec.layers, block_size, *shapes, device.kv_dtype)


def _pool_blocks(
    settings: EngineSettings, block_bytes: int, free_bytes: int, device: Device
) -> int:
    assert settings.block_size
    if settings.gpu_memory_utilization and settings.device == "cuda":
        spared_bytes = (1 - settings.gpu_memory_utilization) * device.total_bytes()
        return max(int(free_bytes - spared_bytes), 0) // block_bytes
    if settings.kv_cache_tokens is None:
        assert settings.kv_cache_fraction
        return int(free_bytes * settings.kv_cache_fraction) // block_bytes
    blocks = settings.kv_cache_tokens // settings.block_size
    if blocks * block_bytes > free_bytes:
        raise StartupError(
            f"A KV pool of {settings.kv_cache_tokens} tokens needs "
            f"{blocks * block_bytes / 2**30:.1f} GiB, but {free_bytes / 2**30:.1f} GiB are "
            f"free. Set kv_cache_tokens under {free_bytes // block_bytes * settings.block_size}."
        )
    return blocks
