import itertools

import pytest
import torch

from tests.support.gpu import DEVICE
from warmkv.kernels.cuda import guard
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.reference import ReferenceKernels

INF, NAN = torch.inf, torch.nan
KERNELS = CudaKernels(DEVICE, torch.float16)


def draw(kernels, logits, controls):
    controls = torch.tensor(controls, dtype=torch.float32, device=kernels.device)
    tokens = torch.full([len(controls)], -1, dtype=torch.int32, device=kernels.device)
    rows = logits.to(kernels.device).expand(len(controls), -1).contiguous()
    kernels.sample(tokens, rows, controls)
    return tokens.tolist()


@pytest.mark.parametrize("vocab", [301, 4500])
def test_every_mix_of_filters_draws_the_reference_token(vocab):
    generator = torch.Generator().manual_seed(vocab)
    mixes = itertools.product([0, 0.7, 2], [0, 20], [1, 0.9, 0], [0, 0.05])
    controls = [[*mix, torch.rand((), generator=generator).item()] for mix in mixes]
    logits = 3 * torch.randn(len(controls), vocab, generator=generator)
    logits[:, ::3] = -INF
    assert draw(KERNELS, logits, controls) == draw(ReferenceKernels(), logits, controls)


@pytest.mark.parametrize("spread", [0.1, 8], ids=["flat", "peaked"])
def test_filters_that_reach_more_pieces_than_a_tile_or_more_tokens_than_pieces(spread):
    logits = spread * torch.randn(9000, generator=torch.Generator().manual_seed(0))
    filters = [(50, 1, 0), (500, 0.9, 0), (0, 0.95, 0), (0, 0.5, 0.9), (3, 0.5, 0.99)]
    controls = [[1, *mix, 0.83] for mix in filters]
    assert draw(KERNELS, logits, controls) == draw(ReferenceKernels(), logits, controls)


def test_ties_stay_together_and_greedy_takes_the_first():
    logits = torch.zeros(5000).index_fill_(0, torch.tensor([4100, 4, 70]), 9.0)
    controls = [[0, 0, 1, 0, 0.9]] + [[1, 1, 1, 0, u] for u in (0, 0.5)] + [[1, 0, 0, 0, 0.9]]
    assert draw(KERNELS, logits, controls) == [4, 4, 70, 4100]


def test_a_token_survives_the_most_extreme_controls():
    logits = torch.tensor([-INF, 1.0, 30.0, 29.0, -INF])
    last = 1 - 2**-24
    controls = [
        [1e-5, 0, 1, 0, last],
        [2, 2**31, 1e-9, 0, last],
        [2, 0, 1, 1, 0],
        [1, 0, 1, 0, last],
    ]
    assert draw(KERNELS, logits, controls) == [2, 2, 2, 3]


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_impossible_row_gets_no_token_and_spares_the_others(temperature):
    logits = torch.tensor([[0, NAN, 1], [0, INF, 1], [-INF] * 3, [-INF, 5, -INF]])
    assert draw(KERNELS, logits, [[temperature, 2, 0.5, 0, 0.5]] * 4) == [3, 3, 3, 1]


def test_log_sum_exp_survives_large_logits_and_passes_nan_on():
    logits = torch.randn(3, 4500, device=DEVICE) + 500
    logits[1, 7], logits[2, 4400] = -INF, NAN
    out = logits.new_empty(3)
    KERNELS.log_sum_exp(out, logits)
    torch.testing.assert_close(out, logits.logsumexp(1), equal_nan=True)


@pytest.mark.parametrize("nudge", [-1e-4, 1e-4])
def test_the_guards_draws_do_not_hang_on_rounding(nudge, monkeypatch):
    """Or a GPU whose exponential differs in its last bit could be refused."""
    (tokens,) = guard.sampling_case(ReferenceKernels())
    nudged = [
        [t, k, p * (1 + nudge), m * (1 + nudge), u + nudge]
        for t, k, p, m, u in guard.SAMPLING_CONTROLS
    ]
    monkeypatch.setattr(
        guard, "SAMPLING_CONTROLS", [[t, k, min(p, 1), m, u] for t, k, p, m, u in nudged]
    )
    assert torch.equal(guard.sampling_case(ReferenceKernels())[0], tokens)
