"""Checks of what is installed. torch is imported late, since it may be what is broken."""

import importlib
import os
import platform
import shutil
import subprocess
import sysconfig
from importlib import metadata

from packaging.requirements import Requirement

from warmkv.doctor.report import CheckError, redact
from warmkv.kernels.cuda import flash_probe

TOOL_TIMEOUT_S = 60
# The oldest Linux driver for each major release of CUDA. Minor releases need no newer one.
OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
NO_GPU = "none"


def system() -> str:
    release = platform.release().partition("-")[0]  # the rest may name its builder
    return f"{platform.system()} {release} {platform.machine()}, Python {platform.python_version()}"


def package(name: str, required_by: str = "warmkv") -> str:
    """It must import, and be a release that `required_by` accepts."""
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        raise CheckError("It is not installed.") from None
    for wanted in map(Requirement, metadata.requires(required_by) or []):
        applies = wanted.name == name and (not wanted.marker or wanted.marker.evaluate())
        if applies and not wanted.specifier.contains(version, prereleases=True):
            raise CheckError(f"It is {version}, but {required_by} needs {wanted.specifier}.")
    importlib.import_module(name)
    return version


def cuda() -> str:
    import torch

    return f"{torch.version.cuda}, in torch" if torch.version.cuda else "none in this torch"


def flash_attn() -> str:
    """One that will not do is no failure, since Triton takes its place."""
    if fault := flash_probe.find_fault():
        return f"not used: it {redact(fault.reason)}"
    return str(importlib.import_module("flash_attn").__version__)


def c_compiler() -> str:
    """The one that Triton would take, which must find Python's headers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        raise CheckError("Triton needs one. Install gcc or clang, or name one in CC.")
    # As in Triton: Debian's own scheme points to a folder without the headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    flags = ["-fsyntax-only", "-I", sysconfig.get_path("include", scheme), "-x", "c", "-"]
    if (trial := _run(compiler, *flags, text="#include <Python.h>\n")).returncode:
        raise CheckError(f"It cannot compile with Python's headers.\n{trial.stderr}")
    return redact(_run(compiler, "--version").stdout.partition("\n")[0])


def driver() -> str:
    cards = _cards()
    names = ", ".join(dict.fromkeys(name for name, _ in cards))
    return f"{cards[0][1]}, for {len(cards)} x {names}" if cards else "nvidia-smi shows no GPU"


def gpu(*, is_required: bool) -> str:
    """The one that torch would use, or `NO_GPU`."""
    import torch

    if torch.cuda.is_available():
        name, (major, minor) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        found = f"{name}, compute capability {major}.{minor}"
        if major < 8:
            raise CheckError(f"{found}. The kernels need 8.0 or newer.")
        free, total = torch.cuda.mem_get_info()
        return f"{found}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    if cards := _cards():
        name, driver = cards[0]
        raise CheckError(f"nvidia-smi sees {name}, but torch cannot use it. {_why_not(driver)}")
    if is_required:
        raise CheckError("Neither torch nor nvidia-smi sees one.")
    return NO_GPU


def _why_not(driver: str) -> str:
    import torch

    if not (built_for := torch.version.cuda):
        return f"torch {torch.__version__} is a build without CUDA: install one with it."
    oldest = OLDEST_DRIVERS.get(int(built_for.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < oldest:
        return (
            f"It is built for CUDA {built_for}, which needs driver {oldest} or newer, not "
            f"{driver}. Update the driver, or install a torch for an older CUDA."
        )
    hint = " CUDA_VISIBLE_DEVICES is set." * ("CUDA_VISIBLE_DEVICES" in os.environ)
    try:
        torch.cuda.init()
    except Exception as error:
        return f"It says: {error}{hint}"
    return f"It gives no reason.{hint}"


def _cards() -> list[tuple[str, str]]:
    """Each one's name and driver. Neither serial numbers nor processes are asked for."""
    if not shutil.which("nvidia-smi"):
        return []
    answer = _run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    if answer.returncode:
        raise CheckError(f"nvidia-smi fails: {answer.stdout}{answer.stderr}")
    rows = (line.rpartition(", ") for line in answer.stdout.splitlines())
    return [(name, driver) for name, _, driver in rows if name]


def _run(*command: str, text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input=text, capture_output=True, text=True, timeout=TOOL_TIMEOUT_S
    )
