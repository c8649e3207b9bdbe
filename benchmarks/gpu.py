"""The long form of `warmkv doctor`'s benchmark: `python -m benchmarks.gpu`, from a checkout.

It needs no Ray and no download. For random weights in real models' shapes it starts an engine,
which checks each kernel; compares graphs with eager steps; and times whole engine steps against the
GPU's measured bandwidth and matrix rate. It exits with 1 if a check fails.
"""

import argparse
import traceback

import torch

from warmkv.doctor.gpu import Run, benchmark, describe_ceilings, measure_ceilings
from warmkv.doctor.models import LLAMA, QWEN
from warmkv.doctor.steps import Load
from warmkv.engine.settings import EngineSettings

RUNS = {
    "qwen": Run(QWEN),
    "llama": Run(LLAMA),
    "llama-exact": Run(LLAMA, exact=True),
    "llama-4bit": Run(LLAMA, bits=4),
}
LOADS = [
    *(Load(batch, 512) for batch in (1, 4, 16, 64, 256)),
    Load(1, 8192),
    Load(1, 32768),
    Load(1, 100, cached=32768),  # a short turn in a long conversation
    Load(64, 100, cached=8192),  # many users of one system prompt
]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--attention-backend", choices=["auto", "triton"], default="auto")
    parsed = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. `warmkv doctor` may say why.")
    settings, failed = EngineSettings(attention_backend=parsed.attention_backend), False
    print(f"The GPU {describe_ceilings(measure_ceilings())}.")
    for name in parsed.runs:
        print()
        try:
            for line in benchmark(RUNS[name], settings, LOADS):
                print(line, flush=True)
        except Exception:  # time on a GPU is scarce, so the other runs go on
            traceback.print_exc()
            failed = True
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
