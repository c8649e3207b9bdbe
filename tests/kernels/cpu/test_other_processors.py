"""The kernels as they compile for other x86-64 processors, with other tiles and instructions."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from warmkv.kernels.cpu.target import FEATURES, HAS_VNNI, VECTOR_UNIT

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")

HERE = Path(__file__).parent
# One of each kernel, and every kind of load. Each further variant would be another compilation.
FLOATS = (
    "test_against_reference and not int32 and ((linear and (bfloat16 or int4)) or add_norm"
    " or saturate or share_blocks or sorting or (attention and float16 and plain))"
    " or every_float_code or (8_bit_cache_loses and 16)"
)
INTEGERS = "test_integers or int32"
AVX2 = {"sse2", "avx", "avx2", "fma", "f16c"}
AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=HERE.parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_tests(selection, *options, **environment):
    files = [
        HERE / "test_against_reference.py",
        HERE / "test_integers.py",
        HERE / "test_model_options.py",
    ]
    report = run("-m", "pytest", "-q", *options, *files, "-k", selection, **environment)
    assert "skipped" not in report


def listed(features):
    return ",".join(f"+{name}" for name in sorted(features))


def test_kernels_agree_with_the_reference_with_sse2_alone():
    run_tests(FLOATS, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2")


@pytest.mark.skipif(not AVX2 <= FEATURES, reason="this machine cannot run AVX2")
@pytest.mark.skipif(VECTOR_UNIT == "AVX2" and not HAS_VNNI, reason="all other tests run on that")
def test_kernels_agree_with_the_reference_with_avx2_alone():
    selection = f"({FLOATS}) or {INTEGERS}"
    run_tests(selection, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=listed(AVX2))


@pytest.mark.skipif(VECTOR_UNIT != "AVX-512" or not HAS_VNNI, reason="needs AVX-512 with VNNI")
def test_integer_kernels_agree_with_the_reference_with_avx512_but_no_vnni():
    selection = "(test_integers and dense and linear) or (int32 and plain)"
    features = listed(AVX2 | AVX512)
    run_tests(selection, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES=features)


@pytest.mark.skipif(VECTOR_UNIT == "AVX-512", reason="all other tests run on the real thing")
def test_integer_kernels_agree_with_the_reference_with_emulated_avx512():
    features = listed(AVX512 | {"avx512vnni"})
    run_tests(INTEGERS, "-p", "tests.support.emulation", EMULATED_FEATURES=features)


@pytest.mark.parametrize(
    ("processor", "features", "instructions", "register"),
    [
        ("skylake-avx512", AVX512, {"vpmaddwd"}, "zmm"),
        ("icelake-server", AVX512 | {"avx512vnni"}, {"vpdpwssds", "vpdpbusds"}, "zmm"),
        ("alderlake", {"avxvnni"}, {"vpdpwssds", "vpdpbusds"}, "ymm"),
    ],
    ids=["AVX-512", "AVX-512 VNNI", "AVX-VNNI"],
)
def test_the_real_instructions_compile(tmp_path, processor, features, instructions, register):
    assembly = run(
        "-m",
        "tests.kernels.cpu.compile_for_target",
        NUMBA_CPU_NAME=processor,
        NUMBA_CPU_FEATURES=listed(AVX2 | features),
        NUMBA_ENABLE_AVX="1",
        NUMBA_CACHE_DIR=str(tmp_path),  # what is read from a cache has no assembly
    )
    used = set(re.findall(r"\b(vpmaddwd|vpdp\w+)\s.*%([xyz]mm)\d+$", assembly, re.M))
    assert used == {(instruction, register) for instruction in instructions}
