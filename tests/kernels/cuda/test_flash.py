import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from tests.support.engines import build_engine
from tests.support.gpu import DEVICE
from warmkv.engine.defaults import resolve
from warmkv.engine.errors import StartupError
from warmkv.engine.models.config import read_spec
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.cuda import flash_probe, guard
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.interface import Heads
from warmkv.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.usefixtures("flash_attn")

STEPS = {
    "decodes": [(600, 601), (0, 1), (255, 256), (256, 257)],
    "mixed": [(600, 601), (0, 40), (250, 300)],
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("heads", [Heads(8, 2, 128), Heads(3, 3, 64)], ids=str)
@pytest.mark.parametrize("window", [None, 1, 30])
@pytest.mark.parametrize("spans", STEPS.values(), ids=STEPS)
def test_flash_attn_agrees_with_the_reference(spans, window, heads, dtype):
    got, wanted = (
        guard.attention_case(
            kernels, guard.Shapes(0, heads, 256, soft_caps=window is not None), spans, window
        )[0].cpu()
        for kernels in (CudaKernels(DEVICE, dtype, flash=True), ReferenceKernels(dtype=dtype))
    )
    assert guard.agrees(got, wanted, dtype)


@pytest.mark.parametrize("block_size", [16, 128])
def test_small_blocks_are_refused_before_flash_attn_sees_them(tiny, gpu, block_size):
    with pytest.raises(StartupError, match="256"):
        build_engine(tiny[0], device="cuda", attention_backend="flash-attn", block_size=block_size)


@pytest.fixture(scope="module")
def spec(tiny):
    return read_spec(EngineSettings(model=str(tiny[0])))


def choice(spec, **settings):
    resolved = resolve(EngineSettings(**settings), spec, "cuda")
    assert resolve(resolved, spec, "cuda") == resolved  # as a replica does with the fleet's choice
    return resolved.attention_backend, resolved.block_size


def test_it_is_taken_when_installed_and_nothing_rules_it_out(spec):
    assert choice(spec) == ("flash-attn", 256)
    assert choice(spec, block_size=512) == ("flash-attn", 512)
    for obstacle in ({"exact": True}, {"block_size": 16}, {"attention_backend": "triton"}):
        assert choice(spec, **obstacle) == ("triton", 16)
    with pytest.raises(StartupError, match="cannot give 'exact'"):
        choice(spec, attention_backend="flash-attn", exact=True)


FUNCTIONS = "flash_attn_varlen_func = flash_attn_with_kvcache = print"


@pytest.fixture
def install(tmp_path, monkeypatch, flash_attn):
    """Makes a folder with one file the only place to import from."""

    def install(file, source):
        (path := tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        monkeypatch.setitem(sys.modules, "flash_attn", None)  # so that it is put back afterwards
        del sys.modules["flash_attn"]
        monkeypatch.setattr(sys, "path", [str(tmp_path)])

    return install


@pytest.mark.parametrize(
    ("file", "source", "reason"),
    [
        ("other.py", "", "is not installed"),
        ("flash_attn/cute/__init__.py", "", "flash-attn-4"),  # all that its wheel has
        ("flash_attn/__init__.py", f"__version__ = '2.7.4'; {FUNCTIONS}", "is release 2.7.4"),
        ("flash_attn/__init__.py", "__version__ = '2.8.3'", "has no flash_attn_varlen_func"),
        ("flash_attn/__init__.py", "import flash_attn_2_cuda", "cannot be imported"),
        ("flash_attn/__init__.py", "raise OSError('undefined symbol')", "undefined symbol"),
    ],
)
def test_one_that_will_not_do_gives_way_to_triton_or_stops_the_start(
    spec, install, caplog, file, source, reason
):
    install(file, source)
    with caplog.at_level("INFO", "warmkv"):
        assert choice(spec) == ("triton", 16)
    assert reason in caplog.text
    with pytest.raises(StartupError, match=f"is flash-attn, which .*{reason}.*Install release"):
        choice(spec, attention_backend="flash-attn")


@pytest.mark.parametrize(
    "version", ["2.7.4.post1", "2.8.0.post2", "2.8.3+cu13", "2.8.3.post2", "2.8.4", "2.8.30", "3.0"]
)
def test_the_probe_takes_the_releases_that_the_extra_installs(install, version):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    wanted = Requirement(project["optional-dependencies"]["flash-attn"][0])
    install("flash_attn/__init__.py", f"__version__ = {version!r}; {FUNCTIONS}")
    assert (flash_probe.find_fault() is None) == (version in wanted.specifier)
