"""The GPU benchmark at a toy size, so that it still runs when a GPU comes."""

import dataclasses

import pytest

from benchmarks import gpu as benchmark
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.cuda.backend import CudaKernels

TOY = dataclasses.replace(
    benchmark.QWEN,
    vocab_size=32,
    layers=1,
    hidden_size=32,
    intermediate_size=16,
    query_heads=1,
    kv_heads=1,
    head_size=16,
    rope=benchmark.QWEN.rope._replace(size=16),
)
SETTINGS = EngineSettings(
    dtype="float16",
    attention_backend="triton",
    enable_prefix_caching=False,
    kv_cache_tokens=64,
    max_num_seqs=2,
    max_num_batched_tokens=8,
)


@pytest.fixture(autouse=True)
def toy_loads(monkeypatch):
    monkeypatch.setattr(benchmark, "LOADS", [(2, 4), (9, 4)])
    monkeypatch.setattr(benchmark, "DECODE_STEPS", 2)
    monkeypatch.setattr("warmkv.kernels.cuda.guard.find_fault", lambda *_: None)


def test_it_checks_graphs_and_reports_each_load(capsys):
    benchmark.benchmark(benchmark.Run(TOY, bits=4), SETTINGS, benchmark.measure_ceilings(16))
    *_, graphs, _, timed, skipped = capsys.readouterr().out.splitlines()
    assert graphs == "Graphs agree with eager steps."
    assert timed.count("%") == 2
    assert skipped.endswith("does not fit in the pool")


def test_it_notices_a_graph_that_replays_nothing(monkeypatch):
    monkeypatch.setattr(CudaKernels, "record", lambda _, calls: calls() or (lambda: None))
    with pytest.raises(RuntimeError, match="disagree"):
        benchmark.benchmark(benchmark.Run(TOY), SETTINGS, benchmark.Ceilings(1, 1))
