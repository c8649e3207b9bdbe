"""What a CPU can do at best: how fast it reads memory, and multiplies and adds in float32."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from warmkv.doctor.steps import Ceilings
from warmkv.kernels.cpu.memory import Arena
from warmkv.kernels.cpu.native import Pointer, Tile, inline, prefetch
from warmkv.kernels.cpu.program import Kernel, Program
from warmkv.kernels.cpu.storage import load, store
from warmkv.kernels.cpu.target import HALF, LANES, TILE_ROWS
from warmkv.kernels.cpu.tile import add_outer_product, store_tile, tiled
from warmkv.kernels.cpu.vector import splat
from warmkv.kernels.cpu.workers import Workers

STREAMED_BYTES = 256 << 20  # more than a processor's caches hold, as a model's weights are


class Probe(NamedTuple):
    floats: Pointer
    length: int  # for each task


@Kernel
def read_memory(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    """Four streams at once, which gets more out of most memory systems than one."""
    probe, total = arguments[0], splat(0.0)
    quarter = probe.length // 4
    for i in range(task * probe.length, task * probe.length + quarter, 16):
        for stream in range(4):
            prefetch(probe.floats + (i + stream * quarter + 512))
            total += load(probe.floats + (i + stream * quarter & -LANES))
    store(scratch, total)


@tiled
@inline
def multiply_in_registers(tile: Tile, probe: Probe, scratch: Pointer) -> None:
    for i in range(probe.length):
        tile = add_outer_product(tile, probe.floats + (i & 15), LANES, load(probe.floats))
    store_tile(tile, scratch, LANES, HALF)


@Kernel
def multiply_add(arguments: Any, task: int, previous_task: int, scratch: Pointer) -> None:
    multiply_in_registers(TILE_ROWS, (arguments[0], scratch))


def best_seconds(run: Callable[[], None], repeats: int = 7) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def measure_ceilings(threads: int) -> Ceilings:
    workers, tasks, rounds = Workers(threads), 256, 20_000
    floats = Arena().take((STREAMED_BYTES // 4,), torch.float32).fill_(1)
    reading = Program([read_memory.call(Probe(floats, len(floats) // tasks), tasks, LANES)])
    computing = Program([multiply_add.call(Probe(floats, rounds), tasks, TILE_ROWS * LANES)])
    flops = 2 * tasks * rounds * TILE_ROWS * LANES
    return Ceilings(
        STREAMED_BYTES / best_seconds(lambda: workers.run(reading), 20),
        flops / best_seconds(lambda: workers.run(computing), 20),
    )
