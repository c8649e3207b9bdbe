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

from warmkv.kernels.cuda import attention, guard
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Activation, Heads, Routing
from warmkv.kernels.weights import WeightFormat

DENSE = WeightFormat(16, 0, None, has_bias=True)
INT8 = WeightFormat(8, 4096, torch.float16, has_bias=False)
AWQ = WeightFormat(4, 128, torch.float16, has_bias=True)
MODELS = [  # the shapes of Llama-3.1-8B, Qwen3-0.6B and Qwen2.5-0.5B
    (guard.Shapes(4096, Heads(32, 8, 128), 16), torch.bfloat16, DENSE),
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


def main(capability):
    triton.runtime.driver.set_active(AbsentCard(capability))
    launch, binaries = JITFunction.run, {}

    def compile_only(kernel, *args, **options):
        binary = launch(kernel, *args, **options | {"warmup": True})
        binaries[binary.hash] = binary

    JITFunction.run = compile_only
    attention.MOST_SPLIT_HEADS = 64  # the same binaries, from smaller random steps
    for shapes, dtype, form in MODELS:
        for exact in (False, True):
            kernels = CudaKernels(torch.device("cpu"), dtype, exact=exact)
            kernels.formats.add(form)
            for _, case in guard.cases(kernels, shapes):
                case(kernels)
    for exact in (False, True):
        dense, sparse = (
            CudaKernels(torch.device("cpu"), torch.bfloat16, exact=exact) for _ in "ab"
        )
        dense.formats.add(FP8)
        sparse.expert_formats.add(MXFP4)
        for kernels, shapes, kv_dtype in (dense, GEMMA, torch.int8), (sparse, GPT_OSS, None):
            for _, case in guard.cases(kernels, shapes, kv_dtype):
                case(kernels)
    for binary in binaries.values():
        print(json.dumps(describe(binary)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
