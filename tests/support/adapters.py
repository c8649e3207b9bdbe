"""Random LoRA adapters for tiny models, and the models that they should behave as."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

from warmkv.engine.adapters.catalog import AdapterCatalog
from warmkv.engine.models.config import read_spec
from warmkv.engine.settings import EngineSettings


def save_with_peft(folder, model, seed=0, dtype=torch.float32, strength=0.1, **config):
    """Returns peft's model with the same adapter, in float32."""
    from peft import LoraConfig, get_peft_model  # a GPU's machine may not have it

    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**defaults | config))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:  # B starts as zeros
                parameter.copy_((strength * torch.randn_like(parameter)).to(dtype))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    edit_adapter_tensors(folder, lambda it: it.update({key: it[key].to(dtype) for key in it}))
    return adapted.eval()


@torch.no_grad()
def save_adapter(folder, model, seed=0, rank=4):
    """On every projection, without peft. Returns a copy of `model` with the adapter merged in."""
    generator, merged, tensors = torch.Generator().manual_seed(seed), copy.deepcopy(model), {}
    for name, module in merged.named_modules():
        if name.endswith("_proj"):
            a = 0.1 * torch.randn(rank, module.in_features, generator=generator)
            b = 0.5 * torch.randn(module.out_features, rank, generator=generator) / rank**0.5
            module.weight += b @ a
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged


def catalog_of(model_folder, **settings):
    parsed = EngineSettings.parse({"model": str(model_folder), **settings})
    return AdapterCatalog(parsed, read_spec(parsed))


def adapter_in(folder, model_folder):
    return catalog_of(model_folder).at(folder.name, str(folder))


def edit_adapter_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_adapter_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)
