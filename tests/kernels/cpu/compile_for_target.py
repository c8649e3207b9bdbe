"""Compiles the integer kernels for Numba's target CPU without running them. Prints the assembly."""

import torch

from tests.support.kernels import blocks_of_nan
from warmkv.kernels.checks import random_weight
from warmkv.kernels.cpu.arithmetic import Arithmetic, fastest
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.integer import attention, linear
from warmkv.kernels.cpu.integer.blocks import INT16_PAIRS
from warmkv.kernels.interface import Batch, Heads
from warmkv.kernels.weights import WeightFormat

# Recorded calls are compiled, and never run.
kernels = CpuKernels(1, fastest(allows_int8=True))
w8a8 = WeightFormat(8, 128, torch.float16, False, allows_int8_inputs=True)
weight = torch.ones(8, 8)
if kernels.arithmetic is Arithmetic.INT8:
    weight = random_weight(w8a8, 8, 8, None)
heads, x, zeros = Heads(1, 1, 8), torch.zeros(1, 8), torch.zeros(1, dtype=torch.int32)
blocks, batch = (
    blocks_of_nan(kernels, heads, 1, 16, INT16_PAIRS),
    Batch(*[zeros] * 4, zeros[None], 1),
)
kernels.record(lambda: kernels.linear(weight).multiply(x, x))
kernels.record(lambda: kernels.attend(x, x, heads, blocks, batch, None))
for kernel in (linear._multiply, attention._attend):
    [(function, _)] = kernel._variants.values()
    print(function._library.get_asm_str())
