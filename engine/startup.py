"""Builds an engine from settings: kernels, weights, the pool, and a warm-up."""

import logging
import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module

import torch
from xxhash import xxh3_64_hexdigest

from warmkv.engine.adapters.loader import AdapterLoader
from warmkv.engine.defaults import available_cores, context_length, resolve
from warmkv.engine.engine import Engine
from warmkv.engine.errors import StartupError
from warmkv.engine.kv.eviction import eviction_policy
from warmkv.engine.kv.fingerprint import Fingerprint, kernel_version
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.hybrid.manager import HybridCacheManager
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.models.decoder import Decoder
from warmkv.engine.models.loader import CheckpointWeights, WeightSource, on_all_cores
from warmkv.engine.models.parts import rotation_table
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.adapter_slots import AdapterSlots
from warmkv.engine.scheduler.request import TokenLimits
from warmkv.engine.scheduler.reuse_tracker import ReuseTracker
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.settings import EngineSettings
from warmkv.engine.speculation.draft import MAX_DRAFT_TOKENS
from warmkv.engine.speculation.startup import build_speculator
from warmkv.engine.store.disk import DiskStore
from warmkv.engine.store.startup import open_store
from warmkv.engine.swap import Weights
from warmkv.engine.worker.cache_format import cache_format
from warmkv.engine.worker.devices import Cpu, CpuArithmeticError, Device, Gpu
from warmkv.engine.worker.kv_cache import KVCache
from warmkv.engine.worker.memory import divide_memory
from warmkv.engine.worker.runner import Runner
from warmkv.engine.worker.states import RecurrentStates, StateFormat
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
    weights: Weights
    store: DiskStore | None = None

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Slow for a model in a folder, whose weights it reads through."""
        versions = (f"{name} {import_module(name).__version__}" for name in self.device.libraries)
        ropes = dict.fromkeys(map(self.spec.rope_of, range(self.spec.layers)))
        tables = (rotation_table(rope, 4096) for rope in ropes)
        return Fingerprint(
            model=self.spec,
            weights=self.weights.first_version,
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
    name, kv = spec.checkpoint.name, loaded.engine.kv
    logger.info(
        "Loaded %s on %s, with a KV pool of %d tokens.", name, device.name, kv.longest_sequence
    )
    if isinstance(kv, HybridCacheManager) and kv.layout.state:
        _report_snapshots(kv, loaded.engine.scheduler.max_sequences)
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
    loader = AdapterLoader(settings, spec, device) if settings.has_adapters else None
    form = cache_format(spec, device, block_size)
    # A draft model shares the ids of the target's first table, so it keeps all its KV.
    draft_forms = [cache_format(it.spec, device, block_size, slides=False) for it in decoders[1:]]
    state = StateFormat.of(spec, device, MAX_DRAFT_TOKENS if settings.enable_speculation else 0)

    def make_runners(blocks: int, slots: int, length: int) -> list[Runner]:
        """The target's, then any draft model's."""
        cache, adapters = KVCache(form, blocks, device), loader.pool if loader else None
        states = RecurrentStates(state, slots, cache, device) if state else None
        made = [Runner(decoders[0], cache, device, rows, length, adapters=adapters, states=states)]
        for decoder, its_form in zip(decoders[1:], draft_forms, strict=True):
            cache, limit = KVCache(its_form, blocks, device), decoder.spec.context_limit
            made.append(Runner(decoder, cache, device, rows, min(length, limit), scores_all=True))
        return made

    def run_largest_step() -> list[Runner]:
        for trial in (trials := make_runners(0, 0, longest)):
            device.tune(partial(run_typical_steps, trial))
            warm_up(trial, tokens=step_tokens, sequences=rows)
        return trials

    free_bytes = device.free_bytes(run_largest_step)
    blocks, sequences = divide_memory(
        settings, device, free_bytes, [form, *draft_forms], state, sequences
    )
    layout = HybridLayout.of(
        block_size,
        window_tables=form.window_tables,
        window_tokens=form.kinds[-1].window or 0,
        state_blocks=state.snapshot_blocks(form) if state else 0,
    )
    fitting = layout.longest_sequence(blocks) * block_size
    longest = min(context_length(settings, spec, fitting), longest)
    runners = make_runners(blocks, sequences, longest)
    for runner in runners:
        if device.overlaps:
            runner.record_steps()  # a capture would wait for the step in flight
            # If the graphs took a full step's memory, the start fails and no request does.
            warm_up(runner, tokens=step_tokens, sequences=rows)
        for tokens in (min(2, step_tokens), 1):  # both kinds of step, so no user waits for a JIT
            warm_up(runner, tokens=tokens, sequences=1)
    kv = _cache_manager(settings, blocks, layout, runners[0].states)
    scheduler = Scheduler(
        kv,
        TokenLimits(spec.vocab_size, longest, spec.end_tokens),
        max_sequences=sequences,
        max_step_tokens=step_tokens,
        speculator=build_speculator(kv, *runners) if settings.enable_speculation else None,
        reuse=ReuseTracker(kv, time.monotonic),
        adapters=AdapterSlots(settings.max_loras, loader.load, time.monotonic) if loader else None,
    )
    engine, swappable = Engine(scheduler, runners[0]), Weights(decoders[0], scheduler, settings)
    loaded = LoadedEngine(engine, runners[0].cache, device, settings, spec, swappable)
    if settings.kv_store_dir:
        loaded.store = scheduler.store = open_store(settings, loaded.fingerprint, kv, runners[0])
    return loaded


def _cache_manager(
    settings: EngineSettings, blocks: int, layout: HybridLayout, states: RecurrentStates | None
) -> KVCacheManager:
    assert settings.block_size
    size, caching = settings.block_size, settings.enable_prefix_caching
    eviction = eviction_policy(settings.eviction, time.monotonic)
    if layout.window_tables or layout.state:
        return HybridCacheManager(blocks, size, layout, states, caching=caching, eviction=eviction)
    return KVCacheManager(blocks, size, caching=caching, eviction=eviction)


def _report_snapshots(kv: HybridCacheManager, slots: int) -> None:
    tokens = kv.layout.state * kv.block_size
    logger.info(
        "Up to %d requests run at once. A snapshot takes the room of %d tokens.", slots, tokens
    )
    if kv.caching and 2 * tokens > kv.num_tokens:
        logger.warning("The KV pool has no room for two snapshots, so few prompts will hit.")
