"""Quantized checkpoints against their own libraries' results, and int8 on load."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import assert_clean, build_engine, make_request, run_requests
from tests.support.kernels import needs_integers
from tests.support.logits import load_decoder, logits_of, open_weights
from tests.support.models import MODEL_DATA, TINY_AWQ, edit_config, edit_tensors, save_tiny_model
from tests.support.pool_turnover import SCALED_DOWN, turn_pool_over
from warmkv.engine.models import tensor_files
from warmkv.engine.models.formats import int8
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.integer.blocks import INT16_PAIRS

PACKED = {"autoawq": 4, "w4a16": 4, "w4a16_asymmetric": 4, "w8a16_rows": 8, "gptq": 4, "gptq_8": 8}
PACKED |= {"fp8_tensor": 8, "fp8_channel": 8, "fp8_block": 8, "fp8_qwen": 8, "mxfp4": 4}


@pytest.mark.parametrize(("name", "bits"), PACKED.items())
def test_unpacked_weights_equal_the_librarys_bit_for_bit(name, bits):
    _, weights = open_weights(MODEL_DATA / name)
    expected = json.loads((MODEL_DATA / name / "expected.json").read_text())
    assert len(expected) >= 2
    for module, matrix in expected.items():
        if len(matrix["shape"]) == 2:
            outputs, inputs = matrix["shape"]
            parts = [weights.matrix({module: outputs}, inputs)]
            whole = parts[0].dequantize()
        else:
            experts, inputs, outputs = matrix["shape"]
            stacked = weights.stacked_experts(module, (experts, outputs, inputs), has_bias=False)
            parts = [weight for weight, _ in stacked]
            whole = torch.stack([part.dequantize().T for part in parts])
        assert {part.bits for part in parts} == {bits}
        assert (parts[0].input_order is not None) == (name == "gptq")
        digest = hashlib.sha256((whole + 0).contiguous().numpy().tobytes())  # no negative zeros
        assert digest.hexdigest() == matrix["sha256"], module


@pytest.mark.parametrize("name", PACKED)
def test_logits_agree_with_transformers_on_the_librarys_weights(name):
    expected = load_file(MODEL_DATA / name / "expected.safetensors")
    logits = logits_of(load_decoder(MODEL_DATA / name), expected["tokens"])
    assert (logits - expected["logits"]).abs().max() < 3e-4


@pytest.mark.parametrize(
    ("name", "options", "tensors"),
    [
        ("w4a16", {}, ["q_proj.weight_zero_point"]),
        ("fp8_tensor", {}, ["q_proj.act_scale", "k_proj.output_scale", "q_scale"]),
        ("gptq", {"dynamic": {"-:.*mlp.gate$": {}}}, []),
    ],
)
def test_what_an_exporter_adds_without_changing_the_weights_is_passed_over(
    tmp_path, name, options, tensors
):
    folder = shutil.copytree(MODEL_DATA / name, tmp_path / name)
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=written | options)
    added = {f"model.layers.0.self_attn.{it}": torch.zeros(1) for it in tensors}
    edit_tensors(folder, lambda stored: stored.update(added))
    expected = load_file(folder / "expected.safetensors")
    logits = logits_of(load_decoder(folder), expected["tokens"])
    assert (logits - expected["logits"]).abs().max() < 3e-4


def test_a_router_may_be_quantized_too(tmp_path):
    folder, router = (
        shutil.copytree(MODEL_DATA / "fp8_qwen", tmp_path / "it"),
        "model.layers.0.mlp.gate",
    )
    codes = (8 * load_file(folder / "model.safetensors")[f"{router}.weight"]).to(
        torch.float8_e4m3fn
    )

    def logits_with(tensors):
        edit_tensors(folder, lambda stored: stored.update(tensors))
        return logits_of(load_decoder(folder), torch.arange(40))

    dense = logits_with({f"{router}.weight": codes.float() / 8})
    scales = torch.full((1, 2), 1 / 8)
    packed = logits_with({f"{router}.weight": codes, f"{router}.weight_scale_inv": scales})
    assert (packed - dense).abs().max() < 3e-4


@needs_integers
@pytest.mark.parametrize("name", PACKED)
def test_logits_stay_close_in_integer_arithmetic(name):
    expected = load_file(MODEL_DATA / name / "expected.safetensors")
    decoder = load_decoder(MODEL_DATA / name, arithmetic=Arithmetic.INT16)
    logits = logits_of(decoder, expected["tokens"], INT16_PAIRS)
    assert (logits - expected["logits"]).norm() < 5e-3 * expected["logits"].norm()


def test_w8a8_has_a_scale_for_each_group_and_spares_the_head_s_input(llama):
    _, weights = open_weights(llama, quantization="w8a8")
    assert weights.matrix({"model.layers.0.mlp.down_proj": 72}, 100).allows_int8_inputs
    assert not weights.matrix({"lm_head": 301}, 72).allows_int8_inputs
    weight = torch.randn(9, 300) * torch.tensor([1e-3, 1, 1e3]).repeat_interleave(128)[:300]
    losses = int8.quantize(weight, int8.W8A8_GROUP).dequantize() - weight
    for loss, group in zip(losses.split(128, dim=1), weight.split(128, dim=1), strict=True):
        assert loss.abs().max() < group.abs().max() / 250


@pytest.mark.parametrize("magnitude", [0, 1e-7, 1e-3, 1, 1e4])
@pytest.mark.parametrize("inputs", [1, 72, 256, 600])
def test_int8_is_within_half_a_step_of_every_weight(magnitude, inputs):
    weight = magnitude * torch.randn(9, inputs, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = weight[0].abs(), -weight[1].abs()
    quantized = int8.quantize(weight)
    step = 2 * weight.abs().amax(dim=1, keepdim=True) / 255
    assert ((quantized.dequantize() - weight).abs() <= 0.501 * step + 2**-24).all()


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "mistral", "granitemoe"])
@torch.no_grad()
def test_an_int8_model_is_its_rounded_weights_in_every_matrix(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(tensor_files, "_SLICE_ELEMENTS", 1000)
    config = {"tie_word_embeddings": model_type == "qwen2", "intermediate_size": 300}
    reference = save_tiny_model(tmp_path, model_type, torch.bfloat16, **config)
    for name, parameter in reference.named_parameters():
        if parameter.ndim > 1 and "router" not in name:
            parameter.copy_(int8.quantize(parameter.flatten(0, -2)).dequantize().view_as(parameter))
    tokens = torch.arange(0, 301, 5)
    logits = logits_of(load_decoder(tmp_path, quantization="int8"), tokens)
    assert (logits - reference(tokens[None]).logits[0]).abs().max() < 3e-4


def test_int8_rounds_only_what_a_4_bit_checkpoint_left_dense():
    _, weights = open_weights(TINY_AWQ, quantization="int8")
    assert weights.matrix({"model.embed_tokens": 301}, 128).bits == 8
    assert weights.matrix({"model.layers.0.mlp.down_proj": 128}, 256).bits == 4


@pytest.mark.parametrize("name", [*PACKED, "int8", "int8 KV"])
def test_a_quantized_answer_is_the_same_alone_batched_cached_and_preempted(saved_llama, name):
    model, settings = MODEL_DATA / name, {}
    if name == "int8":
        model, settings = saved_llama, {"quantization": "int8"}
    elif name == "int8 KV":
        model, settings = MODEL_DATA / "mxfp4", {"kv_cache_dtype": "int8"}
    generator = torch.Generator().manual_seed(0)
    shared = torch.randint(40, (50,), generator=generator).tolist()
    prompts = [shared + torch.randint(40, (n,), generator=generator).tolist() for n in range(1, 9)]

    def answers(engine, prompts):
        params = {"temperature": 1, "max_tokens": 40, "logprobs": 3}
        updates = run_requests(engine, [make_request(prompt, **params) for prompt in prompts])
        assert_clean(engine)
        return [[(update.token, update.logprobs) for update in each] for each in updates]

    plain = build_engine(model, enable_prefix_caching=False, threads=1, **settings)
    alone = [answers(plain, [prompt])[0] for prompt in prompts]
    tight = build_engine(model, kv_cache_tokens=256, max_num_batched_tokens=23, **settings)
    assert answers(tight, prompts) == alone
    assert answers(tight, prompts[::-1]) == alone[::-1]
    assert tight.scheduler.preemptions > 0


def test_a_4_bit_model_keeps_serving_while_its_full_pool_turns_over_twenty_times():
    engine = build_engine(TINY_AWQ, **SCALED_DOWN)
    served = turn_pool_over(engine)
    fresh = build_engine(TINY_AWQ, enable_prefix_caching=False, **SCALED_DOWN)
    hits = [(request, updates) for request, updates in served if updates[0].cached_tokens]
    again = run_requests(fresh, [request for request, _ in hits])
    assert len(hits) > 20
    assert not any(updates[0].cached_tokens for updates in again)
    for (_, updates), expected in zip(hits, again, strict=True):
        assert [update.token for update in updates] == [update.token for update in expected]
