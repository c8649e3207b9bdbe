"""Which checks run, and in what order."""

import importlib
from functools import partial
from importlib.metadata import version

from warmkv.doctor import software
from warmkv.doctor.report import Report


def examine(report: Report, device: str, *, times: bool) -> None:
    """`device` is as the setting. With auto, a GPU that cannot be used leaves the CPU to check."""
    print(f"WarmKV {version('warmkv')} on {software.system()}")
    report.section("Software")
    for name in ("torch", "numba", "ray", "transformers"):
        report.check(name, partial(software.package, name))
    if device != "cpu" and _has_gpu(report, is_required=device == "cuda"):
        _examine_device(report, "warmkv.doctor.gpu", times=times)
    elif device != "cuda":
        _examine_device(report, "warmkv.doctor.cpu", times=times)


def _has_gpu(report: Report, *, is_required: bool) -> bool:
    report.section("GPU")
    report.check("driver", software.driver)
    report.check("CUDA", software.cuda)
    found = report.check("GPU", partial(software.gpu, is_required=is_required))
    if found != software.NO_GPU:  # one that failed will need these too
        report.check("triton", partial(software.package, "triton", "torch"))
        report.check("flash-attn", software.flash_attn)
        report.check("C compiler", software.c_compiler)
    return found not in (None, software.NO_GPU)


def _examine_device(report: Report, module: str, *, times: bool) -> None:
    report.section("Kernels, against the reference")
    # Its first import is a check too: it brings in torch and Numba or Triton, which may be broken.
    if report.check("device", partial(_describe, module)) is None:
        return
    device = importlib.import_module(module)
    for label, check in device.kernel_checks():
        report.check(label, check)
    if times:
        report.section("Engine steps, with random weights")
        for label, check in device.speed_checks():
            report.check(label, check)


def _describe(module: str) -> str:
    return str(importlib.import_module(module).description())
