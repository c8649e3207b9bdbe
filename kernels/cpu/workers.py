"""Runs programs on several threads, without the GIL.

Threads share a call's tasks in equal ranges, and one that finishes early helps with the others'.
A call is over when its tasks are, whoever did them. So a thread that the system has given to
another process costs only its own share, where a fork and join would stop them all.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from warmkv.kernels.cpu.native import I8, I64, inline, primitive
from warmkv.kernels.cpu.program import Program, for_disk_cache

_LINE_BYTES = 128  # two threads' counters stand this far apart, since CPUs fetch lines in pairs
# A waiting thread first spins, then offers its core to others, and at last sleeps. Only then does
# the system see an idle core, and move a colleague there that was pushed off its own.
_SPINS = 2000
_YIELDS = 200
_SLEEP_US = 50

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))


@primitive(types.int64)
def _fetch_add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@primitive(types.int64)
def _fetch(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", align=8)


@primitive(types.none)
def _call_kernel(builder: ir.IRBuilder, address: ir.Value, *words: ir.Value) -> None:
    arguments, task, previous_task, scratch = words
    pointer = I8.as_pointer()
    kernel = ir.FunctionType(ir.VoidType(), [pointer, I64, I64, pointer])
    builder.call(
        builder.inttoptr(address, kernel.as_pointer()),
        [
            builder.inttoptr(arguments, pointer),
            task,
            previous_task,
            builder.inttoptr(scratch, pointer),
        ],
    )


@inline
def _wait_until(counter: int, target: int) -> None:
    looks = 0
    while _fetch(counter) < target:
        looks += 1
        if looks > _SPINS + _YIELDS:
            _usleep(_SLEEP_US)
        elif looks > _SPINS:
            _sched_yield()


def _work(table: NDArray[np.int64], counters: NDArray[np.int64], scratch: Any, worker: int) -> None:
    """`counters[range, call]` counts claimed tasks, and the last row finished ones. All start at 0.

    So a thread claims tasks from a cache line that others touch only once they have run out.
    """
    workers, row_bytes = len(counters) - 1, counters.strides[0]
    for call in range(len(table)):
        kernel, arguments, tasks = table[call, 0], table[call, 1], table[call, 2]
        claims: Any = np.int64(counters.ctypes.data) + call * counters.strides[1]
        finished, previous = claims + workers * row_bytes, -1
        for turn in range(worker, worker + workers):
            owner, done = turn % workers, 0
            first, stop = tasks * owner // workers, tasks * (owner + 1) // workers
            claimed = claims + owner * row_bytes
            while first < stop and first + _fetch(claimed) < stop:
                task = first + _fetch_add(claimed, 1)
                if task >= stop:
                    break
                _call_kernel(kernel, arguments, task, previous, scratch.ctypes.data)
                done, previous = done + 1, task
            if done:
                _fetch_add(finished, done)
            if _fetch(finished) == tasks:
                break
        _wait_until(finished, tasks)


_compiled_work = numba.njit(nogil=True, cache=True, error_model="numpy")(for_disk_cache(_work))


class Workers:
    """The calling thread and `threads - 1` helpers. One program runs at a time."""

    def __init__(self, threads: int) -> None:
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), "warmkv-kernels")
        self._scratch = [_aligned_floats(0)] * threads

    def run(self, program: Program) -> None:
        threads = len(self._scratch)
        if len(self._scratch[0]) < program.scratch_floats:
            self._scratch = [_aligned_floats(program.scratch_floats) for _ in range(threads)]
        # New counters each time: a helper that wakes after the end finds them used up, and
        # touches nothing else. So nobody has to wait for it.
        counters = np.zeros((threads + 1, len(program.table) + _LINE_BYTES // 8), np.int64)
        try:
            # Without helpers, as when the interpreter is shutting down, it is only slower.
            with contextlib.suppress(RuntimeError):
                for worker in range(1, min(threads, program.most_tasks)):
                    scratch = self._scratch[worker]
                    self._helpers.submit(_compiled_work, program.table, counters, scratch, worker)
        finally:  # even on Ctrl-C, or the helpers would go on in memory that may be freed
            _compiled_work(program.table, counters, self._scratch[0], 0)


def _aligned_floats(count: int) -> NDArray[np.float32]:
    floats = np.zeros(count + _LINE_BYTES, np.float32)
    return floats[-floats.ctypes.data % _LINE_BYTES // 4 :][:count]
