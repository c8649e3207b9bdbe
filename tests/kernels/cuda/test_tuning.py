"""When shapes are timed, and what the choice then does. The timing itself needs a GPU."""

from types import SimpleNamespace

import pytest
import triton

from tests.kernels.cuda.test_engine import PROMPT, assert_follows_model, start
from warmkv.engine.worker.devices import Gpu
from warmkv.kernels.cuda.tuning import Tuner, shape

TUNE = Gpu.tune  # which the simulated GPU turns off
SHAPES = shape(warps=4, stages=2), shape(warps=4, stages=9)


@pytest.fixture
def timed(monkeypatch):
    """The names of the kernels that were timed. The last shape always wins."""
    names = []

    class Autotuner:
        def __init__(self, kernel, best_config):
            self.kernel, self.best_config = kernel, best_config

        def __getitem__(self, grid):
            names.append(self.kernel.__name__)
            return lambda **given: self.kernel[grid](**given, **self.best_config.all_kwargs())

    monkeypatch.setattr(triton, "autotune", lambda it, *_, **__: lambda f: Autotuner(f, it[-1]))
    return names


class Kernel(SimpleNamespace):
    __name__ = "kernel"

    def __getitem__(self, grid):
        return self.run

    def run(self, num_stages, **_):
        if num_stages > self.most_stages:
            raise triton.OutOfResources(num_stages, self.most_stages, "shared memory")
        self.stages.append(num_stages)


def test_a_choice_is_made_once_for_each_key_and_only_while_timing(timed):
    tuner, kernel = Tuner(), Kernel(most_stages=9, stages=[])

    def launch(*sizes):
        for size in sizes:
            tuner.launch(kernel, None, SHAPES, ["size"], size=size)

    launch(1)
    with tuner.timing():
        launch(1, 1)
    launch(1, 2)
    assert (kernel.stages, timed) == ([2, 9, 9, 9, 2], ["kernel"])


def test_a_check_passes_over_a_shape_that_the_gpu_has_no_room_for():
    tuner, kernel = Tuner(), Kernel(most_stages=2, stages=[])
    with tuner.trying(1):
        tuner.launch(kernel, None, SHAPES, [])
    assert kernel.stages == [2]
    with pytest.raises(triton.OutOfResources):
        tuner.launch(Kernel(most_stages=1), None, SHAPES, [])


def test_an_engine_times_its_kernels_as_it_starts_and_never_in_a_step(tiny, timed, monkeypatch):
    monkeypatch.setattr(Gpu, "tune", TUNE)
    driver = start(tiny[0], max_num_seqs=1, max_model_len=16)
    assert timed == ["_attend", "_multiply", "_attend"]  # the narrow tile, the logits, the wide
    assert_follows_model(driver, driver.run(PROMPT, max_tokens=2, logprobs=0), tiny[1])
    assert len(timed) == 3
