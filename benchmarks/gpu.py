"""The first thing to run on a GPU: `python -m benchmarks.gpu`, from the repository's root.

It needs no Ray and no download. For random weights in real models' shapes it starts an engine,
which checks each kernel; compares graphs with eager steps; and times whole engine steps against the
GPU's measured bandwidth and matrix rate. It exits with 1 if a check fails.
"""

import argparse
import dataclasses
import gc
import random
import time
import traceback
import uuid
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warmkv.engine.defaults import resolve
from warmkv.engine.engine import Engine
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.models.spec import ModelSpec, Rope
from warmkv.engine.scheduler.request import Request, Update
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import LoadedEngine, load_engine
from warmkv.engine.worker import devices
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Projection
from warmkv.kernels.weights import Quantized, Weight

LLAMA = ModelSpec(
    checkpoint=Checkpoint("Llama-3.1-8B", None),
    dtype="bfloat16",
    vocab_size=128256,
    context_limit=131072,
    end_tokens=frozenset(),
    layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    query_heads=32,
    kv_heads=8,
    head_size=128,
    norm_epsilon=1e-5,
    rope=Rope(5e5, 128),
    tied_embeddings=False,
)
QWEN = dataclasses.replace(
    LLAMA,
    checkpoint=Checkpoint("Qwen3-0.6B", None),
    vocab_size=151936,
    context_limit=40960,
    layers=28,
    hidden_size=1024,
    intermediate_size=3072,
    query_heads=16,
    tied_embeddings=True,
    qk_norm="head",
)


class Run(NamedTuple):
    spec: ModelSpec
    bits: int = 16
    exact: bool = False


RUNS = {
    "qwen": Run(QWEN),
    "llama": Run(LLAMA),
    "llama-exact": Run(LLAMA, exact=True),
    "llama-4bit": Run(LLAMA, bits=4),
}
# Sequences, and prompt tokens in each.
LOADS = [(1, 512), (4, 512), (16, 512), (64, 512), (256, 512), (1, 8192), (1, 32768)]
DECODE_STEPS = 32
PLAIN = SamplingParams(max_tokens=None)
FILTERED = SamplingParams(max_tokens=None, top_k=20, top_p=0.8, repetition_penalty=1.05)
GROUP_SIZE = 128


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float


class RandomWeights:
    """Made on the device. Counts the bytes that a step reads, and the layers' parameters."""

    def __init__(self, spec: ModelSpec, bits: int) -> None:
        self._spec, self._bits = spec, bits
        self.step_bytes = 2 * spec.vocab_size * spec.hidden_size  # the head
        self.layer_parameters = 0

    def vector(self, name: str, size: int) -> Tensor:
        return torch.ones(size)

    def matrix(self, outputs: dict[str, int], inputs: int, *, is_precise: bool = False) -> Weight:
        shape, device = (sum(outputs.values()), inputs), devices.CUDA
        in_layer = next(iter(outputs)).startswith("model.layers.")
        if in_layer:
            self.layer_parameters += shape[0] * inputs
            self.step_bytes += shape[0] * inputs * self._bits // 8
        if self._bits == 16 or not in_layer:
            return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(inputs**-0.5)
        groups = shape[0], -(-inputs // GROUP_SIZE)
        codes = torch.randint(1, 2**self._bits, shape, dtype=torch.uint8, device=device)
        scales = torch.full(groups, 4 / 2**self._bits / inputs**0.5, device=device).half()
        zeros = torch.full(groups, 2**self._bits // 2, dtype=torch.uint8, device=device)
        self.step_bytes += scales.nbytes + zeros.nbytes
        return Quantized(codes, scales, zeros, self._bits, GROUP_SIZE)

    def stacked_experts(
        self, module: str, shape: tuple[int, int, int], *, has_bias: bool
    ) -> Iterator[Projection]:
        count, outputs, inputs = shape
        for _ in range(count):
            yield self.matrix({module: outputs}, inputs), torch.zeros(outputs) if has_bias else None

    def finish(self) -> None:
        pass


class SwitchableKernels(CudaKernels):
    eager = False

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        replay = super().record(calls)
        return lambda: calls() if self.eager else replay()


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def measure_ceilings(side: int = 8192) -> Ceilings:
    """A 2 GiB copy, counting bytes read and written, and a square matmul of random bfloat16."""
    source, target = torch.randn(2, 16 * side, side, dtype=torch.bfloat16, device=devices.CUDA)
    left, right, out = source[:side], source[side : 2 * side], target[:side]
    copy_s, matmul_s = (
        min(seconds(work, 10) for _ in range(3))
        for work in (lambda: target.copy_(source), lambda: torch.mm(left, right.T, out=out))
    )
    return Ceilings(2 * source.nbytes / copy_s, 2 * side**3 / matmul_s)


def add_requests(engine: Engine, batch: int, length: int, params: SamplingParams) -> list[str]:
    """The same prompts each time."""
    rng, ids = random.Random(0), [uuid.uuid4().hex for _ in range(batch)]
    for request_id in ids:
        prompt = array("i", rng.choices(range(engine.scheduler.limits.vocab_size), k=length))
        engine.scheduler.add(Request(id=request_id, prompt=prompt, params=params))
    return ids


def step(engine: Engine) -> list[Update]:
    updates = engine.step().updates
    if errors := [update.error for update in updates if update.error]:
        raise RuntimeError(errors[0])
    return updates


def drain(engine: Engine) -> list[Update]:
    updates = []
    while engine.has_work:
        updates += step(engine)
    return updates


def check_graphs(engine: Engine, kernels: SwitchableKernels, batch: int, length: int) -> None:
    """The same kernels at the same sizes, so tokens and logprobs must be equal to the bit."""
    answers = []
    for kernels.eager in (True, False):
        add_requests(engine, batch, length, SamplingParams(max_tokens=4, logprobs=1))
        answers.append([(update.token, update.logprobs) for update in drain(engine)])
    if answers[0] != answers[1]:
        raise RuntimeError(f"Graphs and eager steps disagree at batch {batch}.")


def time_prefill(engine: Engine, batch: int, length: int) -> float:
    def once() -> float:
        add_requests(engine, batch, length, SamplingParams(max_tokens=1))
        return seconds(lambda: drain(engine))

    return min(once() for _ in range(3 if batch * length <= 8192 else 1))


def time_decode(
    engine: Engine, batch: int, length: int, params: SamplingParams
) -> tuple[float, float]:
    """Seconds a step, and the tokens that it attends to, with every sequence decoding."""
    ids = add_requests(engine, batch, length, params)
    while len(step(engine)) < batch:
        pass
    step_s = seconds(lambda: step(engine), DECODE_STEPS)
    context = sum(sequence.computed for sequence in engine.scheduler.running)
    for request_id in ids:
        engine.scheduler.abort(request_id)
    drain(engine)
    return step_s, context - batch * DECODE_STEPS / 2


def report(
    loaded: LoadedEngine, spec: ModelSpec, weights: RandomWeights, ceilings: Ceilings
) -> None:
    engine, form = loaded.engine, loaded.cache.format
    print(
        "batch  prompt | prefill tok/s  of matrix rate | decode ms/step   tok/s  of bandwidth"
        " | filtered ms/step"
    )
    for batch, length in LOADS:
        blocks = batch * -(-(length + 4 * DECODE_STEPS) // form.block_size)
        if blocks > engine.kv.num_blocks:
            print(f"{batch:5} {length:7} | does not fit in the pool")
            continue
        attention = spec.layers * spec.query_heads * spec.head_size * length**2  # causal: half
        head = spec.vocab_size * spec.hidden_size
        flops = 2 * batch * (length * weights.layer_parameters + attention + head)
        prefill_s = time_prefill(engine, batch, length)
        step_s, context = time_decode(engine, batch, length, PLAIN)
        filtered_s, _ = time_decode(engine, batch, length, FILTERED)
        step_bytes = weights.step_bytes + context * form.block_bytes / form.block_size
        print(
            f"{batch:5} {length:7} | {batch * length / prefill_s:13.0f} "
            f"{flops / prefill_s / ceilings.flops_per_s:15.0%} | {step_s * 1e3:14.2f} "
            f"{batch / step_s:7.0f} {step_bytes / step_s / ceilings.bytes_per_s:13.0%}"
            f" | {filtered_s * 1e3:16.2f}",
            flush=True,
        )


def benchmark(run: Run, settings: EngineSettings, ceilings: Ceilings) -> None:
    settings = resolve(dataclasses.replace(settings, exact=run.exact), run.spec, "cuda")
    flash, dtype = settings.attention_backend == "flash-attn", getattr(torch, settings.dtype)
    kernels = SwitchableKernels(devices.CUDA, dtype, flash=flash, exact=run.exact)
    weights, start = RandomWeights(run.spec, run.bits), time.perf_counter()
    loaded = load_engine(settings, run.spec, kernels=kernels, weights=weights)
    print(f"\n{run.spec.checkpoint.name}, {run.bits}-bit weights, on {loaded.device.name}")
    print(f"Started in {time.perf_counter() - start:.0f} s; each kernel agrees with the reference.")
    most = loaded.engine.scheduler.max_sequences
    for batch in sorted({1, min(3, most), min(70, most)}):
        check_graphs(loaded.engine, kernels, batch, LOADS[0][1] // 2 - 1)
    print("Graphs agree with eager steps.")
    report(loaded, run.spec, weights, ceilings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--attention-backend", choices=["auto", "triton"], default="auto")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    settings = EngineSettings(
        attention_backend=arguments.attention_backend, enable_prefix_caching=False
    )
    ceilings, failed = measure_ceilings(), False
    print(f"Copy: {ceilings.bytes_per_s / 1e9:.0f} GB/s.", end=" ")
    print(f"Matrix multiplication: {ceilings.flops_per_s / 1e12:.0f} TFLOP/s.")
    for name in arguments.runs:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            benchmark(RUNS[name], settings, ceilings)
        except Exception:  # time on a GPU is scarce, so the other runs go on
            traceback.print_exc()
            failed = True
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
