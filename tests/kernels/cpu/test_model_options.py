"""What only some families need, in each arithmetic: experts, float codes, sinks and 8-bit KV."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.kernels import (
    attend_in_steps,
    blocks_of_nan,
    filled,
    nan_experts_case,
    needs_integers,
)
from warmkv.kernels import checks
from warmkv.kernels.cpu.arithmetic import Arithmetic, fastest
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.integer.blocks import INT8_PAIRS, INT16_PAIRS
from warmkv.kernels.interface import Activation, Batch, Heads, Routing
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import Quantized, WeightFormat

SHAPES = checks.Shapes(72, Heads(4, 2, 20), 16, windowed=True)
FORMATS = {
    "dense": WeightFormat(16, 0, None, True),
    "e2m1": WeightFormat(4, 32, torch.bfloat16, True, encoding="e2m1"),
    "e4m3": WeightFormat(8, 64, torch.float32, False, encoding="e4m3"),
    "4 bits": WeightFormat(4, 32, torch.float16, False),
}
each_arithmetic = pytest.mark.parametrize(
    "arithmetic", sorted({Arithmetic.FLOAT32, fastest()}, key=str)
)


def assert_agrees(kernels, case, tolerance=2e-3):
    for ours, wanted in zip(case(kernels), case(ReferenceKernels()), strict=True):
        assert checks.is_close(ours, wanted, tolerance)


@each_arithmetic
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("routing", [Routing(1, False), Routing(3), Routing(33, False)], ids=str)
def test_experts_agree_and_no_token_depends_on_the_others(arithmetic, form, routing):
    shapes = replace(SHAPES, routing=routing)
    case = partial(checks.experts_case, form=form, shapes=shapes, width=75, inner=41)
    assert_agrees(CpuKernels(3, arithmetic), partial(case, tokens=7))
    [together] = case(CpuKernels(3, arithmetic), tokens=400)  # some experts get several blocks
    for threads, tokens in [(1, 1), (9, 2), (2, 13), (1, 399)]:
        assert torch.equal(
            case(CpuKernels(threads, arithmetic), tokens=tokens)[0], together[:tokens]
        )


@each_arithmetic
def test_only_chosen_experts_are_read_and_nan_stays_in_its_token(arithmetic):
    out = nan_experts_case(CpuKernels(2, arithmetic))
    assert out.isnan().any(dim=1).tolist() == [False, True, False]


@each_arithmetic
@pytest.mark.parametrize("activation", Activation)
def test_each_activation(arithmetic, activation):
    case = partial(checks.gate_case, form=FORMATS["dense"], activation=activation)
    assert_agrees(CpuKernels(2, arithmetic), case)


@each_arithmetic
def test_inputs_in_another_order(arithmetic):
    case = partial(checks.matmul_case, form=FORMATS["4 bits"]._replace(is_reordered=True), tokens=5)
    assert_agrees(CpuKernels(2, arithmetic), case)


@each_arithmetic
@pytest.mark.parametrize(("encoding", "bits"), [("e2m1", 4), ("e4m3", 8)])
def test_every_float_code_keeps_its_value(arithmetic, encoding, bits):
    """Each is alone in its group here. Beside a much greater one, e4m3 may be rounded."""
    codes = torch.tensor([it for it in range(2**bits) if it % 128 != 127], dtype=torch.uint8)
    scales = torch.ones(len(codes), 1, dtype=FORMATS[encoding].scale_dtype)
    weight = Quantized(codes[:, None].repeat(1, 32), scales, None, bits, 32, encoding=encoding)
    linear = CpuKernels(1, arithmetic).linear(weight)
    looked_up = filled(linear.lookup, len(codes), 32, torch.arange(len(codes), dtype=torch.int32))
    assert torch.equal(looked_up, weight.dequantize())


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(INT16_PAIRS, marks=needs_integers)], ids=str
)
def test_sinks_soft_caps_and_partial_rotation(dtype):
    shapes = replace(SHAPES, soft_caps=True, sinks=True, rotated=6, qk_norm=True)
    case = partial(
        checks.cache_case, shapes=shapes, kv_dtype=dtype, is_8_bit=False, context=600, steps=(30, 1)
    )
    assert_agrees(CpuKernels(4), case)
    among, alone, *_ = case(CpuKernels(4))
    assert torch.equal(among[-1], alone[-1])


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(INT16_PAIRS, marks=needs_integers)], ids=str
)
def test_blocks_may_have_gaps_and_those_before_the_window_are_not_read(dtype):
    kernels, heads, window = CpuKernels(2), SHAPES.heads, 21
    positions, zeros = torch.arange(300, dtype=torch.int32), torch.zeros(300, dtype=torch.int32)
    table = torch.arange(1, 20, dtype=torch.int32)[None]
    dense, wide = (blocks_of_nan(kernels, heads, it, 16, dtype) for it in (20, 60))
    results = []
    for blocks in dense, wide._replace(keys=wide.keys[::3], values=wide.values[::2]):
        qkv, batch = (
            checks.random_rows(kernels, 0, 300, 160),
            Batch(zeros, positions, zeros, zeros, table, 300),
        )
        kernels.rotate_and_store(qkv, heads, SHAPES.rotation(kernels, 300), blocks, batch)
        if blocks is not dense:
            table[0, : (277 - window) // 16] = 0  # a block of NaN
        last = replace(batch, positions=positions[276:])
        results.append(filled(kernels.attend, 24, 80, qkv[276:], heads, blocks, last, window))
    assert torch.equal(*results)


@pytest.mark.parametrize("block_size", [1, 4, 16, 64])
def test_an_8_bit_cache_loses_only_its_rounding_and_is_exact(block_size):
    kernels, shapes = CpuKernels(3), replace(SHAPES, block_size=block_size)
    case = partial(
        checks.cache_case, shapes=shapes, kv_dtype=INT8_PAIRS, context=300, steps=(30, 1)
    )
    assert_agrees(kernels, partial(case, is_8_bit=True))
    assert_agrees(kernels, partial(case, is_8_bit=False), tolerance=0.04)
    sequences = [checks.random_rows(kernels, length, length, 8 * 20) for length in (290, 37)]
    common = shapes.heads, shapes.rotation(kernels, 290), block_size, INT8_PAIRS, None
    whole, stepwise = (attend_in_steps(kernels, sequences, it, *common) for it in ([290], [1, 22]))
    assert torch.equal(whole, stepwise)


def test_an_8_bit_cache_is_nearly_half_the_size():
    def block_bytes(dtype):
        shapes = CpuKernels(1).block_shapes(Heads(8, 8, 128), 16, dtype)
        return sum(math.prod(shape) for shape in shapes) * dtype.itemsize

    assert block_bytes(INT16_PAIRS) / block_bytes(INT8_PAIRS) > 1.95
