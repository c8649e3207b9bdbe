"""What cannot be run as its makers meant is refused, in one line that names the cause."""

import json
import shutil

import pytest
import torch

from tests.support.logits import load_decoder
from tests.support.models import (
    GEMMA_4,
    GRANITE_4_H,
    MODEL_DATA,
    QWEN3_5,
    edit_config,
    edit_tensors,
)
from warmkv.engine.errors import StartupError

Q_PROJ = "model.layers.0.self_attn.q_proj"
TWO_ROPES = {"rope_parameters": None}  # in place of a Llama's one
GPTQ = {"quant_method": "gptq", "bits": 4}


def refusal(model, **settings):
    with pytest.raises(StartupError) as caught:
        load_decoder(model, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        (
            {"model_type": "mixtral", "quantization_config": GPTQ | {"desc_act": True}},
            "activation order",
        ),
        (
            {"model_type": "granitemoehybrid", "mamba_n_heads": 8},
            "at least one layer with attention",
        ),
        (GRANITE_4_H | {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        (QWEN3_5 | {"linear_num_value_heads": 5}, "5 value heads"),
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate"),
        (GEMMA_4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA_4 | TWO_ROPES | {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        (GEMMA_4 | TWO_ROPES | {"per_layer_config": {"1": {"head_dim": 24}}}, "unlike heads"),
        (
            GEMMA_4 | TWO_ROPES | {"per_layer_config": {"1": {"intermediate_size": 8}}},
            "intermediate_size",
        ),
        ({"model_type": "mistral3", "architectures": None}, "lacks an entry: 'text_config'"),
        (
            {"model_type": "mistral3", "architectures": None, "text_config": {"model_type": "new"}},
            'text_config.model_type to "new"',
        ),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}},
            "6 numbers",
        ),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "gpt-oss only"),
        ({"quantization_config": GPTQ | {"dynamic": {"-:a": {}, "+:b": {"bits": 8}}}}, '{"+:b"'),
        ({"model_type": "gpt_oss", "swiglu_limit": 5}, "swiglu_limit"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 9.0}, "attn_logit_softcapping"),
        ({"model_type": "not-invented-yet"}, "not-invented-yet"),
        ({"model_type": None, "architectures": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_parameters": {"rope_type": "novel"}}, "novel"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2, 4]}}, "mrope_section"),
        ({"rope_scaling": {"factor": 2.0}}, "factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"is_causal": False}, "is_causal"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"use_qk_norm": True}, "use_qk_norm"),
        ({"model_type": "mistral", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 11}, "head_dim"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"num_hidden_layers": None}, "num_hidden_layers"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": GPTQ | {"bits": 3}}, "bits to 3"),
        ({"quantization_config": GPTQ | {"checkpoint_format": "marlin"}}, "marlin"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1]}},
            "weight_block_size",
        ),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ({"quantization_config": {"quant_method": "awq", "backend": "llm-awq"}}, "llm-awq"),
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, "bits to 3"),
        ({"quantization_config": {"quant_method": "awq", "group_size": 16}}, "group_size to 16"),
        # A config that disagrees with its tensors.
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"intermediate_size": 96}, "gate_proj.weight' has shape (100, 72)"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_config_option_that_is_not_implemented_is_named(llama, changes, named):
    edit_config(llama, **changes)
    assert named in refusal(llama)


@pytest.mark.parametrize(
    ("section", "option", "value"),
    [
        ("top", "format", "nvfp4-pack-quantized"),
        ("top", "kv_cache_scheme", {"num_bits": 8}),
        ("top", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("top", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("top", "config_groups", {}),
        ("scheme", "input_activations", {"num_bits": 8}),
        ("weights", "actorder", "novel"),
        ("weights", "num_bits", 3),
        ("weights", "strategy", "tensor"),
    ],
)
def test_a_compressed_tensors_option_that_is_not_implemented_is_named(
    tmp_path, section, option, value
):
    folder = shutil.copytree(MODEL_DATA / "w4a16", tmp_path / "model")
    top = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = top["config_groups"]["group_0"]
    {"top": top, "scheme": scheme, "weights": scheme["weights"]}[section][option] = value
    edit_config(folder, quantization_config=top)
    assert option in refusal(folder)


def test_a_projection_left_dense_beside_quantized_ones_is_named(tmp_path):
    folder = shutil.copytree(MODEL_DATA / "w4a16", tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.update({f"{Q_PROJ}.weight": torch.ones(128, 128)}))
    assert f"{Q_PROJ}, " in refusal(folder)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda it: it.flip(0), "one activation order"),
        (torch.zeros_like, "groups of 32"),
    ],
)
def test_an_activation_order_that_cannot_be_followed_is_named(tmp_path, edit, named):
    folder, name = shutil.copytree(MODEL_DATA / "gptq", tmp_path / "model"), f"{Q_PROJ}.g_idx"
    edit_tensors(folder, lambda tensors: tensors.update({name: edit(tensors[name])}))
    assert named in refusal(folder)


def test_a_models_own_code_is_never_run(llama):
    (llama / "own.py").write_text(f"open({str(llama / 'ran')!r}, 'w')")
    edit_config(llama, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert "auto_map" in refusal(llama)
    assert not (llama / "ran").exists()


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        (f"{Q_PROJ}.bias", torch.ones(72), "q_proj.bias"),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(12), "q_norm"),
        (f"{Q_PROJ}.weight", torch.ones(72, 72, dtype=torch.int8), "int8"),
        (f"{Q_PROJ}.weight", torch.ones(72, 72).to(torch.float8_e5m2), "F8_E5M2"),
    ],
)
def test_a_tensor_that_the_config_does_not_explain_is_named(llama, name, tensor, named):
    edit_tensors(llama, lambda tensors: tensors.update({name: tensor}))
    assert named in refusal(llama)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: b"[]",
        lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    ],
    ids=["empty", "cut", "list", "lfs pointer"],
)
def test_a_damaged_file_is_named(llama, file, damage):
    (llama / file).write_bytes(damage((llama / file).read_bytes()))
    assert str(llama / file) in refusal(llama)


def test_a_folder_without_a_config_says_so(llama):
    (llama / "config.json").unlink()
    assert "has no config.json" in refusal(llama)


def test_pickled_weights_are_not_loaded(llama):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    assert "safetensors files only" in refusal(llama)


@pytest.mark.parametrize(
    ("index", "named"),
    [
        ({"weight_map": {"a": "model-00002-of-00002.safetensors"}}, "lacks the shard 'model-00002"),
        ({"weight_map": {"a": "../other.safetensors"}}, "no safetensors file beside it"),
        ({"metadata": {}}, "no weight_map"),
    ],
)
def test_a_faulty_shard_index_is_named(llama, index, named):
    (llama / "model.safetensors").rename(llama.parent / "other.safetensors")
    (llama / "model.safetensors.index.json").write_text(json.dumps(index))
    assert named in refusal(llama)


def test_a_path_that_is_not_a_model_folder_says_what_it_is(llama):
    assert "is a file" in refusal(llama / "model.safetensors")
    assert "neither a folder" in refusal(llama / "missing")
    assert "is a folder, so it has no revision 'v2'" in refusal(llama, revision="v2")
