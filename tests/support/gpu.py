"""Where the GPU path runs in tests: on a GPU if there is one, else on a simulated one."""

import contextlib
import os
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from warmkv.engine.worker import devices

ON_GPU = os.environ["TRITON_INTERPRET"] != "1"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter's bfloat16 products are wrong, and a GPU's float32 ones are rounded to tf32.
DTYPES = [torch.float16, torch.bfloat16 if ON_GPU else torch.float32]
FREE_BYTES = 2**20
UNDELIVERED = -77


def simulate_gpu(patch):
    """Put the CPU in a GPU's place, keeping the rules that a CPU would not enforce.

    A graph replays the launches and arguments that it captured, and no Python. A download holds
    nonsense until an event recorded after it has been waited for. An upload must be pinned.
    """
    from triton.runtime.interpreter import InterpretedFunction

    downloads, capturing = [], []
    move, launch = torch.Tensor.to, InterpretedFunction.run

    def pin_memory(tensor):
        pinned = tensor.clone()
        pinned.is_staged = True
        return pinned

    def to(tensor, *args, non_blocking=False, **kwargs):
        if not non_blocking:
            assert not _WaitDetector.is_active or not _is_ours(sys._getframe(1)), "to waits"
            return move(tensor, *args, **kwargs)
        if args != ("cpu",):
            assert tensor.is_staged
            return tensor.clone()
        downloads.append((torch.full_like(tensor, UNDELIVERED), tensor.clone()))
        return downloads[-1][0]

    class Event:
        def __init__(self, blocking):
            self.covered = []

        def record(self):
            self.covered, downloads[:] = downloads[:], []

        def synchronize(self):
            for target, values in self.covered:
                target.copy_(values)

    class Stream:
        def wait_stream(self, other):
            pass

        def synchronize(self):
            pass

    def run(kernel, *args, **kwargs):
        if capturing:
            capturing[0].calls.append(lambda: launch(kernel, *args, **kwargs))
        else:
            launch(kernel, *args, **kwargs)

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        capturing.append(graph)
        try:
            with graph:
                yield
        finally:
            capturing.clear()

    def empty(*args, pin_memory=False, **kwargs):
        return allocate(*args, **kwargs)

    allocate = torch.empty
    patch.setattr(torch, "empty", empty)
    patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    patch.setattr(devices, "CUDA", DEVICE)
    patch.setattr(torch.Tensor, "pin_memory", pin_memory)
    patch.setattr(torch.Tensor, "to", to)
    patch.setattr(InterpretedFunction, "run", run)
    for name, stand_in in {
        "is_available": lambda: True,
        "get_device_name": lambda: "Simulated GPU",
        "get_device_capability": lambda: (8, 0),
        "mem_get_info": lambda: (FREE_BYTES, 2 * FREE_BYTES),
        "synchronize": lambda: None,
        "Event": Event,
        "Stream": Stream,
        "default_stream": Stream,
        "current_stream": Stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": _Graph,
        "graph": capture,
    }.items():
        patch.setattr(torch.cuda, name, stand_in)


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if not operation.is_view:
            assert isinstance(result, torch.Tensor), f"{operation} reads a value during a capture"
            self.calls.append(lambda: result.copy_(operation(*args, **kwargs)))
        return result

    def pool(self):
        return None

    def replay(self):
        for call in self.calls:
            call()


@contextlib.contextmanager
def waiting_forbidden():
    """Raise at any call that makes the host wait for the GPU."""
    if not ON_GPU:
        with _WaitDetector(), mock.patch.object(_WaitDetector, "is_active", True):
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class _WaitDetector(TorchFunctionMode):
    """Reading a value waits, and so does any copy from pageable memory, a list of indices too."""

    is_active = False
    WAITING = frozenset(
        {"item", "tolist", "cpu", "numpy", "nonzero", "unique", "masked_select", "tensor"}
        | {"as_tensor", "__bool__", "__int__", "__index__", "__float__", "__setitem__"}
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if _is_ours(sys._getframe(1)):
            assert function.__name__ not in self.WAITING, f"{function.__name__} waits"
            if function.__name__ == "__getitem__":
                indices = args[1] if isinstance(args[1], tuple) else (args[1],)
                is_view = all(isinstance(index, int | slice | None) for index in indices)
                assert is_view, "indexing by a list or a mask waits"
        return function(*args, **(kwargs or {}))


def _is_ours(frame):
    return frame.f_globals["__name__"].startswith("warmkv.")
