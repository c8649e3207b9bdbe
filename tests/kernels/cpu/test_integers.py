"""The integer kernels: their error, their exactness, and input that would overflow or hide NaN."""

from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from tests.support.emulation import int8_dot_products
from tests.support.kernels import attend_in_steps, filled, needs_integers
from warmkv.kernels.checks import random_weight
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.integer.blocks import INT16_PAIRS
from warmkv.kernels.cpu.integer.dot import add_dots, as_floats, load_words, no_dots
from warmkv.kernels.cpu.program import Kernel, Program
from warmkv.kernels.cpu.storage import store
from warmkv.kernels.cpu.target import LANES
from warmkv.kernels.cpu.vector import splat
from warmkv.kernels.cpu.workers import Workers
from warmkv.kernels.interface import Heads, Rotation
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import WeightFormat

pytestmark = needs_integers

CPU, REFERENCE = CpuKernels(3, Arithmetic.INT8), ReferenceKernels()
# Each with the error that a product may have, relative to its size.
FORMATS = {
    "dense": (WeightFormat(16, 0, None, True), 6e-4),
    "4 bits in 128s": (WeightFormat(4, 128, torch.float16, True), 2e-4),
    "4 bits in 96s": (WeightFormat(4, 96, torch.float16, True), 2e-4),
    "8 bits in 64s": (WeightFormat(8, 64, torch.float16, True), 2e-4),
    "8 bits in rows": (WeightFormat(8, 2528, torch.float16, True), 2e-4),
    "e4m3": (WeightFormat(8, 128, torch.float32, True, encoding="e4m3"), 6e-4),
    "e2m1": (WeightFormat(4, 32, torch.bfloat16, True, encoding="e2m1"), 2e-4),
    "w8a8": (WeightFormat(8, 128, torch.float16, True, allows_int8_inputs=True), 8e-3),
}
each_format = pytest.mark.parametrize(("form", "tolerance"), FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True)
def _seeded_and_with_int8():
    torch.manual_seed(0)
    with int8_dot_products():
        yield


def error(actual, expected):
    return ((actual - expected).double().norm() / expected.double().norm()).item()


def products(weight, x, bias=None):
    outputs = weight.shape[0]
    return [filled(it.linear(weight, bias).multiply, len(x), outputs, x) for it in (CPU, REFERENCE)]


@each_format
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (75, 150), (2100, 37), (9, 2500)])
def test_linear_agrees_and_no_row_depends_on_the_others(form, tolerance, outputs, inputs):
    weight, bias = random_weight(form, outputs, inputs, torch.bfloat16), torch.randn(outputs) / 9
    x = torch.randn(211, inputs) * torch.logspace(-1, 1, 211)[:, None]
    together, expected = products(weight, x, bias)
    assert error(together, expected) < tolerance
    for threads in (1, 9):
        linear = CpuKernels(threads, Arithmetic.INT8).linear(weight, bias)
        for rows in [*range(1, 15), 97]:
            assert torch.equal(filled(linear.multiply, rows, outputs, x[-rows:]), together[-rows:])


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8], ids=str)
def test_the_dot_products_are_exact_and_so_the_same_with_any_instruction(dtype):
    """KV moves between CPUs with and without VNNI on the strength of this."""
    terms, out = 4 // dtype.itemsize, torch.empty(LANES)
    limits = (-1400, 1400) if dtype == torch.int16 else (0, 256)  # floats hold these sums exactly
    columns = torch.randint(*limits, (LANES, terms))
    row = torch.randint(*limits, (terms,)).to(dtype)
    call = _one_dot.call(OneDot(out, row, columns.to(dtype)), 1)
    Workers(1).run(Program([call]))
    assert torch.equal(out, (columns @ row.long()).float())


class OneDot(NamedTuple):
    out: torch.Tensor
    row: torch.Tensor
    columns: torch.Tensor


@Kernel
def _one_dot(arguments, task, previous_task, scratch):
    a = arguments[0]
    dots = add_dots(no_dots((splat(0.0),)), a.row, 0, load_words(a.columns))
    store(a.out, as_floats(dots)[0])


def test_activations_have_8_bits_only_where_both_matrix_and_arithmetic_allow_it():
    form, x = FORMATS["w8a8"][0], torch.randn(9, 256)
    weight = random_weight(form, 64, 256, None)
    actual, expected = products(weight, x)
    assert error(actual, expected) > 2e-3
    wider = filled(CpuKernels(1, Arithmetic.INT16).linear(weight).multiply, 9, 64, x)
    assert error(wider, expected) < 2e-4


@each_format
@pytest.mark.parametrize("outputs", [5, 77])
def test_gated_linear_agrees(form, tolerance, outputs):
    weight, bias = random_weight(form, 2 * outputs, 70, torch.float32), torch.randn(2 * outputs)
    x = torch.randn(15, 70)
    actual, expected = (
        filled(kernels.gated_linear(weight, bias).multiply, 15, outputs, x)
        for kernels in (CPU, REFERENCE)
    )
    assert error(actual, expected) < 2 * tolerance


@each_format
def test_lookup_gives_published_codes_exactly_and_dense_weights_to_12_bits(form, tolerance):
    weight, token_ids = random_weight(form, 75, 300, torch.float16), torch.randperm(75).int()
    if not form.scale_dtype:
        weight[:, 200] /= 64
    actual, expected = (
        filled(kernels.linear(weight).lookup, 75, 300, token_ids) for kernels in (CPU, REFERENCE)
    )
    step = expected.abs().max().item() / (1024 if form.encoding == "e4m3" else 2047)
    is_rounded = not form.scale_dtype or form.encoding == "e4m3"  # only its smallest weights
    assert_close(actual, expected, rtol=0, atol=step if is_rounded else 0)
    assert error(actual[:, 200], expected[:, 200]) < 1e-3


@pytest.mark.parametrize("name", ["dense", "8 bits in rows", "w8a8"])
@pytest.mark.parametrize("magnitude", [1e-9, 1, 1e12])
def test_no_sum_overflows_when_every_term_is_as_large_as_it_can_be(name, magnitude):
    form, tolerance = FORMATS[name]
    weight = torch.ones(2, 2500) * torch.tensor([[1.0], [-1.0]])
    if form.scale_dtype:
        weight = random_weight(form, 2, 2500, None)
        weight.codes.fill_(255)
        weight.zeros.zero_()
    x = magnitude * torch.stack([torch.ones(2500), -torch.ones(2500), torch.eye(2500)[7]])
    assert_close(*products(weight, x), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("activations", "weights"),
    [(1e3, 1), (1e3, 0.03), (1e3, 1e-3), (1e3, 0), (1e-3, 1e3), (1e5, 1e-5)],
)
@pytest.mark.parametrize("inputs", [576, 4096])
def test_inputs_far_from_their_neighbours_cost_under_half_of_what_bfloat16_would(
    activations, weights, inputs
):
    weight, x = torch.randn(256, inputs).bfloat16(), torch.randn(16, inputs)
    x[:, [5, 140, 533]] *= activations
    weight[:, [5, 140, 533]] *= weights
    actual, expected = products(weight, x)
    assert error(actual, expected) < error(x.bfloat16() @ weight.T, expected) / 2


def test_an_input_with_one_weight_costs_that_weight_s_output_no_precision():
    weight, x = torch.randn(2048, 128), torch.randn(64, 128)
    weight[:, 9] = 0
    weight[700, 9] = 1
    actual, expected = products(weight, x)
    assert error(actual[:, 700], expected[:, 700]) < 1e-3


@pytest.mark.parametrize("name", ["dense", "w8a8"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_spares_the_others(name, poison):
    weight, x = random_weight(FORMATS[name][0], 40, 200, torch.float32), torch.randn(7, 200)
    x[3] = 0
    clean, _ = products(weight, x)
    x[1, 150] = poison
    spoilt, _ = products(weight, x)
    assert not spoilt[1].isfinite().any()
    assert not spoilt[3].any()
    assert torch.equal(spoilt[2:], clean[2:])


def test_a_weight_of_nan_spoils_its_own_output_and_a_row_of_zeros_gives_zero():
    weight = torch.randn(40, 200)
    weight[5, 9], weight[6] = torch.nan, 0
    actual, _ = products(weight, torch.randn(3, 200))
    assert actual.isnan().any(dim=0).nonzero().tolist() == [[5]]
    assert not actual[:, 6].any()


def attention(qkv, kernels=CPU, dtype=INT16_PAIRS):
    size = qkv.shape[1] // 3
    still = Rotation(
        torch.cat([torch.ones(len(qkv), size // 2), torch.zeros(len(qkv), size // 2)], 1)
    )
    return attend_in_steps(kernels, [qkv], [len(qkv)], Heads(1, 1, size), still, 16, dtype, None)


@pytest.mark.parametrize("value", [-3e6, 0, 1e-6])
def test_no_sum_overflows_when_all_keys_weigh_the_same_and_all_values_are_equal(value):
    qkv = torch.cat([torch.ones(600, 512), torch.full((600, 256), float(value))], dim=1)
    assert_close(attention(qkv), qkv[:, 512:], rtol=4e-4, atol=0)


def test_a_sink_and_keys_with_outliers_cost_less_than_bfloat16_would():
    qkv = torch.randn(600, 3, 64)
    qkv[:, 0, 3], qkv[:, 1, 3] = 0.5, qkv[:, 1, 3] + 1000  # as in a model with biased keys
    qkv[0, 1, 3] += 130  # the first key takes most of the weight, and has a small value
    qkv[0, 2] /= 30
    qkv = qkv.flatten(1)
    expected, rounded = (
        attention(it, REFERENCE, torch.float32) for it in (qkv, qkv.bfloat16().float())
    )
    assert error(attention(qkv), expected) < error(rounded, expected) / 2


@pytest.mark.parametrize("part", ["key", "value"])
def test_nan_reaches_the_tokens_that_see_it_and_no_earlier_one(part):
    qkv = torch.randn(300, 3 * 64)
    clean = attention(qkv)
    qkv[101, 70 if part == "key" else 140] = torch.nan
    spoilt = attention(qkv)
    assert torch.equal(spoilt[:101], clean[:101])
    assert spoilt[101:].isnan().all()
