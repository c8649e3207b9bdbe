"""Each family and option against transformers, on tiny random checkpoints."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.engines import build_engine, make_request, run_requests
from tests.support.logits import load_decoder, logits_of, open_weights
from tests.support.models import (
    GEMMA_4,
    GRANITE_4_H,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_NEXT,
    TINY,
    edit_config,
    edit_tensors,
    save_tiny_model,
)

TOKENS = torch.randint(301, (100,), generator=torch.Generator().manual_seed(0))
TOLERANCE = 3e-4
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL
YARN = {"factor": 8.0} | ORIGINAL
WINDOW = {"sliding_window": 21}  # no multiple of the block size
ALTERNATE = {"layer_types": ["sliding_attention", "full_attention"]} | WINDOW


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **parameters}}


GRANITE = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 4,
    "rms_norm_eps": 0.1,
}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 88,
    "mamba_n_heads": 8,
}
GEMMA = ALTERNATE | {"head_dim": 20, "query_pre_attn_scalar": 24}
TWO_ROPES = {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
}
FACTORS = {"short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [1, 3, 9, 27]}
LONG_ROPE = (
    rope("longrope", **FACTORS, partial_rotary_factor=2 / 3) | ORIGINAL | {"pad_token_id": 0}
)
GLM = {"head_dim": 16, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 35, "num_experts_per_tok": 3, "moe_intermediate_size": 24}

GEMMA_4_MOE = GEMMA_4 | {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "global_head_dim": 512,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
GEMMA_4_UNIFIED = {key: it for key, it in GEMMA_4.items() if "per_layer_input" not in key} | {
    "model_type": "gemma4_unified_text",
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_attention_heads": 16,
    "num_global_key_value_heads": 1,
    "global_head_dim": 512,
}
MAMBA_OPTIONS = {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False}


def hybrid(dtype, config):
    return config["model_type"], dtype, {key: config[key] for key in config.keys() - {"model_type"}}


MODELS = {
    "llama 2": ("llama", torch.float16, {"num_key_value_heads": 6}),
    "llama 3.2": (
        "llama",
        torch.bfloat16,
        rope("llama3", **LLAMA3) | {"tie_word_embeddings": True, "head_dim": 16},
    ),
    "llama with biases": ("llama", torch.float32, {"attention_bias": True, "mlp_bias": True}),
    "llama with linear scaling": ("llama", torch.float32, rope("linear", factor=4.0)),
    "qwen2": ("qwen2", torch.bfloat16, {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen2 with yarn": ("qwen2", torch.float32, rope("yarn", **YARN)),
    "qwen2 with its window off": ("qwen2", torch.float32, WINDOW | {"max_window_layers": 0}),
    "qwen2 with a late window": (
        "qwen2",
        torch.float16,
        WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 128}),
    "qwen3 with every option": (
        "qwen3",
        torch.float32,
        rope("yarn", **YARN, beta_fast=8.0, attention_factor=1.3)
        | ALTERNATE
        | {"head_dim": 20, "attention_bias": True, "use_sliding_window": True},
    ),
    "mistral": ("mistral", torch.bfloat16, WINDOW),
    "mistral with no window": ("mistral", torch.float16, {"sliding_window": None, "head_dim": 32}),
    "ministral": ("ministral", torch.float32, ALTERNATE | {"head_dim": 12}),
    "smollm3": ("smollm3", torch.bfloat16, {"no_rope_layers": [1, 0], "pad_token_id": 0}),
    "granite": ("granite", torch.float32, GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite 4": (
        "granitemoehybrid",
        torch.bfloat16,
        GRANITE_4 | {"position_embedding_type": "rope"},
    ),
    "granite 4 without rotation": ("granitemoehybrid", torch.float32, GRANITE_4),
    "gemma 2": (
        "gemma2",
        torch.float32,
        GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    ),
    "gemma 3": ("gemma3_text", torch.bfloat16, GEMMA | TWO_ROPES | {"head_dim": 256}),
    "phi 3": ("phi3", torch.bfloat16, WINDOW | {"pad_token_id": 0}),
    "phi 4 mini": ("phi3", torch.float32, LONG_ROPE),
    "olmo 2": ("olmo2", torch.bfloat16, {}),
    "olmo 3": ("olmo3", torch.float32, ALTERNATE | {"rope_scaling": {"rope_type": "yarn"} | YARN}),
    "glm": ("glm", torch.float32, GLM),
    "glm 4": ("glm4", torch.bfloat16, GLM),
    "mixtral": ("mixtral", torch.bfloat16, EXPERTS),
    "qwen3 moe": ("qwen3_moe", torch.bfloat16, QWEN_MOE | {"norm_topk_prob": True}),
    "qwen3 moe with a dense layer": (
        "qwen3_moe",
        torch.float32,
        QWEN_MOE | {"mlp_only_layers": [0]},
    ),
    "granite moe": ("granitemoe", torch.bfloat16, GRANITE | EXPERTS),
    "gpt-oss": (
        "gpt_oss",
        torch.float32,
        EXPERTS | WINDOW | {"head_dim": 16, "initializer_range": 0.3},
    ),
    "qwen3.5": hybrid(torch.bfloat16, QWEN3_5),
    "qwen3.5 moe": hybrid(torch.float32, QWEN3_5_MOE | {"attention_bias": True}),
    "qwen3 next": hybrid(torch.bfloat16, QWEN3_NEXT | {"norm_topk_prob": False}),
    "granite 4 h": hybrid(torch.bfloat16, GRANITE_4_H),
    "granite 4 h moe": hybrid(torch.float32, GRANITE_4_H | GRANITE | EXPERTS | MAMBA_OPTIONS),
    "gemma 4": hybrid(torch.bfloat16, GEMMA_4),
    "gemma 4 moe": hybrid(torch.float32, GEMMA_4_MOE),
    "gemma 4 unified": hybrid(torch.float32, GEMMA_4_UNIFIED),
}


@torch.no_grad()
def assert_same_logits(folder, reference):
    expected = reference(TOKENS[None]).logits[0]
    assert (logits_of(load_decoder(folder), TOKENS) - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_agrees_with_transformers_cold_and_from_the_cache(tmp_path, name):
    model_type, dtype, config = MODELS[name]
    reference = save_tiny_model(tmp_path, model_type, dtype, **config)
    assert_same_logits(tmp_path, reference)

    precise = {"compute_dtype": "float32", "kv_cache_dtype": "float32"}
    engine = build_engine(tmp_path, max_num_batched_tokens=37, **precise)
    for length, cached in (70, 0), (100, 64):
        prompt = TOKENS[:length].tolist()
        [updates] = run_requests(engine, [make_request(prompt, max_tokens=30, logprobs=1)])
        answer = torch.tensor([update.token for update in updates])
        whole = torch.cat([TOKENS[:length], answer])
        expected = reference(whole[None]).logits[0, length - 1 : -1].log_softmax(dim=1)
        assert updates[0].cached_tokens == cached
        assert [update.logprobs.logprob for update in updates] == pytest.approx(
            expected.gather(1, answer[:, None])[:, 0].tolist(), abs=TOLERANCE
        )


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_default_arithmetic_is_twice_as_close_as_transformers_in_bfloat16(tmp_path, name):
    model_type, dtype, config = MODELS[name]
    reference = save_tiny_model(tmp_path, model_type, dtype, **config)
    rounded = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype="bfloat16", experts_implementation="eager"
    )
    expected, theirs = (
        model(TOKENS[None]).logits[0, :-1].float().log_softmax(dim=1).gather(1, TOKENS[1:, None])
        for model in (reference, rounded)
    )
    request = make_request(TOKENS.tolist(), max_tokens=0, prompt_logprobs=0)
    [[update]] = run_requests(build_engine(tmp_path, max_num_batched_tokens=37), [request])
    ours = torch.tensor([[entry.logprob] for entry in update.prompt_logprobs])
    assert (ours - expected).abs().mean() < (theirs - expected).abs().mean() / 2


@pytest.mark.parametrize(
    ("model_type", "written"),
    [
        ("llama", {"rope_scaling": None, "pretraining_tp": 1}),
        ("llama", {"rope_theta": 500000, "rope_scaling": {"rope_type": "llama3"} | LLAMA3}),
        ("llama", {"rope_theta": 20000.0, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn"} | YARN}),
        ("qwen2", WINDOW | {"use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
        ("mistral", WINDOW | {"rope_theta": 1e6}),
        ("mistral", ALTERNATE | {"head_dim": 12}),
    ],
)
def test_a_config_as_transformers_4_wrote_it_means_the_same(tmp_path, model_type, written):
    save_tiny_model(tmp_path, model_type, torch.float16)
    newer = ["rope_parameters", "dtype", "head_dim", "layer_types", "attention_bias", "mlp_bias"]
    edit_config(tmp_path, remove=newer, torch_dtype="float16", **written)
    assert open_weights(tmp_path)[0].dtype == "float16"
    assert_same_logits(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"))


@pytest.mark.parametrize(
    "written",
    [rope("yarn", **YARN), {"rope_theta": 5000.0, "rope_scaling": {"rope_type": "yarn"} | YARN}],
    ids=["transformers 5.0", "transformers 4"],
)
def test_olmo_3_keeps_its_theta_and_scaling_however_its_config_was_saved(tmp_path, written):
    by_layer_type = {
        "full_attention": rope("yarn", **YARN)["rope_parameters"],
        "sliding_attention": rope("default")["rope_parameters"],
    }
    reference = save_tiny_model(tmp_path, "olmo3", **ALTERNATE, rope_parameters=by_layer_type)
    edit_config(tmp_path, remove=["rope_parameters"], **written)
    assert_same_logits(tmp_path, reference)


def test_longrope_takes_its_short_factors_where_max_model_len_allows(tmp_path):
    reference = save_tiny_model(tmp_path, "phi3", **LONG_ROPE)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    with torch.no_grad():
        expected = reference(TOKENS[None, :64]).logits[0]
    short, long, unset = (
        logits_of(load_decoder(tmp_path, max_model_len=it, kv_cache_tokens=pool), TOKENS[:64])
        for it, pool in ((64, None), (65, None), (None, 64))
    )
    assert torch.equal(unset, long)
    assert (short - expected).abs().max() < TOLERANCE < (long - expected).abs().max() / 100


@pytest.mark.parametrize("is_original", [True, False], ids=["as published", "as named in memory"])
@pytest.mark.parametrize(
    ("model_type", "text", "ties"),
    [
        ("gemma3", {"model_type": "gemma3_text"} | GEMMA, True),
        ("mistral3", {"model_type": "mistral", "head_dim": 12}, True),
        ("mistral3", {"model_type": "mistral", "head_dim": 12}, False),
    ],
)
def test_a_multimodal_checkpoint_loads_its_language_model(
    tmp_path, model_type, text, ties, is_original
):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    vision["model_type"] = "pixtral" if model_type == "mistral3" else "siglip_vision_model"
    parts = {"text_config": TINY | text, "vision_config": vision, "mm_tokens_per_image": 4}
    config = AutoConfig.for_model(model_type, **parts, tie_word_embeddings=ties)
    torch.manual_seed(0)
    reference = AutoModelForImageTextToText.from_config(config).eval()
    reference.save_pretrained(tmp_path, save_original_format=is_original)
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize(
    ("model_type", "text", "vision", "leftover"),
    [
        (
            "qwen3_5_moe",
            QWEN3_5_MOE,
            {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
            "mtp.fc.weight",
        ),
        (
            "gemma4",
            GEMMA_4,
            {"num_hidden_layers": 1, "hidden_size": 16, "position_embedding_size": 4},
            "model.language_model.layers.3.self_attn.k_proj.weight",
        ),
        (
            "gemma4_unified",
            GEMMA_4_UNIFIED,
            {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
            "model.vision_embedder.pos_embedding",
        ),
    ],
    ids=["qwen3.5 with stacked experts", "gemma 4", "gemma 4 unified"],
)
def test_a_multimodal_hybrid_loads_without_the_tensors_that_text_never_meets(
    tmp_path, model_type, text, vision, leftover
):
    config = AutoConfig.for_model(model_type, text_config=TINY | text, vision_config=vision)
    torch.manual_seed(0)
    reference = AutoModelForImageTextToText.from_config(config).eval()
    reference.save_pretrained(tmp_path, save_original_format=False)
    edit_tensors(tmp_path, lambda tensors: tensors.update({leftover: torch.ones(2, 2)}))
    assert_same_logits(tmp_path, reference)


def test_shards_are_those_of_the_index_whatever_else_the_folder_holds(tmp_path):
    reference = save_tiny_model(tmp_path / "whole")
    reference.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 5
    for stray in "consolidated.safetensors", "model-00001-of-00099.safetensors":
        (tmp_path / stray).write_text("left by another export")
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize("keeps_embeddings", [True, False])
def test_tied_embeddings_may_be_stored_as_the_head(tmp_path, keeps_embeddings):
    reference = save_tiny_model(tmp_path, tie_word_embeddings=True)

    def store_as_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if not keeps_embeddings:
            del tensors["model.embed_tokens.weight"]

    edit_tensors(tmp_path, store_as_head)
    assert_same_logits(tmp_path, reference)


def test_an_old_export_with_rotary_buffers_and_a_byte_order_mark_loads(tmp_path):
    reference = save_tiny_model(tmp_path)
    buffers = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(buffers))
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_logits(tmp_path, reference)


def test_yarn_added_as_qwen_instructs_lengthens_the_context(llama):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_config(llama, rope_scaling=scaling)
    assert open_weights(llama)[0].context_limit == 2048


@pytest.mark.parametrize(
    ("generation", "expected"),
    [({"eos_token_id": [7, 9]}, {7, 9}), ({"eos_token_id": 0}, {0}), ({}, {2}), (None, {2})],
)
def test_end_tokens_are_the_generation_configs_or_else_the_models(llama, generation, expected):
    (llama / "generation_config.json").unlink()
    if generation is not None:
        (llama / "generation_config.json").write_text(json.dumps(generation))
    assert open_weights(llama)[0].end_tokens == expected


@pytest.mark.parametrize("named", ["<|eot|>", {"content": "<|eot|>", "__type": "AddedToken"}])
def test_the_tokenizers_own_end_token_ends_an_answer_too(llama, named):
    added = [{"id": 4, "content": "<|start|>"}, {"id": 5, "content": "<|eot|>"}]
    (llama / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    (llama / "tokenizer_config.json").write_text(json.dumps({"eos_token": named}))
    assert open_weights(llama)[0].end_tokens == {2, 5}


def test_a_replica_loads_a_spec_without_transformers(tmp_path):
    save_tiny_model(tmp_path, "qwen2", **rope("yarn", **YARN))
    program = """
import pickle, sys
spec = pickle.load(sys.stdin.buffer)
assert "torch" not in sys.modules
import warmkv.engine.models.decoder
assert "transformers" not in sys.modules
"""
    spec = pickle.dumps(open_weights(tmp_path)[0])
    subprocess.run([sys.executable, "-c", program], input=spec, check=True)
