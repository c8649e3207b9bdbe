"""The adapter kernels against the reference. `adapter_case` fills unused weights with NaN."""

import pytest
import torch

from tests.support.gpu import DEVICE, DTYPES
from warmkv.kernels.checks import adapter_case, matmul_case
from warmkv.kernels.cuda import guard
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Activation
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import WeightFormat

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)

DENSE = WeightFormat(16, 0, None, has_bias=False)
REORDERED = WeightFormat(4, 32, torch.float16, has_bias=False, is_reordered=True)
CASES = {
    "one token": (DENSE, 1, (70, 9, 9), 72),
    "several blocks of one adapter": (DENSE, 37, (33,), 45),
    "a sum in parts, and several tiles of outputs": (DENSE, 4, (300,), 1100),
    "before an activation": (DENSE, 5, (50, 50), 72, Activation.SILU),
    "beside weights whose inputs are reordered": (REORDERED, 4, (40, 8, 8), 96),
}


@pytest.mark.parametrize("arguments", CASES.values(), ids=CASES)
def test_adapters_of_mixed_ranks_agree_with_the_reference(arguments, dtype):
    [got] = adapter_case(CudaKernels(DEVICE, dtype), *arguments)
    [wanted] = adapter_case(ReferenceKernels(dtype=dtype), *arguments)
    assert guard.agrees(got.cpu(), wanted, dtype)


def test_a_token_has_the_same_bits_in_any_batch_with_or_without_an_adapter(dtype):
    kernels = CudaKernels(DEVICE, dtype, exact=True)
    [few], [many] = (adapter_case(kernels, DENSE, tokens, (40,), 600) for tokens in (3, 36))
    assert torch.equal(few, many[:3])
    plain, _ = matmul_case(kernels, DENSE, 3, 40, 600)
    assert list(map(torch.equal, few, plain)) == [False, True, False]
