"""Chooses among a kernel's tile shapes with Triton's autotuner, and only during a warm-up.

Timing a kernel makes the host wait, which no step may do. Triton keeps its timings on disk.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import triton

Grid = Callable[[Mapping[str, Any]], tuple[int, ...]]  # takes a launch's arguments, by name
Shapes = tuple[triton.Config, ...]  # the first fits every GPU, and serves until they are timed

MOST_SHAPES = 3


def shape(*, warps: int, stages: int, **tile: int) -> triton.Config:
    return triton.Config(tile, num_warps=warps, num_stages=stages)


class Tuner:
    def __init__(self) -> None:
        self._chosen: dict[tuple[Any, ...], triton.Config] = {}
        self._is_timing = False
        self._untimed = 0  # which shape a launch gets if none has been chosen

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._is_timing = True
        try:
            yield
        finally:
            self._is_timing = False

    @contextmanager
    def trying(self, index: int) -> Iterator[None]:
        """So that a check reaches every shape that could be chosen."""
        self._untimed = index
        try:
            yield
        finally:
            self._untimed = 0

    def launch(
        self, kernel: Any, grid: Grid, shapes: Shapes, key: list[str], **arguments: Any
    ) -> None:
        """`key` names the arguments that decide. A timed kernel runs often, on the same input."""
        case = (id(shapes), *(arguments[name] for name in key))
        if self._is_timing and len(shapes) > 1 and case not in self._chosen:
            timed = triton.autotune(list(shapes), key, cache_results=True)(kernel)
            timed[grid](**arguments)
            self._chosen[case] = timed.best_config
            return
        chosen = self._chosen.get(case) or shapes[self._untimed % len(shapes)]
        try:
            kernel[grid](**arguments, **chosen.all_kwargs())
        except triton.OutOfResources:  # which the autotuner would never choose
            if chosen is shapes[0]:
                raise
            kernel[grid](**arguments, **shapes[0].all_kwargs())
