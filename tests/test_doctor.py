"""`warmkv doctor`, but for a GPU's kernels, which tests/kernels/cuda/test_benchmark.py has."""

import getpass
import os
import platform
import re
import signal
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from warmkv.cli.main import main
from warmkv.doctor import child, cpu, software, steps
from warmkv.doctor.report import Report, attempt, redact
from warmkv.kernels.cpu.backend import CpuKernels, CpuLinear


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command with its checks in this process, where patches reach them."""
    monkeypatch.setattr(child.Child, "run", lambda _, check: attempt(check))

    def run(*flags):
        return main(["doctor", *flags]), "".join(capsys.readouterr())

    return run


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Makes a script the only program on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


def only_checks(monkeypatch, *labels):
    checks = dict(cpu.kernel_checks())
    monkeypatch.setattr(cpu, "kernel_checks", lambda: [(label, checks[label]) for label in labels])


def test_a_cpu_passes_and_reports_its_arithmetic_and_shares(doctor, tool, monkeypatch):
    sizes = {"layers": 1, "vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64}
    monkeypatch.setattr(cpu, "SMOL", replace(cpu.SMOL, **sizes))
    monkeypatch.setattr("warmkv.doctor.cpu_ceilings.STREAMED_BYTES", 1 << 20)
    monkeypatch.setattr("warmkv.doctor.cpu_ceilings.best_seconds", lambda run, _: run() or 1)
    status, text = doctor()
    assert (status, text.count("FAILED")) == (0, 0), text
    assert f"computing in {cpu.fastest().value}" in text
    assert "MXFP4 experts" in text
    assert len(re.findall(r"\d% \|.*\d% \|", text)) == len(cpu.LOADS)


def test_the_shares_follow_from_what_a_step_must_read_and_compute(monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "query_heads": 1, "kv_heads": 1}
    spec = replace(cpu.SMOL, layers=1, vocab_size=100, **sizes)
    settings = replace(cpu.SETTINGS, kv_cache_dtype="float16")
    loaded = cpu.load_engine(settings, spec, weights=cpu.RandomWeights(cpu.CPU))
    seconds = steps._Timer._seconds
    monkeypatch.setattr(steps._Timer, "_seconds", lambda *given: seconds(*given) * 0 + 1)
    loads = [steps.Load(2, 10, cached=64), steps.Load(1, 4096)]
    _, row, too_large = steps.table(loaded, loads, steps.Ceilings(100, 100))
    layer, head = 4 * 64 * 64 + 3 * 64 * 32, 100 * 64
    flops = 2 * (10 * (2 * layer + 4 * 64 * (64 + 5)) + 2 * head)
    tokens = 64 + 2 * (10 + steps.DECODE_STEPS // 2)  # the prefix counts once
    assert re.findall(r"(\d+)%", row) == [str(flops), str(2 * (layer + head) + 256 * tokens)]
    assert too_large.endswith("does not fit in the pool")


@pytest.mark.parametrize("arithmetic", [cpu.fastest(), cpu.Arithmetic.FLOAT32], ids=str)
def test_it_names_a_wrong_kernel_goes_on_and_exits_with_1(doctor, monkeypatch, arithmetic):
    only_checks(monkeypatch, "4-bit", "attention")
    monkeypatch.setattr(cpu, "fastest", lambda **_: arithmetic)
    monkeypatch.setattr(CpuLinear, "lookup", lambda *_: None)
    status, text = doctor("--device", "cpu", "--no-benchmark")
    assert re.search(r"FAILED 4-bit +The 4-bit embedding kernel disagrees.*\n  ok +attention", text)
    assert (status, text.splitlines()[-1]) == (1, "warmkv: These checks failed: 4-bit.")


def test_a_model_shows_a_fault_in_a_kernel_that_the_guard_leaves_out(monkeypatch):
    add_norm = CpuKernels.add_norm

    def without_residual(kernels, out, residual, delta, *rest):
        add_norm(kernels, out, residual, None, *rest)

    monkeypatch.setattr(CpuKernels, "add_norm", without_residual)
    assert "from the reference's" in attempt(dict(cpu.kernel_checks())["a whole model"]).text


def refuse():
    raise RuntimeError("Error 803: unsupported driver combination")


@pytest.mark.parametrize(
    ("cuda", "driver", "cause"),
    [
        (None, "580.65.06", "is a build without CUDA"),
        ("13.0", "550.54.15", "needs driver 580 or newer, not 550.54.15"),
        ("12.8", "550.54.15", "It says: Error 803"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_and_the_cpu_checked(
    doctor, tool, monkeypatch, cuda, driver, cause
):
    tool("nvidia-smi", f"echo 'NVIDIA L4, {driver}'; echo 'NVIDIA L4, {driver}'")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    only_checks(monkeypatch)
    status, text = doctor("--no-benchmark")
    assert status == 1
    assert f"{driver}, for 2 x NVIDIA L4" in text
    assert re.search(f"FAILED GPU +nvidia-smi sees NVIDIA L4, but torch cannot use.*{cause}", text)
    assert "cores, computing in" in text


def test_a_gpu_that_is_asked_for_must_be_there_and_its_driver_must_answer(doctor, tool):
    status, text = doctor("--device", "cuda")
    assert (status, "Neither torch nor nvidia-smi" in text, "Kernels" in text) == (1, True, False)
    tool("nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    assert attempt(software.driver) == (
        False,
        "nvidia-smi fails: Driver/library version mismatch\n",
    )


def test_a_c_compiler_must_exist_and_find_pythons_headers(tool, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    assert "Install gcc" in attempt(software.c_compiler).text
    tool("gcc", "echo 'Python.h: No such file' >&2; exit 1")
    assert "Python.h: No such file" in attempt(software.c_compiler).text
    tool("gcc", "echo 'gcc 12.2'; echo Copyright")
    assert attempt(software.c_compiler) == (True, "gcc 12.2")


def test_a_package_that_is_missing_or_out_of_range_fails(monkeypatch):
    assert attempt(partial(software.package, "no-such")) == (False, "It is not installed.")
    monkeypatch.setattr(software.metadata, "version", lambda _: "2.40.0")
    assert "It is 2.40.0, but warmkv needs" in attempt(partial(software.package, "ray")).text


def test_a_check_that_crashes_or_hangs_costs_only_its_process(monkeypatch):
    with closing(child.Child()) as runner:
        first = runner.run(os.getpid).text
        assert runner.run(os.getpid) == (True, first)
        assert "ValueError" in runner.run(partial(int, "x")).text
        assert runner.run(os.getpid).text != first  # its CUDA context might have been spoilt
        killed = runner.run(partial(signal.raise_signal, signal.SIGKILL))
        assert killed == (False, f"Its process ended: {signal.strsignal(signal.SIGKILL)}.")
        monkeypatch.setattr(child, "TIMEOUT_S", 0)
        assert "did not finish" in runner.run(partial(time.sleep, 600)).text


def test_a_failure_names_no_person_machine_path_or_secret(monkeypatch, capsys):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab-7")
    monkeypatch.setenv("HOME", "/Users/Ada Lovelace")
    monkeypatch.setenv("WARMKV_API_KEYS", "team:sk-first,other:sk-second")

    def fail():
        raise OSError(
            "ada@lab-7 reads '/Users/Ada Lovelace/plans/x' and /srv/acme/libcuda.so.1 at 3 GB/s, "
            "with sk-second from https://me:word@example.com/a"
        )

    Report().check("label", fail)
    assert capsys.readouterr().out.endswith(
        "OSError: <user>@<host> reads '<path>' and <path>/libcuda.so.1 at 3 GB/s, "
        "with <secret> from <url>\n"
    )
    assert redact("an adapter") == "an adapter"
