"""Checks and times the CPU's kernels."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from warmkv.doctor import formats, steps
from warmkv.doctor.cpu_ceilings import measure_ceilings
from warmkv.doctor.models import SMOL, RandomWeights
from warmkv.doctor.report import Check, CheckError
from warmkv.doctor.steps import Load
from warmkv.engine.defaults import available_cores
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Update
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine
from warmkv.kernels.checks import Shapes, find_in_recurrence, is_close
from warmkv.kernels.cpu import guard
from warmkv.kernels.cpu.arithmetic import Arithmetic, fastest
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.integer.blocks import INT8_PAIRS, INT16_PAIRS
from warmkv.kernels.cpu.target import CPU_NAME
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.interface import Kernels
from warmkv.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
LOADS = [Load(1, 256), Load(8, 32)]
SETTINGS = EngineSettings(device="cpu", kv_cache_tokens=4096, enable_speculation=False)
_LOGPROB_TOLERANCE = 0.02  # right kernels stay under a quarter of this


def description() -> str:
    chosen, with_w8a8 = fastest(), fastest(allows_int8=True)
    return (
        f"{available_cores()} {CPU_NAME} cores, computing in {chosen.value} "
        f"({with_w8a8.value} for w8a8) with {chosen.instructions}"
    )


def kernel_checks() -> Iterator[tuple[str, Check]]:
    """Each compares with the reference, and a row alone with the same row in a batch."""
    yield "attention", partial(_check, formats.PLAIN)
    yield "its options", partial(_check, formats.WITH_OPTIONS)
    yield "int8 KV", partial(_check, formats.PLAIN, kv_dtype=INT8_PAIRS)
    for name in formats.LAYERS:
        yield name, partial(_check, formats.PLAIN, layers=name)
    for name in formats.EXPERTS:
        yield f"{name} experts", partial(_check, formats.PLAIN, experts=name)
    for name, shape in formats.RECURRENCES.items():
        yield name, partial(_check_recurrence, shape)
    yield "a whole model", _check_model


def _check(
    shapes: Shapes, *, layers: str = "", experts: str = "", kv_dtype: torch.dtype | None = None
) -> str:
    kernels = CpuKernels(1, fastest(allows_int8=layers == "w8a8"))
    for name, loaded in (layers, kernels.formats), (experts, kernels.expert_formats):
        if name:
            loaded.add(formats.FORMATS[name])
    usual = torch.float16 if kernels.arithmetic is Arithmetic.FLOAT32 else INT16_PAIRS
    if fault := guard.find_fault(kernels, shapes, kv_dtype or usual, even_in_float32=True):
        raise CheckError(fault)
    return ""


def _check_recurrence(shape: Recurrence) -> str:
    if fault := find_in_recurrence(CpuKernels(2), shape, partial(is_close, tolerance=1e-5)):
        raise CheckError(fault)
    return ""


def _check_model() -> str:
    """Reaches the kernels that the guard leaves out, since they are the same in any arithmetic."""
    ours, wanted = _score(CpuKernels(available_cores(), fastest())), _score(ReferenceKernels())
    pairs = zip(ours.prompt_logprobs or [], wanted.prompt_logprobs or [], strict=True)
    error = max(abs(got.logprob - right.logprob) for got, right in pairs)
    if not error <= _LOGPROB_TOLERANCE:
        raise CheckError(f"A small model's logprobs are {error:.3f} from the reference's.")
    if not ours.logprobs or ours.token not in dict(ours.logprobs.top):
        raise CheckError("The sampling kernel drew a token from outside top_k.")
    return f"logprobs within {error:.4f}"


def _score(kernels: Kernels) -> Update:
    spec = replace(SMOL, layers=2, vocab_size=1000, hidden_size=192, intermediate_size=256)
    settings = replace(SETTINGS, kv_cache_tokens=128, max_num_batched_tokens=32, max_num_seqs=1)
    engine = load_engine(settings, spec, kernels=kernels, weights=RandomWeights(CPU)).engine
    prompt = random.Random(0).choices(range(spec.vocab_size), k=50)
    params = SamplingParams(max_tokens=1, top_k=3, logprobs=3, prompt_logprobs=0)
    steps.add_requests(engine, [prompt], params)
    return steps.drain(engine)[0]


def speed_checks() -> Iterator[tuple[str, Check]]:
    yield "speed", speed


def speed(spec: ModelSpec = SMOL, settings: EngineSettings | None = None) -> str:
    limits = measure_ceilings(available_cores())
    loaded = load_engine(settings or SETTINGS, spec, weights=RandomWeights(CPU))
    kernels = loaded.device.kernels
    assert isinstance(kernels, CpuKernels)
    dense_bits = 16 if kernels.arithmetic is Arithmetic.FLOAT32 else 12
    return "\n".join(
        [
            f"{spec.checkpoint.name} on {loaded.device.name}",
            f"It reads {limits.bytes_per_s / 1e9:.1f} GB/s, and multiplies and adds float32 at "
            f"{limits.flops_per_s / 1e9:.0f} GFLOP/s, which integers can beat.",
            *steps.table(loaded, LOADS, limits, dense_bits=dense_bits),
        ]
    )
