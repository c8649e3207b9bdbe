import pytest
import torch

from tests.support.engines import build_engine
from tests.support.gpu import DEVICE
from warmkv.engine.errors import StartupError
from warmkv.kernels.cuda import guard
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Heads
from warmkv.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.usefixtures("flash_attn")

STEPS = {
    "decodes": [(600, 601), (0, 1), (255, 256), (256, 257)],
    "mixed": [(600, 601), (0, 40), (250, 300)],
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("heads", [Heads(8, 2, 128), Heads(3, 3, 64)], ids=str)
@pytest.mark.parametrize("window", [None, 1, 30])
@pytest.mark.parametrize("spans", STEPS.values(), ids=STEPS)
def test_flash_attn_agrees_with_the_reference(spans, window, heads, dtype):
    got, wanted = (
        guard.attention_case(
            kernels, guard.Shapes(0, heads, 256, soft_caps=window is not None), spans, window
        )[0].cpu()
        for kernels in (CudaKernels(DEVICE, dtype, flash=True), ReferenceKernels(dtype=dtype))
    )
    assert guard.agrees(got, wanted, dtype)


@pytest.mark.parametrize("block_size", [16, 128])
def test_small_blocks_are_refused_before_flash_attn_sees_them(tiny, gpu, block_size):
    with pytest.raises(StartupError, match="256"):
        build_engine(tiny[0], device="cuda", attention_backend="flash-attn", block_size=block_size)
