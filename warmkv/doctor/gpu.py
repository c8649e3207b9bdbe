"""Checks and times the GPU's kernels. Only this module of the doctor's needs Triton."""

import gc
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from warmkv.doctor import formats, steps
from warmkv.doctor.models import LLAMA, QWEN, RandomWeights
from warmkv.doctor.report import Check, CheckError
from warmkv.doctor.steps import Ceilings, Load
from warmkv.engine.defaults import FLASH_ATTN_BLOCK_SIZE, resolve
from warmkv.engine.engine import Engine
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine
from warmkv.engine.worker import devices
from warmkv.kernels.checks import Case, Shapes, find_in_recurrence, first_fault
from warmkv.kernels.cuda import ceilings, flash_probe, guard
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.dimensions import Recurrence

DTYPE, OTHER_DTYPE = torch.bfloat16, torch.float16
LOADS = [Load(1, 512), Load(64, 512), Load(1, 100, cached=8192)]
SETTINGS = EngineSettings(max_num_seqs=64, max_model_len=16384)
LLAMA_FREE_BYTES = 20 * 2**30


class Run(NamedTuple):
    spec: ModelSpec | None = None  # None: the 8B shape if the GPU has room, or else a small one
    bits: int = 16
    exact: bool = False


def description() -> str:
    return f"{torch.cuda.get_device_name()}, computing in {str(DTYPE).removeprefix('torch.')}"


def kernel_checks() -> Iterator[tuple[str, Check]]:
    for mode, exact in ("default", False), ("exact", True):
        check = partial(_check, DTYPE, exact=exact)
        yield f"{mode}: attention, rows", partial(check, formats.PLAIN)
        yield f"{mode}: their options", partial(check, formats.WITH_OPTIONS)
        yield f"{mode}: heads of 256", partial(check, formats.LARGE_HEADS)
        yield f"{mode}: Gemma 4", partial(check, formats.GEMMA_4)
        yield f"{mode}: int8 KV", partial(check, formats.PLAIN, kv_dtype=torch.int8)
        for name in formats.LAYERS:
            if name != "w8a8":  # which is 8-bit here
                yield f"{mode}: {name}", partial(check, formats.PLAIN, layers=[name])
        for name in formats.EXPERTS:
            yield f"{mode}: {name} experts", partial(check, formats.PLAIN, experts=[name])
    for name, shape in formats.RECURRENCES.items():
        yield name, partial(_check_recurrence, shape)
    yield "exact: equal bits", _check_exactness
    yield "float16", _check_other_dtype
    yield "flash-attn", _check_flash_attn


def _kernels(
    dtype: torch.dtype, layers: Iterable[str] = (), experts: Iterable[str] = (), **options: bool
) -> CudaKernels:
    """The guard takes them to have loaded weights in these formats."""
    kernels = CudaKernels(devices.CUDA, dtype, **options)
    kernels.formats.update(formats.FORMATS[name] for name in layers)
    kernels.expert_formats.update(formats.FORMATS[name] for name in experts)
    return kernels


def _check(
    dtype: torch.dtype,
    shapes: Shapes,
    *,
    exact: bool,
    layers: Iterable[str] = (),
    experts: Iterable[str] = (),
    kv_dtype: torch.dtype | None = None,
) -> str:
    """The cases that these formats add to the guard's, or with no format, those it always has."""
    kernels = _kernels(dtype, layers, experts, exact=exact)
    always = {name for name, _ in guard.cases(_kernels(dtype, exact=exact), shapes)}
    cases = list(guard.cases(kernels, shapes, kv_dtype))
    return _run_all(kernels, [case for case in cases if case[0] not in always] or cases)


def _run_all(kernels: CudaKernels, cases: list[tuple[str, Case]]) -> str:
    """Unlike an engine's start, this goes on to the next kernel after one that is wrong."""
    agrees = partial(guard.agrees, dtype=kernels.dtype)
    by_kernel = ([it for it in cases if it[0] == name] for name in dict(cases))
    if faults := [fault for own in by_kernel if (fault := first_fault(kernels, own, agrees))]:
        raise CheckError("\n".join(faults))
    return f"cases: {len(cases)}"


def _check_exactness() -> str:
    kernels = _kernels(DTYPE, formats.LAYERS, formats.EXPERTS, exact=True)
    if fault := guard.find_fault(kernels, formats.PLAIN):
        raise CheckError(fault)
    return "alone and in a batch"


def _check_recurrence(shape: Recurrence) -> str:
    if fault := find_in_recurrence(_kernels(DTYPE), shape, partial(guard.agrees, dtype=DTYPE)):
        raise CheckError(fault)
    return "whole and in pieces"


def _check_other_dtype() -> str:
    kernels = _kernels(OTHER_DTYPE, ["dense", "4-bit"])
    return _run_all(kernels, list(guard.cases(kernels, formats.PLAIN)))


def _check_flash_attn() -> str:
    if flash_probe.find_fault():
        return "not used"
    kernels = _kernels(DTYPE, flash=True)
    shapes = replace(formats.WITH_OPTIONS, block_size=FLASH_ATTN_BLOCK_SIZE, sinks=False)
    return _run_all(kernels, [it for it in guard.cases(kernels, shapes) if "attention" in it[0]])


def speed_checks() -> Iterator[tuple[str, Check]]:
    yield "limits", _limits
    for name, run in ("default", Run()), ("exact", Run(exact=True)), ("4-bit", Run(bits=4)):
        yield f"speed: {name}", partial(_speed, run)


def _limits() -> str:
    return describe_ceilings(measure_ceilings())


def _speed(run: Run) -> str:
    return "\n".join(benchmark(run, SETTINGS, LOADS))


def measure_ceilings() -> Ceilings:
    return Ceilings(ceilings.copy_rate(devices.CUDA), ceilings.matmul_rate(devices.CUDA, 8192))


def describe_ceilings(limits: Ceilings) -> str:
    copy, matmul = limits.bytes_per_s / 1e9, limits.flops_per_s / 1e12
    return f"copies {copy:.0f} GB/s, multiplies bfloat16 at {matmul:.0f} TFLOP/s"


class _SwitchableKernels(CudaKernels):
    eager = False

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        replay = super().record(calls)
        return lambda: calls() if self.eager else replay()


def benchmark(run: Run, settings: EngineSettings, loads: list[Load]) -> Iterator[str]:
    """Starts an engine, which checks its kernels; compares graphs with eager steps; times loads."""
    gc.collect()  # the engine before
    torch.cuda.empty_cache()
    limits = measure_ceilings()
    torch.cuda.empty_cache()
    spec = run.spec or (LLAMA if torch.cuda.mem_get_info()[0] >= LLAMA_FREE_BYTES else QWEN)
    # Random weights repeat themselves, so drafts would be accepted as in no real model.
    settings = replace(settings, exact=run.exact, enable_speculation=False)
    settings = resolve(settings, spec, "cuda")
    flash, dtype = settings.attention_backend == "flash-attn", getattr(torch, settings.dtype)
    kernels = _SwitchableKernels(devices.CUDA, dtype, flash=flash, exact=run.exact)
    # Published checkpoints have their scales in the model's own type, which unpacks fastest.
    weights, start = RandomWeights(devices.CUDA, run.bits, dtype), time.perf_counter()
    loaded = load_engine(settings, spec, kernels=kernels, weights=weights)
    yield f"{spec.checkpoint.name}, {run.bits}-bit weights, on {loaded.device.name}"
    yield f"Started in {time.perf_counter() - start:.0f} s; each kernel agrees with the reference."
    most = loaded.engine.scheduler.max_sequences
    for batch in sorted({1, min(3, most), min(70, most)}):
        _check_graphs(loaded.engine, kernels, batch, loads[0].new // 2 - 1)
    yield "Graphs agree with eager steps."
    yield from steps.table(loaded, loads, limits, layer_bits=run.bits)


def _check_graphs(engine: Engine, kernels: _SwitchableKernels, batch: int, length: int) -> None:
    """The same kernels at the same sizes, so tokens and logprobs must be equal to the bit."""
    rng, vocabulary = random.Random(0), range(engine.scheduler.limits.vocab_size)
    prompts, answers = [rng.choices(vocabulary, k=length) for _ in range(batch)], []
    for kernels.eager in (True, False):
        steps.add_requests(engine, prompts, SamplingParams(max_tokens=4, logprobs=1, seed=0))
        answers.append([(update.token, update.logprobs) for update in steps.drain(engine)])
    if answers[0] != answers[1]:
        raise CheckError(f"Graphs and eager steps disagree at batch {batch}.")
