"""The real model that tests use, and tiny random ones."""

import copy
import json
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


def save_tiny_model(folder, model_type="llama", dtype=torch.float32, **config):
    """Write a random checkpoint, without a tokenizer. Returns the same model in float32."""
    torch.manual_seed(0)
    described = AutoConfig.for_model(model_type, **copy.deepcopy(TINY | config))
    model = AutoModelForCausalLM.from_config(
        described, attn_implementation="eager"
    )  # has soft caps
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith(
                "bias"
            ):  # norms start as ones and biases as zeros, which hides faults
                parameter += 0.2 * torch.randn_like(parameter)
            parameter.copy_(parameter.to(dtype))
    weights = {name: tensor.to(dtype) for name, tensor in model.named_parameters()}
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
