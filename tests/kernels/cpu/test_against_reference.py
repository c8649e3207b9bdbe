"""Every CPU kernel against plain torch, at sizes that are no multiple of any tile."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from tests.support.kernels import attend_in_steps, blocks_of_nan, filled, needs_integers
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.integer.blocks import INT16_PAIRS
from warmkv.kernels.interface import Batch, Heads, Norm, Rotation
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import Quantized

CPU, REFERENCE = CpuKernels(threads=3), ReferenceKernels()
FORMATS = ["bfloat16", "float16", "float32", "int8", "int4"]
KV_DTYPES = [torch.float32, torch.float16, pytest.param(INT16_PAIRS, marks=needs_integers)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random_weight(form, outputs, inputs):
    if "float" in form:
        return (torch.randn(outputs, inputs) / inputs**0.5).to(getattr(torch, form))
    bits, groups = int(form[3:]), -(-inputs // 64)
    codes, zeros = (
        torch.randint(2**bits, (outputs, width), dtype=torch.uint8) for width in (inputs, groups)
    )
    scales = (torch.rand(outputs, groups) / 2**bits).half()
    return Quantized(codes, scales, zeros, bits, group_size=64)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (75, 150), (64, 128), (2100, 37), (9, 2500)]
)
def test_linear_agrees_and_no_row_depends_on_the_others(form, outputs, inputs):
    weight, bias, x = (
        random_weight(form, outputs, inputs),
        torch.randn(outputs),
        torch.randn(131, inputs),
    )
    linear = CPU.linear(weight, bias)
    together = filled(linear.multiply, 131, outputs, x)
    expected = filled(REFERENCE.linear(weight, bias).multiply, 131, outputs, x)
    assert_close(together, expected, rtol=1e-4, atol=1e-4)
    for rows in range(1, 15):
        assert torch.equal(filled(linear.multiply, rows, outputs, x[-rows:]), together[-rows:])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("outputs", [5, 48, 77])
def test_gated_linear_agrees_even_where_exp_would_overflow(form, outputs):
    weight, bias = random_weight(form, 2 * outputs, 70), torch.randn(2 * outputs)
    bias[:2] = torch.tensor([-500, 500])
    x = torch.randn(15, 70)
    actual, expected = (
        filled(kernels.gated_linear(weight, bias).multiply, 15, outputs, x)
        for kernels in (CPU, REFERENCE)
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("form", FORMATS)
def test_lookup_returns_the_weights_exactly(form):
    weight, token_ids = random_weight(form, 75, 150), torch.randperm(75, dtype=torch.int32)
    actual, expected = (
        filled(kernels.linear(weight).lookup, 75, 150, token_ids) for kernels in (CPU, REFERENCE)
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("width", [1, 16, 77, 576])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm_agrees_when_it_overwrites_its_input(width, adds):
    norm, start = Norm(torch.randn(width), 1e-5), torch.randn(2, 9, width)
    actual, expected = start.clone(), start.clone()
    for kernels, (x, residual) in ((CPU, actual), (REFERENCE, expected)):
        kernels.add_norm(x, residual, x if adds else None, norm)
    assert_close(actual, expected)


@pytest.mark.parametrize("dtype", KV_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "window", "has_norms"),
    [
        (Heads(9, 3, 64), None, False),
        (Heads(2, 2, 6), 5, False),
        (Heads(7, 1, 80), 300, True),
        (Heads(50, 1, 10), None, False),
        (Heads(2, 1, 256), 1, True),
    ],
    ids=["plain", "plain-window", "normed-window", "plain-wide-group", "normed-wide-head"],
)
def test_attention_agrees_whatever_the_chunks_blocks_and_threads(heads, window, has_norms, dtype):
    width = (heads.query + 2 * heads.kv) * heads.size
    sequences = [torch.randn(length, width) for length in (600, 1, 37, 257)]
    angles = 7 * torch.rand(600, heads.size // 2)
    norms = [Norm(torch.rand(heads.size) + 0.5, 1e-6) for _ in range(2 * has_norms)]
    rotation = Rotation(torch.cat([angles.cos(), angles.sin()], dim=1), *norms)

    def run(kernels, steps, block_size, dtype=dtype):
        return attend_in_steps(
            kernels, sequences, steps, heads, rotation, block_size, dtype, window
        )

    whole = run(CPU, [600], 16)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-3
    expected = run(REFERENCE, [600], 16, dtype if dtype.is_floating_point else torch.float32)
    assert_close(whole, expected, rtol=0, atol=tolerance)
    for threads, steps, block_size in [
        (1, [1], 8),
        (2, [7, 1, 130], 1),
        (5, [255, 2, 61], 512),
        (16, [290, 1, 1, 2], 2),
    ]:
        assert torch.equal(run(CpuKernels(threads), steps, block_size), whole)


@pytest.mark.parametrize("dtype", KV_DTYPES[1:], ids=str)
@pytest.mark.parametrize("window", [None, 300])
def test_sequences_that_share_blocks_get_what_each_would_alone(window, dtype):
    heads, positions = Heads(9, 3, 64), torch.tensor([700, 530, 255, 254, 600, 511, 640] * 3).int()
    table = torch.randperm(21 * 44, dtype=torch.int32).view(21, 44)
    table[:18, :33] = table[0, :33].clone()
    table[4, 20] = table[20, 0]  # equal before and after one block
    blocks, slots = blocks_of_nan(CPU, heads, 21 * 44, 16, dtype), torch.arange(21 * 44 * 16).int()
    every_block = Batch(slots, slots % 16, slots // 16, slots, slots[: 21 * 44, None], 16)
    rotation = Rotation(torch.rand(16, 64))
    CPU.rotate_and_store(torch.randn(len(slots), 15 * 64), heads, rotation, blocks, every_block)
    qkv = torch.randn(21, 15 * 64)

    def attend(rows):
        ids = torch.arange(len(qkv[rows]) + 1).int()
        batch = Batch(ids[:-1], positions[rows], ids[:-1], ids, table[rows], longest_query=1)
        return filled(CPU.attend, len(ids) - 1, 9 * 64, qkv[rows], heads, blocks, batch, window)

    alone = torch.cat([attend(slice(row, row + 1)) for row in range(21)])
    assert torch.equal(attend(slice(None)), alone)


def test_float16_values_round_as_torch_does_and_saturate():
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().sort().values
    finite = every_half[every_half.isfinite()]
    midpoints = (finite[1:] + finite[:-1]) / 2
    extremes = torch.tensor([1e9, -1e9, torch.inf, torch.nan, 1e-12])
    values = torch.cat([finite, midpoints, midpoints * 1.0001, extremes])
    values = torch.nn.functional.pad(values, (0, -len(values) % 256)).view(-1, 256)
    # With one key in the window, attention returns the stored value itself.
    sequences = list(torch.cat([torch.zeros(len(values), 512), values], dim=1).split(1))
    rotation = Rotation(torch.ones(1, 256))
    stored = attend_in_steps(CPU, sequences, [1], Heads(1, 1, 256), rotation, 1, torch.float16, 1)
    expected = values.clamp(-65504, 65504).half().float()
    assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)


def sampled(kernels, logits, controls):
    tokens = torch.empty(len(logits), dtype=torch.int32)
    kernels.sample(tokens, logits, controls)
    return tokens.tolist()


@pytest.mark.parametrize("vocab_size", [1, 33, 1001])
def test_sampling_draws_the_same_tokens_as_sorting_would(vocab_size):
    grid = itertools.product(
        [0, 1e-4, 0.7, 2], [0, 1, 7, 5000], [1, 0.8, 1e-9, 0], [0, 0.1, 1], [0, 0.31, 0.87]
    )
    controls = torch.tensor(list(grid), dtype=torch.float32)
    logits = (4 * torch.randn(len(controls), vocab_size)).round(decimals=1)  # with ties
    logits[:, 1::5] = -torch.inf
    controls[:, -1] += 0.01 * torch.rand(len(controls))
    assert sampled(CPU, logits, controls) == sampled(REFERENCE, logits, controls)


@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_the_ends_of_the_random_range_never_draw_a_masked_token(uniform):
    logits = torch.randn(200, 77)
    logits[:, :35] = logits[:, 40:] = -torch.inf
    controls = torch.tensor([[1, 0, 1, 0, uniform]] * 200, dtype=torch.float32)
    assert set(sampled(CPU, logits, controls)) == {39 if uniform else 35}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_unusable_logits_give_no_token_and_spare_other_rows(temperature):
    logits = torch.zeros(4, 77)
    logits[0, 76], logits[1, 3], logits[2], logits[3, 9] = torch.nan, torch.inf, -torch.inf, 99
    controls = torch.tensor([[temperature, 0, 1, 0, 0.5]] * 4)
    assert sampled(CPU, logits, controls) == [77, 77, 77, 9]


@pytest.mark.parametrize("vocab_size", [1, 77, 49152])
def test_log_sum_exp_agrees(vocab_size):
    logits, actual = 10 * torch.randn(5, vocab_size), torch.empty(5)
    CPU.log_sum_exp(actual, logits)
    assert_close(actual, logits.logsumexp(dim=1))


def test_a_recording_runs_only_when_replayed_and_reads_current_inputs():
    weight, x = torch.randn(40, 40), torch.zeros(3, 40)
    middle, out = torch.zeros(3, 40), torch.ones(3, 40)
    linear = CPU.linear(weight)
    replay = CPU.record(lambda: (linear.multiply(middle, x), linear.multiply(out, middle)))
    assert out.eq(1).all()
    for _ in range(50):
        x.normal_()
        replay()
        assert_close(out, x @ weight.T @ weight.T, rtol=1e-4, atol=1e-3)
