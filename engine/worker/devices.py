"""All that start-up and the runner do differently on a CPU and on a GPU."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmkv.engine.defaults import available_cores, available_memory_bytes
from warmkv.engine.errors import StartupError
from warmkv.engine.models.sizes import count_parameters
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.checks import Shapes
from warmkv.kernels.interface import Activation, Heads, Kernels, Routing

if TYPE_CHECKING:
    from warmkv.kernels.cpu.arithmetic import Arithmetic

logger = logging.getLogger(__name__)

Array = NDArray[Any]
Region = tuple[slice, ...]

CUDA = torch.device("cuda")
MOST_GRAPH_TOKENS = 512  # a larger step outlasts its launches, and padding it would cost more
# A step of prefill pauses every stream. At a GPU's full matrix rate, it may last this long.
LONGEST_STEP_S = 0.25
CPU_STEP_TOKENS = 384
GPU_STEP_TOKENS = (512, 1024, 2048, 4096, 8192)


class CpuArithmeticError(StartupError):
    """The integer kernels are wrong on this CPU."""


class Device(ABC):
    """The defaults suit a device that shares the host's memory, and works as it is called."""

    name: str  # for people
    arithmetic: str  # KV that was computed under another has other bits
    libraries: tuple[str, ...]  # the modules whose versions may change those bits
    kernels: Kernels
    kv_dtype: torch.dtype
    has_adapters: bool
    overlaps = False  # whether work is only queued, so that the host can prepare the next step

    @abstractmethod
    def check_kernels(self, spec: ModelSpec, block_size: int) -> None:
        """Raise `StartupError` unless the kernels are right here. The weights are loaded first."""

    def free_bytes(self, run_largest_step: Callable[[], object]) -> int:
        """What is left for the pool. A step's buffers live as long as the object returned."""
        return available_memory_bytes()

    def total_bytes(self) -> int:
        return psutil.virtual_memory().total

    def decode_sizes(self, max_sequences: int) -> Sequence[int]:
        """The batch sizes at which decode steps are recorded, rising. Others are padded."""
        return range(1, max_sequences + 1)

    def mixed_sizes(self, max_tokens: int) -> Sequence[int]:
        """The same for other steps, in tokens. A larger step is not recorded."""
        return ()

    def step_tokens(self, spec: ModelSpec) -> int:
        """The default of `max_num_batched_tokens`."""
        return CPU_STEP_TOKENS

    def tune(self, run_steps: Callable[[], None]) -> None:  # noqa: B027
        """Let kernels that come in several tile shapes choose, by timing them in these steps."""

    def upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array)

    def refresh(self, tensor: Tensor, array: Array, region: Region) -> None:  # noqa: B027
        """Bring part of `tensor`, which is `upload(array)`, up to date."""

    def refresh_columns(self, tensor: Tensor, array: Array, columns: Array) -> None:  # noqa: B027
        """The same for scattered `columns` of a matrix."""

    def download(self, tensor: Tensor) -> Tensor:
        """A tensor on the host, which may be read once a later `fence` has been passed."""
        return tensor

    def fence(self) -> Callable[[], None]:
        """A function that waits for the work queued so far, and for none that is queued later."""
        return lambda: None

    def beside_steps(self) -> AbstractContextManager[None]:
        """Work in this block follows what is queued, delays no later step, and ends with it."""
        return nullcontext()

    def gather(self, out: Tensor, pool: Tensor, block_ids: Sequence[int]) -> None:
        """`out = pool[:, block_ids]`. torch's threads would go on spinning beside the kernels'."""
        np.take(pool.numpy(), block_ids, axis=1, out=out.numpy(), mode="clip")

    def scatter(self, pool: Tensor, block_ids: Sequence[int], blocks: Tensor) -> None:
        """`pool[:, block_ids] = blocks`, likewise."""
        pool.numpy()[:, block_ids] = blocks.numpy()

    def staging(self, size_bytes: int) -> Tensor:
        """Host memory that the device copies from and to at full speed."""
        return torch.empty(size_bytes, dtype=torch.uint8)

    def to_host(self, data: Tensor) -> Tensor:
        """Call it `beside_steps`."""
        return data

    def from_host(self, data: Tensor) -> Tensor:
        """It waits for its copy, and for no step."""
        return data

    def keep_for_queued_work(self, tensor: Tensor) -> None:  # noqa: B027
        """Queued work will read this result of `from_host`, which may be freed before it runs."""


class Cpu(Device):
    libraries = ("torch", "numba")

    def __init__(self, settings: EngineSettings, kernels: Kernels | None = None) -> None:
        from warmkv.kernels.cpu.arithmetic import Arithmetic
        from warmkv.kernels.cpu.backend import CpuKernels
        from warmkv.kernels.cpu.integer.blocks import INT8_PAIRS, INT16_PAIRS

        threads = settings.threads or available_cores()
        self.kernels = kernels or CpuKernels(threads, _cpu_arithmetic(settings))
        arithmetic = getattr(self.kernels, "arithmetic", Arithmetic.FLOAT32)
        self.name = f"cpu ({threads} threads, {arithmetic.value})"
        logger.info("Computing in %s, with %s.", arithmetic.value, arithmetic.instructions)
        self.arithmetic = arithmetic.identity
        self.has_adapters = settings.has_adapters
        if settings.kv_cache_dtype == "int8":
            self.kv_dtype = INT8_PAIRS
        elif settings.kv_cache_dtype != "auto":
            self.kv_dtype = getattr(torch, settings.kv_cache_dtype)
        elif arithmetic is Arithmetic.FLOAT32:
            self.kv_dtype = torch.float16
        else:
            self.kv_dtype = INT16_PAIRS

    def check_kernels(self, spec: ModelSpec, block_size: int) -> None:
        from warmkv.kernels.cpu.backend import CpuKernels
        from warmkv.kernels.cpu.guard import find_fault

        kernels, shapes = self.kernels, _shapes(spec, block_size, self.has_adapters)
        if isinstance(kernels, CpuKernels) and (
            fault := find_fault(kernels, shapes, self.kv_dtype)
        ):
            raise CpuArithmeticError(f"{self.name} failed its start-up check. {fault}")


class Gpu(Device):
    """Steps' copies and kernels share one stream, so each sees all that the one before has done.

    Every copy goes through torch's pool of pinned buffers, since one from pageable memory waits for
    the stream. The pool hands a buffer out again only when the copy that used it has run, so no
    step can overwrite the inputs of one in flight.
    """

    overlaps = True

    def __init__(self, settings: EngineSettings, kernels: Kernels | None = None) -> None:
        if not torch.cuda.is_available():
            raise StartupError(
                f"Setting 'device' is cuda, but torch {torch.__version__} sees no GPU. "
                "Check the driver and CUDA_VISIBLE_DEVICES, and that torch is a CUDA build."
            )
        gpu = torch.cuda.get_device_name()
        if torch.cuda.get_device_capability() < (8, 0):
            raise StartupError(
                f"{gpu} is too old: the kernels need compute capability 8.0 (Ampere) or newer. "
                "Set 'device' to cpu."
            )
        details = f"{settings.dtype}, {settings.attention_backend} attention"
        self.name = f"{gpu} ({details}{', exact' if settings.exact else ''})"
        self.arithmetic = self.name
        self.has_adapters = settings.has_adapters
        flash = ("flash_attn",) if settings.attention_backend == "flash-attn" else ()
        self.libraries = ("torch", "triton", *flash)
        self.kernels = kernels or _cuda_kernels(settings)
        self.kv_dtype = torch.int8 if settings.kv_cache_dtype == "int8" else self.kernels.dtype
        self._side_stream = torch.cuda.Stream()
        self._upload_stream = torch.cuda.Stream()  # the other one often waits for a step

    def check_kernels(self, spec: ModelSpec, block_size: int) -> None:
        from warmkv.kernels.cuda.backend import CudaKernels
        from warmkv.kernels.cuda.guard import find_fault

        kernels, shapes = self.kernels, _shapes(spec, block_size, self.has_adapters)
        if isinstance(kernels, CudaKernels) and (
            fault := find_fault(kernels, shapes, self.kv_dtype)
        ):
            raise StartupError(f"{self.name} failed its start-up check. {fault}")

    def free_bytes(self, run_largest_step: Callable[[], object]) -> int:
        """Asks the driver, which also counts loaded kernels, cuBLAS and other processes."""
        torch.cuda.empty_cache()
        buffers = run_largest_step()
        free, _ = torch.cuda.mem_get_info()  # torch's cache still holds the step's temporaries
        del buffers
        torch.cuda.empty_cache()
        return free

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info()[1]

    def decode_sizes(self, max_sequences: int) -> Sequence[int]:
        return _graph_sizes(1, max_sequences)

    def mixed_sizes(self, max_tokens: int) -> Sequence[int]:
        """flash-attn's grid depends on the step's sequences, so its steps are not recorded."""
        largest = min(max_tokens, MOST_GRAPH_TOKENS)
        return () if "flash_attn" in self.libraries else _graph_sizes(16, largest)

    def step_tokens(self, spec: ModelSpec) -> int:
        from warmkv.kernels.cuda.ceilings import matmul_rate

        parameters = count_parameters(spec)
        token_s = 2 * (parameters.attention + parameters.active_mlp) / matmul_rate(CUDA)
        fitting = (it for it in GPU_STEP_TOKENS if it * token_s <= LONGEST_STEP_S)
        return max(fitting, default=GPU_STEP_TOKENS[0])

    def tune(self, run_steps: Callable[[], None]) -> None:
        from warmkv.kernels.cuda.backend import CudaKernels

        if isinstance(self.kernels, CudaKernels):
            with self.kernels.tuner.timing():
                run_steps()
            torch.cuda.empty_cache()  # or the timer's buffers would come out of the pool

    def upload(self, array: Array) -> Tensor:
        pinned = torch.from_numpy(np.ascontiguousarray(array)).pin_memory()
        return pinned.to(self.kernels.device, non_blocking=True)

    def refresh(self, tensor: Tensor, array: Array, region: Region) -> None:
        tensor[region].copy_(self.upload(array[region]))

    def refresh_columns(self, tensor: Tensor, array: Array, columns: Array) -> None:
        tensor.index_copy_(1, self.upload(columns), self.upload(array[:, columns]))

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)  # torch takes a pinned buffer for this

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)  # sleeps, and leaves the core to other threads
        event.record()
        return event.synchronize

    @contextmanager
    def beside_steps(self) -> Iterator[None]:
        self._side_stream.wait_stream(torch.cuda.default_stream())
        try:
            with torch.cuda.stream(self._side_stream):
                yield
        finally:
            self._side_stream.synchronize()

    def gather(self, out: Tensor, pool: Tensor, block_ids: Sequence[int]) -> None:
        torch.index_select(pool, 1, self.upload(np.array(block_ids, np.int64)), out=out)

    def scatter(self, pool: Tensor, block_ids: Sequence[int], blocks: Tensor) -> None:
        pool.index_copy_(1, self.upload(np.array(block_ids, np.int64)), blocks)

    def staging(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def to_host(self, data: Tensor) -> Tensor:
        return self.staging(len(data)).copy_(data)

    def from_host(self, data: Tensor) -> Tensor:
        with torch.cuda.stream(self._upload_stream):
            return data.to(self.kernels.device)

    def keep_for_queued_work(self, tensor: Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream())


def _graph_sizes(smallest: int, largest: int) -> list[int]:
    """Powers of two up to 8, then multiples of 8, and from 64 on four sizes to each doubling."""
    sizes, size = [], smallest
    while size < largest:
        sizes.append(size)
        size += max(min(size, 8), 2 ** size.bit_length() // 8)
    return [*sizes, largest]


def _shapes(spec: ModelSpec, block_size: int, has_adapters: bool) -> Shapes:
    heads = Heads(spec.query_heads, spec.kv_heads, spec.head_size)
    return Shapes(
        *(spec.hidden_size, heads, block_size, bool(spec.window), spec.qk_norm == "head"),
        rotated=None if spec.full_heads else spec.rope.size,
        soft_caps=bool(spec.attention_soft_cap or spec.logit_soft_cap),
        sinks=spec.has_sinks,
        branch_norms=spec.names.after_mlp_norm is not None,
        activation=Activation[spec.activation.upper()],
        routing=Routing(spec.experts.top_k, spec.experts.renormalizes)
        if spec.experts
        else Shapes.routing,
        has_adapters=has_adapters,
        full_heads=spec.full_heads,
        value_norm=spec.normalizes_values,
        shares_kv=spec.first_sharing_layer is not None,
        gated=spec.gates_attention,
        recurrence=spec.recurrence,
        scales=spec.names.gain is not None,
    )


def _cpu_arithmetic(settings: EngineSettings) -> "Arithmetic":
    from warmkv.kernels.cpu.arithmetic import Arithmetic, fastest

    if settings.compute_dtype == "float32":
        return Arithmetic.FLOAT32
    chosen = fastest(
        allows_int8=settings.quantization == "w8a8" and settings.compute_dtype == "auto"
    )
    if settings.compute_dtype == "int16" and chosen is Arithmetic.FLOAT32:
        raise StartupError(
            "Setting 'compute_dtype' is int16, which needs an x86-64 CPU with AVX2. Set it to auto."
        )
    return chosen


def _cuda_kernels(settings: EngineSettings) -> Kernels:
    from warmkv.kernels.cuda.backend import CudaKernels

    flash = settings.attention_backend == "flash-attn"
    return CudaKernels(CUDA, getattr(torch, settings.dtype), flash=flash, exact=settings.exact)
