"""Recurrent layers, and the other kernels that only hybrid models and Gemma 4 need."""

from functools import partial

import pytest

from tests.support.gpu import DEVICE, DTYPES
from warmkv.kernels import checks
from warmkv.kernels.cuda import guard, recurrence
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.dimensions import Heads, Recurrence
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import WeightFormat

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

GEMMA_4 = checks.Shapes(
    *(40, Heads(2, 1, 512), 16),
    **dict.fromkeys(["qk_norm", "value_norm", "branch_norms", "shares_kv", "scales"], True),
)


def assert_agrees(dtype, case, *arguments, **options):
    kernels = CudaKernels(DEVICE, dtype), ReferenceKernels(dtype=dtype)
    ours, wanted = (case(it, *arguments, **options) for it in kernels)
    for got, right in zip(ours, wanted, strict=True):
        assert guard.agrees(got.cpu(), right, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (Recurrence("delta", 1, 2, 12, 3, 4), DTYPES[0]),
        (Recurrence("mamba2", 1, 1, 8, 5, 3), DTYPES[-1]),
    ],
    ids=["delta", "mamba2"],
)
def test_a_recurrence_is_right_and_exact_through_chunks_and_drafts(shape, dtype, monkeypatch):
    monkeypatch.setattr(recurrence, "MOST_RUNS", 2)  # so that a program takes a second run
    agrees = partial(guard.agrees, dtype=dtype)
    assert checks.find_in_recurrence(CudaKernels(DEVICE, dtype), shape, agrees) is None


@each_dtype
def test_attention_on_queries_that_follow_their_gates(dtype):
    shapes = checks.Shapes(0, Heads(2, 1, 16), 16, gated=True)
    assert_agrees(dtype, guard.rotation_case, shapes, [(15, 17)])
    assert_agrees(dtype, guard.attention_case, shapes, [(70, 73)])


@each_dtype
def test_heads_of_512_with_normalized_values_and_a_layer_that_only_reads(dtype):
    assert_agrees(dtype, checks.cache_case, GEMMA_4, dtype, context=18, steps=(3,), is_8_bit=False)


@each_dtype
def test_a_gain_and_experts_with_scales_and_a_routers_own_input(dtype):
    assert_agrees(dtype, guard.norm_case, GEMMA_4)
    assert_agrees(dtype, checks.experts_case, WeightFormat(16, 0, None, False), GEMMA_4, 3, 64, 32)
