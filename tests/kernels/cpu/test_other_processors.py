"""The kernels as they compile for older x86-64 processors, with other tiles and conversions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from warmkv.kernels.cpu.target import FEATURES

# One of each kernel, and every kind of load. Each further variant would be another compilation.
SELECTION = (
    "(linear and (bfloat16 or int4)) or add_norm or saturate or share_pages or sorting"
    " or (attention and float16 and plain)"
)
PROCESSORS = {"x86-64": {"sse2"}, "haswell": {"sse2", "avx", "avx2", "fma", "f16c"}}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_kernels_agree_with_the_reference_on(processor):
    features = PROCESSORS[processor]
    if not features <= FEATURES:
        pytest.skip(f"this machine cannot run code for {processor}")
    tests = Path(__file__).with_name("test_against_reference.py")
    target = {
        "NUMBA_CPU_NAME": processor,
        "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in sorted(features)),
    }
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tests, "-k", SELECTION],
        env=os.environ | target,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
