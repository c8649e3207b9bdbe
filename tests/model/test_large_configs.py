"""Configs with the sizes and the spellings of models that are too large to run in a test."""

import json

import pytest

from warmkv.engine.defaults import resolve
from warmkv.engine.models.config import read_spec
from warmkv.engine.models.sizes import count_parameters, kv_bytes, state_bytes
from warmkv.engine.settings import EngineSettings


def sizes(layers, hidden, inner, heads, kv_heads, vocabulary, context):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


# It leaves its heads, vocabulary and context to transformers' defaults.
GEMMA_3_4B = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "eos_token_id": [1, 106],
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}
GLM_4_9B = sizes(40, 4096, 13696, 32, 2, 151552, 32768) | {
    "model_type": "glm4",
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
}
GPT_OSS_20B = sizes(24, 2880, 2880, 64, 8, 201088, 131072) | {
    "model_type": "gpt_oss",
    "num_local_experts": 32,
    "experts_per_token": 4,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
}
QWEN3_30B_GPTQ = sizes(48, 2048, 6144, 32, 4, 151936, 40960) | {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "sliding_window": None,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": False, "sym": True},
}
PHI_4_MINI = sizes(32, 3072, 8192, 24, 8, 200064, 131072) | {
    "model_type": "phi3",
    "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [2] * 48},
    "sliding_window": 262144,
    "tie_word_embeddings": True,
}
MISTRAL_SMALL_3_1 = {
    "model_type": "mistral3",
    "text_config": sizes(40, 5120, 32768, 32, 8, 131072, 131072)
    | {"model_type": "mistral", "head_dim": 128, "sliding_window": None},
}
QWEN3_NEXT_80B = sizes(48, 2048, 5120, 16, 2, 151936, 262144) | {
    "model_type": "qwen3_next",
    "full_attention_interval": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "partial_rotary_factor": 0.25,
    "rope_scaling": None,
    "rope_theta": 10000000,
    "use_sliding_window": False,
}
QWEN3_5_TEXT = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
}
QWEN3_5_27B = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": sizes(64, 5120, 17408, 24, 4, 248320, 262144)
    | QWEN3_5_TEXT
    | {"linear_num_value_heads": 48},
}
QWEN3_5_35B = {
    "model_type": "qwen3_5_moe",
    "text_config": sizes(40, 2048, None, 16, 2, 248320, 262144)
    | QWEN3_5_TEXT
    | {"num_experts": 256},
}
del QWEN3_5_35B["text_config"]["intermediate_size"]
GRANITE_4_H_TINY = sizes(40, 1536, 512, 12, 4, 100352, 131072) | {
    "model_type": "granitemoehybrid",
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_heads": 48,
    "num_experts_per_tok": 6,
    "num_local_experts": 64,
    "position_embedding_type": "nope",
    "shared_intermediate_size": 1024,
    "tie_word_embeddings": True,
}
GEMMA_4_E2B = {
    "model_type": "gemma4",
    "text_config": sizes(35, 1536, 6144, 8, 1, 262144, 131072)
    | {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
}
GEMMA_4_LARGE = {
    "attention_k_eq_v": True,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
GEMMA_4_31B = {
    "model_type": "gemma4",
    "text_config": sizes(60, 5376, 21504, 32, 16, 262144, 262144)
    | GEMMA_4_LARGE
    | {"num_global_key_value_heads": 4, "num_experts": None},
}
GEMMA_4_12B = {
    "model_type": "gemma4_unified",
    "architectures": ["Gemma4UnifiedForConditionalGeneration"],
    "text_config": sizes(48, 3840, 15360, 16, 8, 262144, 262144)
    | GEMMA_4_LARGE
    | {"num_global_key_value_heads": 1},
}
GEMMA_4_26B = {
    "model_type": "gemma4",
    "text_config": sizes(30, 2816, 2112, 16, 8, 262144, 262144)
    | GEMMA_4_LARGE
    | {"num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128}
    | {"top_k_experts": 8, "moe_intermediate_size": 704},
}


@pytest.fixture
def describe(tmp_path):
    def spec_of(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_spec(EngineSettings(model=str(tmp_path)))

    return spec_of


@pytest.mark.parametrize(
    ("config", "billions", "context", "windowed_layers"),
    [
        (GEMMA_3_4B, 3.9, 131072, 29),
        (GLM_4_9B, 9.4, 32768, 0),
        (GPT_OSS_20B, 20.9, 131072, 12),
        (QWEN3_30B_GPTQ, 30.5, 40960, 0),
        (PHI_4_MINI, 3.8, 131072, 32),
        (MISTRAL_SMALL_3_1, 23.6, 131072, 0),
        (QWEN3_NEXT_80B, 79.7, 262144, 0),
        (QWEN3_5_27B, 26.9, 262144, 0),
        (QWEN3_5_35B, 34.7, 262144, 0),
        (GRANITE_4_H_TINY, 6.9, 131072, 0),
        (GEMMA_4_E2B, 4.6, 131072, 28),
        (GEMMA_4_12B, 11.9, 262144, 40),
        (GEMMA_4_26B, 25.2, 262144, 25),
        (GEMMA_4_31B, 30.7, 262144, 50),
    ],
)
def test_it_describes_the_model_of_that_name(describe, config, billions, context, windowed_layers):
    spec = describe(config)
    assert round(count_parameters(spec).total / 1e9, 1) == billions
    assert (spec.context_limit, len(spec.windowed_layers)) == (context, windowed_layers)


@pytest.mark.parametrize(
    ("config", "state", "kv"),
    [
        (QWEN3_5_27B, 48 * (48 * 128 * 128 + 3 * 10240), 16 * 8192 * 4 * 256),
        (GRANITE_4_H_TINY, 36 * (48 * 128 * 64 + 3 * 3328), 4 * 8192 * 4 * 128),
        (GEMMA_4_E2B, 0, 3 * 8192 * 512 + 12 * 512 * 256),
        (GEMMA_4_31B, 0, 10 * 8192 * 4 * 512 + 50 * 1024 * 16 * 256),
    ],
)
def test_a_sequence_keeps_only_what_its_layers_can_read(describe, config, state, kv):
    """In elements, at 8,192 tokens."""
    spec = describe(config)
    assert state_bytes(spec) == 4 * state
    assert kv_bytes(spec, EngineSettings(), 8192, has_scales=False) == 2 * 2 * kv


def test_a_multimodal_configs_own_end_tokens_come_before_its_text_parts(describe):
    saved_in_full = GEMMA_3_4B["text_config"] | {"eos_token_id": 1}
    assert describe(GEMMA_3_4B | {"text_config": saved_in_full}).end_tokens == {1, 106}


@pytest.mark.parametrize(
    ("config", "expected"),
    [(GEMMA_3_4B, "bfloat16"), (GLM_4_9B, "bfloat16"), (MISTRAL_SMALL_3_1, "float16")],
)
def test_a_gpu_takes_float16_only_for_a_family_that_fits_it(describe, config, expected):
    spec = describe(config | {"torch_dtype": "float16"})
    assert resolve(EngineSettings(), spec, "cuda").dtype == expected
