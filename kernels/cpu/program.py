"""Kernels as native functions, and series of calls to them as plain data.

A whole forward pass becomes one table of calls, which threads run without Python in between.
"""

import struct
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from xxhash import xxh3_64_hexdigest

from warmkv.kernels.cpu.native import PointerType
from warmkv.kernels.cpu.target import CPU_NAME, FEATURES

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
# torch has no tensors of these. Its types without arithmetic mark the memory that holds them.
UINT4, INT12, E2M1, SHIFTED8 = torch.bits4x2, torch.bits16, torch.bits2x4, torch.bits8
E4M3 = torch.float8_e4m3fn
_PACKED_TYPES = {UINT4: "uint4", INT12: "int12", E2M1: "e2m1", SHIFTED8: "shifted8", E4M3: "e4m3"}


def for_disk_cache(function: Callable[..., Any], variant: str = "") -> FunctionType:
    """A copy of `function` under a name of its own for these sources, this CPU and `variant`.

    Numba's cache notices changes in the function's own file only, and processes that add variants
    to one entry at the same time can mix them up.
    """
    copy = FunctionType(function.__code__, function.__globals__)
    key = _SOURCES + f"{CPU_NAME} {sorted(FEATURES)} {variant}".encode()
    copy.__qualname__ = f"{function.__name__}_{xxh3_64_hexdigest(key)}"
    return copy


class Call(NamedTuple):
    address: int
    tasks: int  # they run in any order, on any thread
    scratch_floats: int  # what each thread needs for itself
    words: bytes  # the arguments, 8 bytes each
    arguments: tuple[Any, ...]  # keeps the tensors alive


class Kernel:
    """Decorates `function(arguments, task, previous_task, scratch)`, compiled on first use.

    `arguments[0]` is a named tuple of ints, floats, Nones, named tuples, and tensors as pointers.
    `previous_task` is the same thread's last task in this call, or -1.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._variants: dict[tuple[Any, ...], tuple[Any, struct.Struct]] = {}

    def call(self, arguments: tuple[Any, ...], tasks: int, scratch_floats: int = 0) -> Call:
        words: list[float] = []
        kinds = _flatten(arguments, words)
        if kinds not in self._variants:
            self._variants[kinds] = self._compile(kinds), _word_layout(words)
        function, layout = self._variants[kinds]
        return Call(function.address, tasks, scratch_floats, layout.pack(*words), arguments)

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        arguments = types.CPointer(_numba_type(kinds))
        signature = types.void(arguments, types.int64, types.int64, _numba_type(torch.float32))
        function = for_disk_cache(self._function, str(kinds))
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)


def _flatten(arguments: tuple[Any, ...], words: list[float]) -> tuple[Any, ...]:
    """Append the fields' values to `words`. Returns the tuple's class, then each field's kind."""
    kinds: list[Any] = [type(arguments)]
    for value in arguments:
        kind: Any = type(value)
        if kind is int or kind is float:
            words.append(value)
        elif value is None:
            words.append(0)
        elif isinstance(value, tuple):
            kind = _flatten(value, words)
        else:
            kind = value.dtype
            words.append(value.data_ptr())
        kinds.append(kind)
    return tuple(kinds)


def _word_layout(words: list[float]) -> struct.Struct:
    return struct.Struct("".join("d" if isinstance(word, float) else "q" for word in words))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.NamedTuple([_numba_type(field) for field in kind[1:]], kind[0])
    if isinstance(kind, torch.dtype):
        return PointerType(_PACKED_TYPES.get(kind) or str(kind).removeprefix("torch."))
    return {int: types.int64, float: types.float64, type(None): types.none}[kind]


class Program:
    """Calls that run in order: each starts when all tasks of the one before are done."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._words = np.frombuffer(b"".join(call.words for call in calls), np.uint8)
        self.scratch_floats = max(call.scratch_floats for call in calls)
        self.most_tasks = max(call.tasks for call in calls)
        rows, arguments_at = [], self._words.ctypes.data
        for call in calls:
            rows.append((call.address, arguments_at, call.tasks))
            arguments_at += len(call.words)
        self.table = np.array(rows, np.int64)
