import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# sm_80 stands in for sm_86 and sm_89, which use its matrix instructions with less memory.
MOST_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
CAPABILITIES = tuple(MOST_SHARED_BYTES)


@pytest.fixture(scope="module")
def binaries():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [sys.executable, HERE / "compile_kernels.py"]
    compilers = [
        subprocess.Popen([*command, str(capability)], env=environment, stdout=subprocess.PIPE)
        for capability in CAPABILITIES
    ]
    outputs = [compiler.communicate()[0].splitlines() for compiler in compilers]
    assert not any(compiler.returncode for compiler in compilers)
    parsed = ([json.loads(line) for line in lines] for lines in outputs)
    return dict(zip(CAPABILITIES, parsed, strict=True))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles_without_spills_and_within_shared_memory(binaries, capability):
    source = "".join(path.read_text() for path in (ROOT / "kernels" / "cuda").glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)(?:\[|,\n +lambda)", source, re.MULTILINE))
    assert {binary["kernel"] for binary in binaries[capability]} == launched
    for binary in binaries[capability]:
        assert binary["spilled_bytes"] == 0, binary
        # The tuner passes over any other shape that a GPU has no room for.
        if binary["is_default"]:
            assert binary["shared_bytes"] <= MOST_SHARED_BYTES[capability], binary
        if binary["kernel"] in ("_attend", "_multiply", "_multiply_listed"):
            assert binary["tensor_cores"], binary
            assert binary["pipelined"], binary
