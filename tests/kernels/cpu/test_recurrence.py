"""Recurrent layers and gates. `recurrence_case` starts from slots of NaN."""

from functools import partial

import pytest
import torch

from warmkv.kernels import checks
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.reference import ReferenceKernels

SHAPES = {
    "delta": Recurrence("delta", 2, 4, 128, 128, 4),
    "delta in no tile": Recurrence("delta", 1, 35, 20, 9, 2),
    "mamba2": Recurrence("mamba2", 1, 6, 128, 64, 4),
    "mamba2 in no tile": Recurrence("mamba2", 3, 6, 5, 49, 5),
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
SIXTEEN_TOKENS = {
    "decoded": [(1, 0, 0)] * 16,
    "in chunks shorter than the convolution": [(2, 0, 0), (1, 0, 0), (11, 0, 0), (2, 0, 0)],
    "speculated": checks.SPECULATED,
    "with a step that only replays": [(3, 23, 5), (0, 0, 0), (1, 7, 7)],
}


@each_shape
def test_a_recurrence_agrees_with_the_reference_over_a_long_run(shape):
    chunks = [(150, 0, 0), *checks.SPECULATED]
    [ours], [wanted] = (
        checks.recurrence_case(kernels, shape, chunks)
        for kernels in (CpuKernels(3), ReferenceKernels())
    )
    assert wanted.isfinite().all()
    assert checks.is_close(ours, wanted, 1e-5)


@each_shape
@pytest.mark.parametrize("chunks", SIXTEEN_TOKENS.values(), ids=SIXTEEN_TOKENS)
def test_no_bit_depends_on_chunks_drafts_threads_or_the_batch(shape, chunks):
    [whole] = checks.recurrence_case(CpuKernels(1), shape, checks.WHOLE, has_company=False)
    assert torch.equal(checks.recurrence_case(CpuKernels(3), shape, chunks)[0], whole)


@pytest.mark.parametrize("width", [7, 64, 75])
def test_each_gate(width):
    results = (checks.gating_case(it, width) for it in (CpuKernels(2), ReferenceKernels()))
    for ours, wanted in zip(*results, strict=True):
        assert checks.is_close(ours, wanted, 1e-6)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda tokens: 1.01, "disagrees with the reference"),
        (lambda tokens: 1 + (tokens > 16) * 1e-6, "is not exact"),
    ],
)
def test_the_check_notices_a_wrong_recurrence_and_an_inexact_one(fault, found):
    class Faulty(CpuKernels):
        def recur(self, out, *arguments):
            super().recur(out, *arguments)
            out *= fault(len(out))

    check = partial(
        checks.find_in_recurrence,
        shape=SHAPES["delta"],
        agrees=partial(checks.is_close, tolerance=1e-5),
    )
    assert check(CpuKernels(1)) is None
    assert check(Faulty(1)) == f"The recurrence kernel {found}."
