"""An engine chooses its arithmetic, checks it, and says which it has."""

import logging

import pytest
import torch

from tests.support.emulation import int8_dot_products
from tests.support.engines import build_engine, make_request, run_requests
from tests.support.kernels import needs_integers
from tests.support.models import TINY_AWQ, save_tiny_model
from warmkv.engine.errors import StartupError
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.integer import attention, linear, packing
from warmkv.kernels.cpu.integer.blocks import INT16_PAIRS

pytestmark = needs_integers


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, dtype=torch.bfloat16)
    return folder


def choice(engine):
    return engine.runner.decoder.kernels.arithmetic, engine.runner.cache.format.dtype


def answer(engine):
    [updates] = run_requests(engine, [make_request(range(40), max_tokens=4, logprobs=1)])
    return [(update.token, update.logprobs) for update in updates]


@pytest.mark.parametrize(
    ("settings", "arithmetic", "kv_dtype"),
    [
        ({}, Arithmetic.INT16, INT16_PAIRS),
        ({"quantization": "int8"}, Arithmetic.INT16, INT16_PAIRS),
        ({"quantization": "w8a8"}, Arithmetic.INT8, INT16_PAIRS),
        ({"quantization": "w8a8", "compute_dtype": "int16"}, Arithmetic.INT16, INT16_PAIRS),
        ({"kv_cache_dtype": "float16"}, Arithmetic.INT16, torch.float16),
        ({"compute_dtype": "float32"}, Arithmetic.FLOAT32, torch.float16),
    ],
)
def test_settings_decide_the_arithmetic_and_the_log_names_it(
    model, caplog, settings, arithmetic, kv_dtype
):
    with int8_dot_products(), caplog.at_level(logging.INFO):
        assert choice(build_engine(model, **settings)) == (arithmetic, kv_dtype)
    assert f"Computing in {arithmetic.value}, with AVX" in caplog.text


def test_w8a8_does_not_claim_8_bit_arithmetic_for_a_packed_checkpoint():
    with int8_dot_products():
        assert choice(build_engine(TINY_AWQ, quantization="w8a8"))[0] is Arithmetic.INT16


def test_the_check_rounds_weights_from_the_checkpoint_s_own_dtype(model, monkeypatch):
    def round_weights(rounding, right=packing.round_weights):
        is_chosen = rounding.weight.dtype == torch.bfloat16
        return right(rounding._replace(weight=-rounding.weight) if is_chosen else rounding)

    monkeypatch.setattr(packing, "round_weights", round_weights)
    with pytest.raises(StartupError, match="dense matmul kernel disagrees"):
        build_engine(model, compute_dtype="int16")


def test_without_vnni_w8a8_keeps_16_bit_activations(model, monkeypatch):
    monkeypatch.setattr("warmkv.kernels.cpu.arithmetic.HAS_VNNI", False)
    assert choice(build_engine(model, quantization="w8a8"))[0] is Arithmetic.INT16


def test_a_cpu_without_integer_dot_products_computes_in_float32_or_says_why_not(model, monkeypatch):
    monkeypatch.setattr("warmkv.kernels.cpu.arithmetic.HAS_INTEGER_DOT", False)
    assert choice(build_engine(model, quantization="w8a8")) == (Arithmetic.FLOAT32, torch.float16)
    with pytest.raises(StartupError, match=r"'compute_dtype' is int16, which needs .* AVX2"):
        build_engine(model, compute_dtype="int16")


def slightly_wrong(multiply):
    """Leaves out one input of about 600, as a mistake in a layout would."""
    return lambda *arguments: multiply(
        *arguments[:-1], arguments[-1].index_fill(1, torch.tensor([9]), 0)
    )


def short_sighted(attend):
    return lambda work, *rest: attend(work._replace(window=290), *rest)


@pytest.mark.parametrize(
    ("module", "function", "spoil", "name"),
    [
        (linear, "multiply", slightly_wrong, "dense matmul"),
        (attention, "attend", short_sighted, "attention"),
    ],
    ids=["linear", "attention"],
)
def test_a_wrong_integer_kernel_is_never_used(
    model, monkeypatch, caplog, module, function, spoil, name
):
    monkeypatch.setattr(module, function, spoil(getattr(module, function)))
    assert answer(build_engine(model)) == answer(build_engine(model, compute_dtype="float32"))
    assert f"The {name} kernel disagrees with the reference. Computing in float32" in caplog.text
    with pytest.raises(StartupError, match=f"failed its start-up check. The {name} kernel"):
        build_engine(model, compute_dtype="int16")


@pytest.mark.parametrize(("quantization", "bits"), [(None, 4), ("w8a8", 8)])
def test_the_check_covers_the_formats_that_the_model_has(
    model, monkeypatch, caplog, quantization, bits
):
    right, wrong = linear.multiply, slightly_wrong(linear.multiply)

    def multiply(weights, *rest):
        is_chosen = weights.activations.dtype == torch.int8 or weights.values.dtype == torch.bits4x2
        return (wrong if is_chosen else right)(weights, *rest)

    monkeypatch.setattr(linear, "multiply", multiply)
    with int8_dot_products():
        engine = build_engine(model if quantization else TINY_AWQ, quantization=quantization)
    assert choice(engine)[0] is Arithmetic.FLOAT32
    assert f"The {bits}-bit matmul kernel disagrees" in caplog.text


def test_the_check_notices_a_kernel_that_is_right_but_not_exact(model, monkeypatch):
    def multiply(*arguments, right=linear.multiply):
        *rest, x = arguments
        return right(*rest, x * (1 + (len(x) > 1) * 2**-16))

    monkeypatch.setattr(linear, "multiply", multiply)
    with pytest.raises(StartupError, match="dense matmul kernel is not exact"):
        build_engine(model, compute_dtype="int16")
