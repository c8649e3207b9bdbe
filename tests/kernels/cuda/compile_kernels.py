"""Compiles, without a GPU, what the start-up guard launches. Prints a JSON line a binary.

Run as `compile_kernels.py CAPABILITY`, in a process of its own because the interpreter must
be off. The launches go through Triton's own front end, so tiles, alignments and options are the
shipped ones.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from warmkv.doctor import formats
from warmkv.kernels import checks
from warmkv.kernels.cuda import guard, matmul, tuning
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Activation, Heads, Routing
from warmkv.kernels.weights import WeightFormat

DENSE = WeightFormat(16, 0, None, has_bias=True)
INT8 = WeightFormat(8, 4096, torch.float16, has_bias=False)
AWQ = WeightFormat(4, 128, torch.float16, has_bias=True)
W4A16 = WeightFormat(4, 128, torch.bfloat16, has_bias=False)
MODELS = [  # the shapes of Llama-3.1-8B, Qwen3-0.6B and Qwen2.5-0.5B
    (guard.Shapes(4096, Heads(32, 8, 128), 16, has_adapters=True), torch.bfloat16, DENSE),
    (guard.Shapes(1024, Heads(16, 8, 128), 256, qk_norm=True), torch.float16, AWQ),
    (guard.Shapes(896, Heads(14, 2, 64), 16), torch.bfloat16, INT8),
]
FP8 = WeightFormat(8, 128, torch.float32, has_bias=False, encoding="e4m3")
MXFP4 = WeightFormat(4, 32, torch.bfloat16, has_bias=True, encoding="e2m1")
GEMMA = guard.Shapes(
    3584, Heads(16, 8, 256), 16, soft_caps=True, branch_norms=True, activation=Activation.GELU
)
GPT_OSS = guard.Shapes(
    2880, Heads(64, 8, 64), 16, sinks=True, activation=Activation.CLAMPED_SWIGLU, routing=Routing(4)
)


class AbsentCard:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    figures = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "kernel": binary.name,
        "warps": binary.metadata.num_warps,
        "registers": figures["REG"],
        "spilled_bytes": figures["STACK"] + figures["LOCAL"],
        "shared_bytes": binary.metadata.shared,
        "tensor_cores": "mma" in binary.asm["ptx"],
        "pipelined": "cp.async" in binary.asm["ptx"],
    }


def compile_guard(kernels, *arguments):
    for _, case in guard.cases(kernels, *arguments):
        case(kernels)


def check_autotuner(dtype):
    """Triton's own, with a made-up timer: it takes our launch, and keeps its choice."""
    timings = []

    def timer(launch, quantiles):
        launch()
        timings.append(-len(timings))
        return [timings[-1]] * len(quantiles)

    triton.runtime.driver.active.get_benchmarker = lambda: timer
    for _ in range(2):
        kernels = CudaKernels(torch.device("cpu"), dtype, exact=True)
        with kernels.tuner.timing():
            guard.matmul_case(kernels, DENSE, 3)
        assert list(kernels.tuner._chosen.values()) == [matmul.EXACT[-1]]
    assert len(timings) <= len(matmul.EXACT)


def main(capability):
    triton.runtime.driver.set_active(AbsentCard(capability))
    launch, binaries = JITFunction.run, {}

    def compile_only(kernel, *args, **options):
        binary = launch(kernel, *args, **options | {"warmup": True})
        binaries.setdefault(binary.hash, (binary, tuning.MOST_SHAPES == 1))

    def kernels_for(dtype, form=None, expert_form=None):
        for exact in (False, True):
            kernels = CudaKernels(torch.device("cpu"), dtype, exact=exact)
            kernels.formats.update([form] if form else [])
            kernels.expert_formats.update([expert_form] if expert_form else [])
            yield kernels

    JITFunction.run = compile_only
    most_shapes, tuning.MOST_SHAPES = tuning.MOST_SHAPES, 1
    for shapes, dtype, form in MODELS:
        for kernels in kernels_for(dtype, form):
            compile_guard(kernels, shapes)
    for kernels in kernels_for(torch.bfloat16):
        guard.matmul_case(kernels, W4A16, 3)
    for kernels in kernels_for(torch.bfloat16, FP8):
        compile_guard(kernels, GEMMA, torch.int8)
    for kernels in kernels_for(torch.bfloat16, expert_form=MXFP4):
        compile_guard(kernels, GPT_OSS)
    for kernels in kernels_for(torch.bfloat16):
        guard.attention_case(kernels, formats.GEMMA_4, guard.MIXED)
        guard.rotation_case(kernels, formats.GEMMA_4, guard.MIXED)
        checks.gating_case(kernels)
        for shape in formats.RECURRENCES.values():
            checks.recurrence_case(kernels, shape, checks.SPECULATED)
    # The tuner's other shapes: with dense weights for one GPU, and with 4 bits for the other.
    tuning.MOST_SHAPES = most_shapes
    shapes, dtype, form = MODELS[capability == 90]
    for kernels in kernels_for(dtype, form):
        compile_guard(kernels, shapes)
    check_autotuner(torch.bfloat16)
    for binary, is_default in binaries.values():
        print(json.dumps(describe(binary) | {"is_default": is_default}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
