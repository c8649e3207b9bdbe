"""The real model that tests use, and tiny random ones."""

import copy
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_DATA = Path(__file__).parents[1] / "model" / "data"
TINY_AWQ = MODEL_DATA / "autoawq"  # 4 bits in groups of 128; 301 tokens; a context of 8,192

# No size is a multiple of a kernel's tile.
TINY = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# Models whose cache is more than full pages, as arguments of `save_tiny_model`.
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
}
_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
QWEN3_5 = _DELTA | {"model_type": "qwen3_5_text"}
QWEN3_5_MOE = _DELTA | _SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"}
QWEN3_NEXT = _DELTA | _SHARED_EXPERT | {"model_type": "qwen3_next", "mlp_only_layers": [1]}
GRANITE_4_H = {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "num_local_experts": 0,
    "shared_intermediate_size": 88,
    "attention_multiplier": 0.3,
    "mamba_n_heads": 4,
    "mamba_d_state": 20,
    "mamba_chunk_size": 16,
}
GEMMA_4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 21,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "head_dim": 12,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": 301,
    "final_logit_softcapping": 4.0,
}


def save_tiny_model(folder, model_type="llama", dtype=torch.float32, **config):
    """Write a random checkpoint, without a tokenizer. Returns the same model in float32."""
    torch.manual_seed(0)
    described = AutoConfig.for_model(model_type, **copy.deepcopy(TINY | config))
    model = AutoModelForCausalLM.from_config(
        described, attn_implementation="eager"
    )  # has soft caps
    scalars = {name: it for name, it in model.named_buffers() if name.endswith("layer_scalar")}
    saved = dict(model.named_parameters()) | scalars
    with torch.no_grad():
        for name, parameter in saved.items():
            if parameter.ndim == 1 or name.endswith(
                "bias"
            ):  # norms start as ones and biases as zeros, which hides faults
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # as it starts, a state is all but gone after one token
                parameter -= 5
            parameter.copy_(parameter.to(dtype))
    weights = {name: tensor.to(dtype) for name, tensor in saved.items()}
    model.save_pretrained(folder, state_dict={name: w.detach() for name, w in weights.items()})
    model.config.dtype = dtype
    model.config.save_pretrained(folder)
    return model.eval()


def edit_config(folder, *, remove=(), **changes):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(kept | changes))


def edit_tensors(folder, edit):
    """Let `edit` change the dictionary of a checkpoint's tensors."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def retrained(source, folder):
    """A copy of a checkpoint in which every tensor has other values, and is still valid."""

    def roll(tensors):
        for name, it in tensors.items():
            rolled = it.flatten().view(torch.uint8).roll(it.itemsize)
            tensors[name] = rolled.view(it.dtype).view(it.shape)

    edit_tensors(shutil.copytree(source, folder), roll)
    return folder
