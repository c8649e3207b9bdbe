"""`warmkv doctor` and the GPU benchmark at a toy size, so that they still run when a GPU comes."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import gpu as long_form
from warmkv.doctor import formats, gpu, software, steps
from warmkv.doctor.examination import examine
from warmkv.doctor.report import CheckError, Report, attempt
from warmkv.doctor.steps import Load
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.checks import Shapes
from warmkv.kernels.cuda import ceilings, guard
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Heads

SIZES = {"vocab_size": 32, "layers": 1, "hidden_size": 32, "intermediate_size": 16}
TOY = replace(gpu.QWEN, query_heads=1, kv_heads=1, head_size=16, **SIZES)
TOY = replace(TOY, rope=TOY.rope._replace(size=16))
SETTINGS = EngineSettings(
    dtype="float16",
    attention_backend="triton",
    kv_cache_tokens=96,
    max_num_seqs=2,
    max_num_batched_tokens=16,
)
LOADS = [Load(2, 4, cached=16), Load(1, 96)]


@pytest.fixture(autouse=True)
def toy_sizes(monkeypatch):
    monkeypatch.setattr(steps, "DECODE_STEPS", 1)
    monkeypatch.setattr(gpu, "DTYPE", torch.float16)  # the interpreter gets bfloat16 wrong
    monkeypatch.setattr(formats, "PLAIN", Shapes(32, Heads(1, 1, 16), 16))
    monkeypatch.setattr(guard, "find_fault", lambda *_: None)
    monkeypatch.setattr("warmkv.engine.worker.devices.Gpu.tune", lambda *_: None)
    for name in ("copy_rate", "matmul_rate"):
        rate = getattr(ceilings, name)
        monkeypatch.setattr(
            ceilings, name, partial(lambda rate, device, *_: rate(device, 16), rate)
        )


def test_the_doctor_takes_the_gpu_checks_graphs_and_reports_each_load(monkeypatch, capsys):
    for name, toy in {"LLAMA": TOY, "QWEN": TOY, "SETTINGS": SETTINGS, "LOADS": LOADS}.items():
        monkeypatch.setattr(gpu, name, toy)
    monkeypatch.setattr(software, "c_compiler", lambda: "cc")
    monkeypatch.setattr(gpu, "kernel_checks", lambda: [("wrong", lambda: 1 / 0)])
    speeds = dict(gpu.speed_checks())
    del speeds["speed: default"], speeds["speed: exact"]
    monkeypatch.setattr(gpu, "speed_checks", speeds.items)
    report = Report()
    examine(report, "auto", times=True)
    text = capsys.readouterr().out
    assert report.failures == ["wrong"], text
    assert re.search(r"ok +triton +3\.", text)
    *_, graphs, _, timed, skipped = text.splitlines()
    assert graphs.strip() == "Graphs agree with eager steps."
    assert (timed.split()[:3], timed.count("%")) == (["2", "16", "4"], 2)
    assert skipped.endswith("does not fit in the pool")


def test_it_notices_a_graph_that_replays_nothing(monkeypatch):
    monkeypatch.setattr(CudaKernels, "record", lambda _, calls: calls() or (lambda: None))
    with pytest.raises(CheckError, match="disagree"):
        list(gpu.benchmark(gpu.Run(TOY), SETTINGS, LOADS))


@pytest.mark.usefixtures("flash_attn")
def test_the_doctor_reaches_each_kernel_and_format_in_both_modes(monkeypatch):
    reached = set()

    def note(kernels, cases, agrees):
        for name, _ in cases:
            reached.add((kernels.exact, name))
            reached.update((kernels.exact, form) for form in kernels.formats)
            reached.update((kernels.exact, form, "experts") for form in kernels.expert_formats)

    monkeypatch.setattr(gpu, "first_fault", note)
    monkeypatch.setattr(gpu, "find_in_recurrence", lambda _, shape, __: reached.add(shape.rule))
    assert all(attempt(check).passed for _, check in gpu.kernel_checks())
    every = gpu._kernels(torch.float16, formats.LAYERS, formats.EXPERTS)
    names = {name for name, _ in guard.cases(every, formats.WITH_OPTIONS, torch.int8)}
    for exact in (False, True):
        assert reached >= {(exact, name) for name in names}
        assert reached >= {(exact, it) for it in every.formats if not it.allows_int8_inputs}
        assert reached >= {(exact, it, "experts") for it in every.expert_formats}
    assert reached >= {(False, "flash-attn attention"), (True, "shared KV"), "delta", "mamba2"}


def test_the_doctor_passes_right_kernels_and_names_every_wrong_one(monkeypatch):
    cases, quick = guard.cases, ("residual and RMSNorm", "log-sum-exp")
    monkeypatch.setattr(guard, "cases", lambda *given: [c for c in cases(*given) if c[0] in quick])
    check = dict(gpu.kernel_checks())["default: attention, rows"]
    assert attempt(check) == (True, "cases: 2")
    for name in ("add_norm", "log_sum_exp"):
        monkeypatch.setattr(CudaKernels, name, lambda *_: None)
    wrong = "\n".join(f"The {name} kernel disagrees with the reference." for name in quick)
    assert attempt(check) == (False, wrong)


def test_the_long_form_goes_on_after_a_run_that_fails(monkeypatch, capsys):
    def benchmark(run, settings, loads):
        assert run.bits == 16
        yield run.spec.checkpoint.name

    monkeypatch.setattr(long_form, "benchmark", benchmark)
    assert long_form.main(["--runs", "llama-4bit", "qwen"]) == 1
    assert capsys.readouterr().out.endswith("Qwen3-0.6B\n")
