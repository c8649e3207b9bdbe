"""Builds an engine from settings: kernels, weights, the pool, and a warm-up."""

import logging
from array import array
from dataclasses import dataclass

import torch

from warmkv.engine.core.block_pool import BlockPool
from warmkv.engine.core.engine import Engine
from warmkv.engine.core.request import Request, TokenLimits
from warmkv.engine.core.sampling_params import SamplingParams
from warmkv.engine.core.scheduler import Scheduler
from warmkv.engine.defaults import available_cores, available_memory_bytes, context_length, settle
from warmkv.engine.errors import StartupError
from warmkv.engine.execution.inputs import StepInputs
from warmkv.engine.execution.kv_cache import CacheFormat, KVCache
from warmkv.engine.execution.runner import Runner
from warmkv.engine.model.decoder import Decoder
from warmkv.engine.model.loader import CheckpointWeights, WeightSource
from warmkv.engine.model.spec import ModelSpec
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.interface import Kernels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    cache: KVCache
    device_name: str  # for people


def load_engine(
    settings: EngineSettings,
    spec: ModelSpec,
    *,
    kernels: Kernels | None = None,
    weights: WeightSource | None = None,
) -> LoadedEngine:
    """`kernels` and `weights` default to the device's and the checkpoint's."""
    if settings.device == "cuda":
        raise StartupError("There are no GPU kernels.")
    settings = settle(settings, spec, "cpu")
    assert settings.block_size
    assert settings.max_num_seqs
    assert settings.max_num_batched_tokens
    threads = settings.threads or available_cores()
    kernels = kernels or _cpu_kernels(threads)
    step_tokens, block_size = settings.max_num_batched_tokens, settings.block_size
    decoder = Decoder(spec, weights or CheckpointWeights(spec, settings), kernels, step_tokens)

    dtype = torch.float32 if settings.kv_cache_dtype == "float32" else torch.float16
    shapes = kernels.page_shapes(decoder.heads, block_size)
    form = CacheFormat(spec.layers, block_size, *shapes, dtype)
    blocks = _pool_blocks(settings, form, available_memory_bytes())
    limits = TokenLimits(
        spec.vocab_size, context_length(settings, spec, blocks * block_size), spec.end_tokens
    )
    scheduler = Scheduler(
        BlockPool(blocks, block_size, caching=settings.enable_prefix_caching),
        limits,
        max_sequences=settings.max_num_seqs,
        max_step_tokens=step_tokens,
    )
    cache = KVCache(form, blocks, kernels.device)
    inputs = StepInputs(
        step_tokens, scheduler.max_sequences, -(-limits.max_model_len // block_size)
    )
    runner = Runner(decoder, cache, inputs, scheduler.max_sequences)
    _warm_up(runner, scheduler)
    device_name = f"cpu ({threads} threads)"
    logger.info(
        "Loaded %s on %s, with a KV pool of %d tokens.",
        spec.checkpoint.name,
        device_name,
        blocks * block_size,
    )
    return LoadedEngine(Engine(scheduler, runner), cache, device_name)


def _cpu_kernels(threads: int) -> Kernels:
    from warmkv.kernels.cpu.backend import CpuKernels

    return CpuKernels(threads)


def _pool_blocks(settings: EngineSettings, form: CacheFormat, free_bytes: int) -> int:
    if settings.kv_cache_tokens is None:
        assert settings.kv_cache_fraction
        return int(free_bytes * settings.kv_cache_fraction) // form.block_bytes
    blocks = settings.kv_cache_tokens // form.block_size
    if blocks * form.block_bytes > free_bytes:
        raise StartupError(
            f"A KV pool of {settings.kv_cache_tokens} tokens needs "
            f"{blocks * form.block_bytes / 2**30:.1f} GiB, but {free_bytes / 2**30:.1f} GiB are "
            f"free. Set kv_cache_tokens under {free_bytes // form.block_bytes * form.block_size}."
        )
    return blocks


def _warm_up(runner: Runner, scheduler: Scheduler) -> None:
    """Run every kernel once, on a pool of its own, so that no user waits for a compiler."""
    pool = BlockPool(len(scheduler.pool.blocks[:4]), scheduler.pool.block_size, caching=False)
    limits = TokenLimits(scheduler.limits.vocab_size, min(4, scheduler.limits.max_model_len))
    rehearsal = Scheduler(pool, limits, max_sequences=1, max_step_tokens=scheduler.max_step_tokens)
    prompt = array("i", [0] * (limits.max_model_len // 2))
    rehearsal.add(Request(id="warm-up", prompt=prompt, params=SamplingParams(logprobs=1)))
    while plan := rehearsal.schedule():
        for update in rehearsal.commit(plan, runner.launch(plan)()):
            if update.error:
                raise StartupError(f"The model failed its warm-up. {update.error}")
