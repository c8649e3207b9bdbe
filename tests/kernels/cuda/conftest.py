import importlib.util
import sys

import numpy as np
import pytest

from tests.support import flash_attn_stand_in
from tests.support.gpu import ON_GPU, simulate_gpu

pytest.importorskip("triton", reason="Triton has wheels for Linux only")


@pytest.fixture(scope="module", autouse=True)
def gpu():
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            _speed_up_interpreter(patch)
            _treat_rows_alike(patch)
            simulate_gpu(patch)
            # So that a step of a few tokens already takes the path of a large one.
            patch.setattr("warmkv.engine.worker.devices.MOST_GRAPH_TOKENS", 4)
            # Timing means nothing here. test_tuning.py and test_kernels.py cover the other shapes.
            patch.setattr("warmkv.engine.worker.devices.Gpu.tune", lambda *_: None)
            patch.setattr("warmkv.kernels.cuda.tuning.MOST_SHAPES", 1)
        yield


@pytest.fixture
def flash_attn(monkeypatch):
    """The real one where it can run."""
    if not (ON_GPU and importlib.util.find_spec("flash_attn")):
        monkeypatch.setitem(sys.modules, "flash_attn", flash_attn_stand_in)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder and its model: two layers, with QK norm, biases, and a window in the second."""
    from tests.support.models import save_tiny_model  # transformers is slow to import

    folder = tmp_path_factory.mktemp("tiny")
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 61}
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    return folder, save_tiny_model(folder, "qwen3", attention_bias=True, **sizes, **window)


def _speed_up_interpreter(patch):
    """It patches Triton's language anew at each call within a kernel. Once a launch is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    launch, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def run(kernel, *args, **kwargs):
        patched.clear()
        return launch(kernel, *args, **kwargs)

    def call_within_kernel(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    patch.setattr(InterpretedFunction, "run", run)
    patch.setattr(InterpretedFunction, "__call__", call_within_kernel)


def _treat_rows_alike(patch):
    """The interpreter's `tl.dot` calls BLAS, which on some CPUs rounds a row by its place."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(builder, a, b, sums, *precision):
        left, right = (operand.data.astype(sums.data.dtype) for operand in (a, b))
        return TensorHandle(np.einsum("ik,kj->ij", left, right) + sums.data, sums.dtype.scalar)

    patch.setattr(InterpreterBuilder, "create_dot", create_dot)
