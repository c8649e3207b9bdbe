"""Each kernel against the reference. `guard.random_step` shuffles blocks, with NaN in the gaps."""

import dataclasses
from functools import partial

import pytest
import torch

from tests.support.gpu import DEVICE, DTYPES
from tests.support.kernels import nan_experts_case
from warmkv.kernels.checks import planned, random_weight
from warmkv.kernels.cuda import attention_plan, guard, matmul
from warmkv.kernels.cuda.backend import CudaKernels
from warmkv.kernels.cuda.guard import Shapes
from warmkv.kernels.interface import Activation, Heads, KVBlocks, Rotation, Routing
from warmkv.kernels.reference import ReferenceKernels
from warmkv.kernels.weights import WeightFormat

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)

SHAPES = {
    "head 128": Shapes(1024, Heads(4, 2, 128), 16, qk_norm=True),
    "head 64, groups of 7": Shapes(896, Heads(7, 1, 64), 256),
    "head 12, no groups": Shapes(72, Heads(2, 2, 12), 4, qk_norm=True),
    "head 256, with every option": Shapes(
        96,
        Heads(4, 4, 256),
        16,
        qk_norm=True,
        rotated=96,
        soft_caps=True,
        sinks=True,
        branch_norms=True,
    ),
}
FORMATS = {
    "dense": WeightFormat(16, 0, None, has_bias=False),
    "dense with bias": WeightFormat(16, 0, None, has_bias=True),
    "4 bits in 128s": WeightFormat(4, 128, torch.float16, has_bias=True),
    "4 bits in 32s": WeightFormat(4, 32, torch.float16, has_bias=False),
    "8 bits in 96s": WeightFormat(8, 96, torch.bfloat16, has_bias=False),
    "e4m3": WeightFormat(8, 128, torch.float32, has_bias=False, encoding="e4m3"),
    "e2m1": WeightFormat(4, 32, torch.bfloat16, has_bias=True, encoding="e2m1"),
}
each_shape = pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


def assert_agrees(case, dtype, *arguments, **options):
    got = case(CudaKernels(DEVICE, dtype, **options), *arguments)
    for ours, wanted in zip(got, case(ReferenceKernels(dtype=dtype), *arguments), strict=True):
        assert guard.agrees(ours.cpu(), wanted, dtype)


@each_shape
def test_residual_and_norm(shapes, dtype):
    assert_agrees(guard.norm_case, dtype, shapes)


@each_shape
def test_rotation_writes_its_own_slots_and_no_others(shapes, dtype):
    assert_agrees(guard.rotation_case, dtype, shapes, [(254, 258), (0, 1), (15, 17)])


@each_shape
@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(
    "spans",
    [[(400, 401), (0, 1), (191, 193)], [(130, 131), (60, 135), (0, 3), (63, 64)]],
    ids=["cut", "mixed"],
)
def test_attention_on_ragged_batches(spans, window, shapes, dtype):
    assert_agrees(guard.attention_case, dtype, shapes, spans, window)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("sharers", [2, 20], ids=["narrow", "wide"])
def test_attention_to_a_shared_prefix(sharers, window, dtype):
    shapes = Shapes(0, Heads(7, 1, 16), 16, sinks=True)
    spans = [(400, 401), (3, 9), *((n, n + 1) for n in range(319, 319 + sharers))]
    assert_agrees(guard.attention_case, dtype, shapes, spans, window, 304)


def test_a_short_turn_on_a_long_prefix(dtype):
    assert_agrees(guard.attention_case, dtype, Shapes(0, Heads(4, 1, 16), 16), [(2100, 2140)])


def test_attention_with_fewer_programs_than_tasks_and_merges(dtype, monkeypatch):
    shapes, kernels = Shapes(0, Heads(2, 1, 16), 16), CudaKernels(DEVICE, dtype)
    spans = [(500, 503), (300, 301)]
    qkv, blocks, batch = guard.random_step(kernels, shapes, spans)
    batch, out = planned(kernels, shapes, batch), qkv.new_zeros(4, 32)
    (wanted,) = guard.attention_case(kernels, shapes, spans)
    monkeypatch.setattr(attention_plan, "WANTED_PROGRAMS", 1)
    monkeypatch.setattr("warmkv.kernels.cuda.attention.MOST_MERGING_TOKENS", 3)
    kernels.attend(out, qkv, shapes.heads, blocks, batch, None, shapes.scoring(kernels))
    assert torch.equal(out, wanted)


def test_attention_with_a_group_wider_than_its_tile(dtype):
    assert_agrees(guard.attention_case, dtype, Shapes(0, Heads(20, 1, 16), 16), [(70, 72)])


@pytest.mark.parametrize("window", [None, 1, 100])
def test_exact_attention_gives_a_token_the_same_bits_in_any_step(window, dtype):
    shapes, kernels = SHAPES["head 64, groups of 7"], CudaKernels(DEVICE, dtype, exact=True)
    spans = [(372, 393), (9, 10)]  # across the edge of a split, at 384
    assert_agrees(guard.attention_case, dtype, shapes, spans, window, exact=True)
    (whole,) = guard.attention_case(kernels, shapes, spans, window, divides=False)
    qkv, blocks, batch = guard.random_step(kernels, shapes, spans)
    for start, stop in [(0, 1), (11, 12), (10, 14), (7, 17)]:
        part = dataclasses.replace(
            batch,
            positions=batch.positions[start:stop],
            query_starts=batch.query_starts.new_tensor([0, stop - start]),
            block_table=batch.block_table[:1],
            longest_query=stop - start,
        )
        out = torch.empty_like(whole[start:stop])
        kernels.attend(
            out,
            qkv[start:stop].clone(),
            shapes.heads,
            blocks,
            planned(kernels, shapes, part),
            window,
            shapes.scoring(kernels),
        )
        assert torch.equal(out, whole[start:stop])


@pytest.mark.parametrize("window", [None, 100])
def test_exact_attention_gives_the_same_bits_when_a_prefix_is_read_once(window, dtype):
    shapes, kernels = Shapes(0, Heads(7, 1, 16), 16), CudaKernels(DEVICE, dtype, exact=True)
    spans = [(700, 701), *((n, n + 1) for n in range(416, 421))]
    shared, apart = (
        guard.attention_case(kernels, shapes, spans, window, 416, divides=divides)[0]
        for divides in (True, False)
    )
    assert torch.equal(shared, apart)


def test_blocks_beyond_two_to_the_31_elements(dtype):
    """Only the blocks that are used take memory on a CPU."""
    shapes, kernels = SHAPES["head 128"], CudaKernels(DEVICE, dtype)
    qkv, near, batch = guard.random_step(kernels, shapes, [(30, 33)])
    batch = planned(kernels, shapes, batch)
    skipped = 2**31 // near.keys[0].numel()
    pool = near.keys.new_empty(skipped + 2 * len(near.keys), *near.keys.shape[1:])
    pool[skipped:] = torch.cat([near.keys, near.values])
    far = KVBlocks(pool, pool[len(near.keys) :], near.block_size)
    moved = dataclasses.replace(batch, block_table=batch.block_table + skipped)
    rotation = Rotation(torch.rand(33, 128, device=DEVICE))
    outputs = []
    for blocks, step in ((near, batch), (far, moved)):
        rotated, out = qkv.clone(), qkv.new_empty(3, 4 * 128)
        kernels.rotate_and_store(rotated, shapes.heads, rotation, blocks, step)
        kernels.attend(out, rotated, shapes.heads, blocks, step, None)
        outputs.append(out)
    assert torch.equal(*outputs)


@each_format
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 70, 301), (33, 64, 256), (130, 9, 72)]
)
def test_matmuls_in_every_tile_shape(tokens, outputs, inputs, form, dtype):
    assert_agrees(guard.matmul_case, dtype, form, tokens, outputs, inputs)


@pytest.mark.parametrize("form", ["dense with bias", "4 bits in 32s"])
@pytest.mark.parametrize("index", [1, 2])
def test_the_shapes_that_the_tuner_may_choose(index, form, dtype):
    kernels = CudaKernels(DEVICE, dtype)
    for tokens in (1, 33, 130):
        arguments = FORMATS[form], tokens, 70, 301
        with kernels.tuner.trying(index):
            got, _ = guard.matmul_case(kernels, *arguments)
        wanted, _ = guard.matmul_case(ReferenceKernels(dtype=dtype), *arguments)
        assert guard.agrees(got.cpu(), wanted, dtype)


@each_format
def test_a_long_sum_in_parts(form, dtype):
    assert_agrees(guard.matmul_case, dtype, form, 2, 9, 1100)


@pytest.mark.parametrize("inputs", [1100, 1536])
def test_an_exact_sum_has_the_same_parts_in_a_large_batch(inputs, dtype):
    kernels, form = CudaKernels(DEVICE, dtype, exact=True), FORMATS["dense with bias"]
    alone, among = (
        guard.matmul_case(kernels, form, tokens, 9, inputs)[1]
        for tokens in (1, matmul.MOST_SPLIT_TOKENS + 1)
    )
    assert torch.equal(alone[0], among[0])


@each_format
def test_exact_matmuls_give_a_token_the_same_bits_in_any_batch(form, dtype):
    kernels = CudaKernels(DEVICE, dtype, exact=True)
    linear = kernels.linear(random_weight(form, 70, 130, dtype))
    x = torch.randn(70, 130, device=DEVICE).to(dtype)
    among, alone = x.new_empty(70, 70), x.new_empty(1, 70)
    linear.multiply(among, x)
    for row in (37, 69):
        linear.multiply(alone, x[row : row + 1].clone())
        assert torch.equal(alone[0], among[row])


def test_matmuls_cover_more_than_one_band_of_tokens(dtype):
    assert_agrees(guard.matmul_case, dtype, FORMATS["dense"], 9 * 64 + 1, 70, 32, exact=True)


@each_format
def test_embedding_and_gate(form, dtype):
    assert_agrees(guard.lookup_case, dtype, form, 601)
    assert_agrees(guard.gate_case, dtype, form, 13)


def test_gate_wider_than_one_program(dtype):
    assert_agrees(guard.gate_case, dtype, FORMATS["dense"], 1100)


@pytest.mark.parametrize(("name", "row_bytes"), [("4 bits in 128s", 128), ("8 bits in 96s", 256)])
def test_quantized_weights_stay_packed(name, row_bytes, dtype):
    linear = CudaKernels(DEVICE, dtype).linear(random_weight(FORMATS[name], 8, 256, dtype))
    assert linear.matrix.data.nbytes == 8 * row_bytes


def test_inputs_in_another_order(dtype):
    form = FORMATS["4 bits in 32s"]._replace(is_reordered=True)
    assert_agrees(guard.matmul_case, dtype, form, 3, 70, 96)


@pytest.mark.parametrize("activation", Activation)
def test_each_activation(activation, dtype):
    assert_agrees(guard.gate_case, dtype, FORMATS["dense"], 40, activation)


def test_soft_cap(dtype):
    assert_agrees(guard.soft_cap_case, dtype)


@each_shape
def test_an_8_bit_cache(shapes, dtype):
    case = partial(guard.cache_case, kv_dtype=torch.int8, context=40, steps=(1, 40), is_8_bit=True)
    assert_agrees(lambda kernels: case(kernels, shapes), dtype)


@pytest.mark.parametrize("form", ["dense with bias", "4 bits in 32s", "e2m1"])
@pytest.mark.parametrize(("tokens", "routing"), [(1, Routing(3)), (37, Routing(1, False))])
def test_experts(form, tokens, routing, dtype):
    shapes = dataclasses.replace(SHAPES["head 128"], routing=routing)
    assert_agrees(guard.experts_case, dtype, FORMATS[form], shapes, tokens, 64, 32)


def test_exact_experts_give_a_token_the_same_bits_in_any_batch(dtype):
    kernels = CudaKernels(DEVICE, dtype, exact=True)
    alone, among = (
        guard.experts_case(kernels, FORMATS["dense"], SHAPES["head 128"], tokens, 64, 32)[0]
        for tokens in (1, 140)
    )
    assert torch.equal(alone[0], among[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_only_chosen_experts_are_read_and_nan_stays_in_its_token(dtype):
    out = nan_experts_case(CudaKernels(DEVICE, dtype))
    assert out.isnan().any(dim=1).tolist() == [False, True, False]
