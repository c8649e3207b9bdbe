"""Writes the quantized checkpoints beside this file, and what their own libraries make of them.

No code of WarmKV's takes part. AutoAWQ is unmaintained and does not import whole beside current
transformers, so the results are committed. To write them again, from the repository's root:

    pip install --no-deps autoawq==0.2.9 compressed-tensors==0.21.0 accelerate loguru
    python -m tests.model.data.make_quantized
"""

import copy
import hashlib
import importlib.util
import json
import sys
import tempfile
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.models import save_tiny_model

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
SMALL = SIZES | {"vocab_size": 40, "num_hidden_layers": 1}


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def save_autoawq(model, folder, group_size):
    """Round, pack and save as AutoAWQ does after its search for scales. Returns the matrices."""
    # Its top level imports every model that it supports, and its calibration imports datasets.
    sys.modules.setdefault("awq", importlib.util.module_from_spec(importlib.util.find_spec("awq")))
    models = importlib.util.find_spec("awq.models")
    sys.modules.setdefault("awq.models", importlib.util.module_from_spec(models))
    sys.modules["awq.utils.calib_data"] = types.SimpleNamespace(get_calib_dataset=None)
    sys.modules["awq.quantize.scale"] = types.SimpleNamespace(apply_scale=None, apply_clip=None)
    from awq.models._config import AwqConfig
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    vars(quantizer).update(w_bit=4, group_size=group_size, zero_point=True, version="gemm")
    quantizer._apply_quant(model, projections(model))
    model.config.quantization_config = AwqConfig(q_group_size=group_size).to_transformers_dict()
    model.save_pretrained(folder)
    return {
        name: dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size).T
        for name, packed in projections(model).items()
    }


def save_compressed_tensors(model, folder, ignore=("lm_head",), **weights):
    """Round to nearest, then let the library pack and save. Returns the matrices."""
    from compressed_tensors import ModelCompressor, PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = {"targets": ["Linear"], "weights": weights}
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    apply_quantization_config(model, config)
    modules = {name: part for name, part in model.named_modules() if hasattr(part, "weight_scale")}
    for module in modules.values():
        groups = module.weight.view(*module.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(
            groups.amin(dim=2), groups.amax(dim=2), module.quantization_scheme.weights
        )
        module.weight_scale.copy_(scales)
        module.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return {
        name: PackedQuantizationCompressor.decompress(
            module.state_dict() | {"weight_scale": module.weight_scale.float()},
            module.quantization_scheme,
        )["weight"]
        for name, module in modules.items()
    }


def write(name, model_type, dtype, config, save, **options):
    folder = Path(__file__).parent / name
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny_model(scratch, model_type, dtype, **config)
    matrices = save(copy.deepcopy(model).to(dtype), folder, **options)
    for module, matrix in matrices.items():
        model.get_submodule(module).weight.copy_(matrix)
    tokens = torch.randint(model.config.vocab_size, (24,))
    expected = {"tokens": tokens, "logits": model(tokens[None]).logits[0]}
    save_file(expected, folder / "expected.safetensors")
    digests = {
        module: {
            "shape": matrix.shape,
            "sha256": hashlib.sha256(matrix.contiguous().numpy().tobytes()).hexdigest(),
        }
        for module, matrix in matrices.items()
    }
    (folder / "expected.json").write_text(json.dumps(digests) + "\n")
    (folder / "generation_config.json").unlink()


@torch.no_grad()
def main():
    half, brain, packed = torch.float16, torch.bfloat16, save_compressed_tensors
    long = SIZES | {"tie_word_embeddings": True, "max_position_embeddings": 8192}
    groups = {"num_bits": 4, "strategy": "group", "group_size": 128}
    write("autoawq", "qwen2", half, long, save_autoawq, group_size=128)
    write("w4a16", "llama", half, SMALL, packed, ignore=["re:.*o_proj"], **groups)
    asymmetric = groups | {"symmetric": False}
    write("w4a16_asymmetric", "qwen3", brain, SMALL | {"head_dim": 32}, packed, **asymmetric)
    # Rows that end inside a group of 32 and inside a word.
    odd = {"vocab_size": 40, "num_hidden_layers": 1, "intermediate_size": 102}
    rows = {"num_bits": 8, "strategy": "channel", "symmetric": False}
    write("w8a16_rows", "mistral", torch.float32, odd, packed, **rows)


if __name__ == "__main__":
    main()
