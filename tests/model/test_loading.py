"""Loading shows progress and needs little more memory than the weights. `-s` prints the peaks."""

import io
import json
import logging
import pickle
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.kernels import needs_integers
from tests.support.logits import load_decoder, open_weights
from tests.support.models import SMOL, TINY_AWQ, edit_config
from warmkv.engine.models import loader
from warmkv.engine.models.tensor_files import TensorFiles
from warmkv.kernels.cpu.arithmetic import Arithmetic, fastest

FASTEST = fastest()

# A tiny model goes first, so that the base includes the library code that loading pages in.
MEASURE = """
import pickle, re, sys, torch
from pathlib import Path
from warmkv.engine.models.decoder import Decoder
from warmkv.engine.models.loader import CheckpointWeights
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.cpu.backend import CpuKernels

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

tiny, large, quantization, arithmetic = pickle.load(sys.stdin.buffer)
settings, kernels = EngineSettings(quantization=quantization), CpuKernels(1, arithmetic)
kept = Decoder(tiny, CheckpointWeights(tiny, settings), kernels, 1)
if not quantization:
    kernels.linear(torch.ones(8, 8, dtype=getattr(torch, large.dtype)))
base = status("VmRSS")
Decoder(large, CheckpointWeights(large, settings), kernels, 1)
print(status("VmHWM") - base)
"""


def peak_over(held_bytes, spec, quantization=None, arithmetic=FASTEST):
    arguments = pickle.dumps((open_weights(TINY_AWQ)[0], spec, quantization, arithmetic))
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE], input=arguments))
    print(f"\n{held_bytes / 1e6:.0f} MB held; the peak is {peak / held_bytes:.2f} times that")
    return peak / held_bytes


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
@pytest.mark.parametrize(
    ("quantization", "arithmetic", "share_of_file"),
    [
        (None, Arithmetic.FLOAT32, 1),
        pytest.param(None, Arithmetic.INT16, 0.77, marks=needs_integers),
        ("int8", FASTEST, 0.5),
    ],
)
def test_loading_peaks_below_1_3_times_the_weights(quantization, arithmetic, share_of_file):
    spec, _ = open_weights(SMOL)
    [file] = spec.checkpoint.weight_files()
    assert (
        0.95 < peak_over(file.stat().st_size * share_of_file, spec, quantization, arithmetic) < 1.3
    )


@on_linux
def test_4_bit_weights_stay_4_bit_in_memory_even_while_they_load(tmp_path):
    # The tiny checkpoint, grown to 180 million weights by repeating itself.
    grown, layers = {}, 16
    for name, tensor in load_file(TINY_AWQ / "model.safetensors").items():
        repeats = (100, 8) if "embed" in name else (8,) * tensor.ndim
        if ".layers.1." not in name:
            for index in range(layers):
                grown[name.replace(".0.", f".{index}.")] = tensor.repeat(repeats)
    save_file(grown, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((TINY_AWQ / "config.json").read_bytes())
    sizes = {"vocab_size": 30100, "hidden_size": 1024, "intermediate_size": 2048}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16}
    edit_config(tmp_path, remove=["layer_types"], num_hidden_layers=layers, **sizes, **heads)
    held_bytes = sum(tensor.nbytes for tensor in grown.values())
    assert 0.95 < peak_over(held_bytes, open_weights(tmp_path)[0]) < 1.3


def test_a_tensor_is_read_as_fast_from_a_file_that_has_very_many(tmp_path):
    def cpu_s(count):
        path = tmp_path / f"{count}.safetensors"
        save_file({str(it): torch.ones(2) for it in range(count)}, path)
        files, start = TensorFiles([path]), time.thread_time()
        for _ in range(1000):
            files.read("0", (2,))
        return time.thread_time() - start

    assert cpu_s(5000) < 10 * cpu_s(1)


def test_tensors_behind_an_unpadded_header_are_read(tmp_path):
    path, values = tmp_path / "model.safetensors", torch.arange(6.0).view(2, 3)
    entries = {"a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}
    header = json.dumps(entries).encode().ljust(101)
    path.write_bytes(len(header).to_bytes(8, "little") + header + values.numpy().tobytes())
    assert torch.equal(TensorFiles([path]).read("a", (2, 3)), values)


def test_a_terminal_gets_a_progress_bar(llama, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    load_decoder(llama)
    assert "Loading weights" in terminal.getvalue()
    assert terminal.getvalue().endswith("\r"), "the bar was left on the screen"


def test_a_log_gets_progress_lines_that_reach_the_total(llama, monkeypatch, caplog):
    monkeypatch.setattr(loader, "LOG_PERIOD_S", 0)
    with caplog.at_level(logging.INFO, logger=loader.__name__):
        load_decoder(llama)
    assert caplog.messages[0] == "Loading weights: 0 of 21 tensors."
    assert caplog.messages[-1] == "Loading weights: 21 of 21 tensors."
