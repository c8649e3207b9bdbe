import dataclasses
import sys
from itertools import pairwise

import pytest
import torch

from tests.support.engines import build_engine
from tests.support.gpu import DEVICE, FREE_BYTES
from warmkv.engine.defaults import resolve
from warmkv.engine.errors import StartupError
from warmkv.engine.models.config import read_spec
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine
from warmkv.engine.worker.devices import Gpu
from warmkv.kernels.checks import random_weight
from warmkv.kernels.cuda import guard
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Heads
from warmkv.kernels.weights import WeightFormat

SMALL = {"device": "cuda", "dtype": "float16", "max_num_seqs": 1, "max_num_batched_tokens": 2}


@pytest.fixture(scope="module")
def spec(tiny):
    return read_spec(EngineSettings(model=str(tiny[0])))


@pytest.fixture
def no_flash_attn(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)


def choice(spec, **settings):
    resolved = resolve(EngineSettings(**settings), spec, "cuda")
    assert (
        resolve(resolved, spec, "cuda") == resolved
    )  # a replica resolves the fleet's choice again
    return resolved.attention_backend, resolved.block_size, resolved.dtype


@pytest.mark.usefixtures("no_flash_attn")
def test_without_flash_attn_triton_is_taken_and_dtype_follows_the_checkpoint(spec):
    assert choice(dataclasses.replace(spec, dtype="float16")) == ("triton", 16, "float16")


def test_a_kv_dtype_that_cannot_be_honoured_stops_the_start(tiny):
    with pytest.raises(StartupError, match="'kv_cache_dtype' cannot be float32"):
        build_engine(tiny[0], **SMALL, kv_cache_dtype="float32")


def test_a_head_size_without_kernels_is_refused(spec):
    with pytest.raises(StartupError, match="head size is 640"):
        choice(dataclasses.replace(spec, head_size=640))


@pytest.mark.parametrize(
    ("function", "answer", "message"),
    [("is_available", False, "sees no GPU"), ("get_device_capability", (7, 5), "too old")],
)
def test_a_missing_or_old_gpu_is_named(tiny, monkeypatch, function, answer, message):
    monkeypatch.setattr(torch.cuda, function, lambda *_: answer)
    with pytest.raises(StartupError, match=message):
        build_engine(tiny[0], **SMALL)


def test_weights_that_do_not_fit_are_named(tiny, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(CudaKernels, "linear", exhaust)
    with pytest.raises(StartupError, match="does not fit in the free memory"):
        build_engine(tiny[0], **SMALL)


def test_a_pool_too_large_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(guard, "find_fault", lambda *_: None)
    with pytest.raises(StartupError, match="Set kv_cache_tokens under"):
        build_engine(tiny[0], **SMALL, kv_cache_tokens=2**40)


@pytest.mark.usefixtures("no_flash_attn")
def test_auto_takes_the_gpu_passes_the_guard_and_sizes_the_pool_after_a_full_step(
    spec, monkeypatch
):
    forward, widest = CudaKernels.attend, [0]

    def attend(kernels, out, qkv, heads, kv_blocks, *rest):
        if len(kv_blocks.keys) == 2:  # no pool yet, only a spare block for each table
            widest[0] = len(qkv)
        forward(kernels, out, qkv, heads, kv_blocks, *rest)

    monkeypatch.setattr(CudaKernels, "attend", attend)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (FREE_BYTES // widest[0], 0))
    settings = SMALL | {"device": "auto", "max_num_batched_tokens": 4, "kv_cache_fraction": 0.5}
    loaded = load_engine(EngineSettings(**settings), spec)
    assert loaded.device.name.endswith("(float16, triton attention)")
    blocks = loaded.engine.kv.num_blocks
    assert blocks * loaded.cache.format.block_bytes == FREE_BYTES / 4 * 0.5


def test_a_wrong_kernel_stops_the_start_by_name(tiny, monkeypatch):
    monkeypatch.setattr(CudaKernels, "rotate_and_store", lambda *_: None)
    with pytest.raises(StartupError, match="The rotation and cache write kernel disagrees"):
        build_engine(tiny[0], **SMALL)


def ignore_window(original):
    return lambda *arguments: original(*arguments[:-2], None, arguments[-1])


def do_nothing(original):
    return lambda *_, **__: None


def crash(original):
    return lambda *_, **__: 1 / 0


@pytest.mark.parametrize(
    ("target", "spoil", "name", "verdict"),
    [
        ("backend.CudaKernels.add_norm", do_nothing, "residual and RMSNorm", "disagrees"),
        ("backend.CudaKernels.attend", ignore_window, "Triton attention", "disagrees"),
        ("matmul.Matrix.multiply", do_nothing, "4-bit matmul", "disagrees"),
        ("matmul.Matrix.lookup", do_nothing, "4-bit embedding", "disagrees"),
        ("rowwise.activate", do_nothing, "activation", "disagrees"),
        ("backend.CudaKernels.sample", do_nothing, "sampling", "disagrees"),
        ("backend.CudaKernels.log_sum_exp", crash, "log-sum-exp", "failed to run: ZeroDivision"),
    ],
)
def test_the_guard_covers_every_kernel(target, spoil, name, verdict, monkeypatch):
    kernels = CudaKernels(DEVICE, torch.float16)
    kernels.linear(random_weight(WeightFormat(4, 32, torch.float16, False), 8, 32, None))
    shapes = guard.Shapes(32, Heads(1, 1, 16), 16, windowed=True)
    own_cases = [case for case in guard.cases(kernels, shapes) if case[0] == name]
    monkeypatch.setattr(guard, "cases", lambda *_: own_cases)
    monkeypatch.setattr(f"warmkv.kernels.cuda.{target}", spoil(CudaKernels.attend))
    assert guard.find_fault(kernels, shapes).startswith(f"The {name} kernel {verdict}")


def test_the_guard_notices_a_matmul_that_is_right_but_not_exact(monkeypatch):
    def multiply(matrix, out, x, bias, tuner, exact):
        out.copy_(x[:, : out.shape[1]] * (1 + (len(x) > 1) * 2**-9))

    kernels = CudaKernels(DEVICE, torch.float16, exact=True)
    kernels.linear(torch.ones(8, 8))
    monkeypatch.setattr(guard, "cases", lambda *_: [])
    monkeypatch.setattr("warmkv.kernels.cuda.matmul.Matrix.multiply", multiply)
    fault = guard.find_fault(kernels, guard.Shapes(32, Heads(1, 1, 16), 16))
    assert fault == "The 16-bit matmul kernel is not exact."


@pytest.mark.parametrize("most", [1, 3, 100, 256, 1024])
def test_graph_sizes_are_few_and_pad_little(most):
    sizes = Gpu(EngineSettings(dtype="float16")).decode_sizes(most)
    assert (sizes[0], sizes[-1]) == (1, most)
    assert len(sizes) < 30
    assert all(0 < larger - size <= max(8, size / 4) for size, larger in pairwise(sizes))


@pytest.mark.parametrize(
    ("teraflops", "tokens"), [(700, 8192), (260, 4096), (60, 1024), (5, 512)], ids=str
)
def test_a_slower_gpu_takes_smaller_steps(spec, monkeypatch, teraflops, tokens):
    monkeypatch.setattr("warmkv.kernels.cuda.ceilings.matmul_rate", lambda _: teraflops * 1e12)
    sizes = {"layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "head_size": 128}
    llama = dataclasses.replace(spec, **sizes, query_heads=32, kv_heads=8)
    assert Gpu(EngineSettings(dtype="float16")).step_tokens(llama) == tokens
