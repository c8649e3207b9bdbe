"""Writes the quantized checkpoints beside this file, and what their own libraries make of them.

No code of WarmKV's takes part. AutoAWQ is unmaintained and does not import whole beside current
transformers, so the results are committed. To write them again, from the repository's root:

    pip install --no-deps autoawq==0.2.9 compressed-tensors==0.21.0 accelerate loguru
    pip install --no-deps auto-gptq==0.7.1 torchao==0.18.0
    python -m tests.model.data.make_quantized [NAME ...]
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
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, GPTQConfig

from tests.support.models import edit_tensors, save_tiny_model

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


def save_gptq(model, folder, bits, group_size, *, desc_act, sym):
    """GPTQ itself, on random activations, and AutoGPTQ's packing. Returns the matrices."""
    for package in ("auto_gptq", "auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear"):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None
    matrices = {}
    for name, module in projections(model).items():
        inputs, outputs = module.in_features, module.out_features
        gptq, generator = GPTQ(module), torch.Generator().manual_seed(inputs)
        gptq.quantizer.configure(bits, perchannel=True, sym=sym, mse=False)
        gptq.add_batch(torch.randn(4 * inputs, inputs, generator=generator), torch.zeros(1))
        rounded = gptq.fasterquant(group_size=group_size, actorder=desc_act)
        packed = QuantLinear(bits, group_size, inputs, outputs, bias=True)
        packed.pack(module, *rounded)
        model.set_submodule(name, packed)
        exact = copy.deepcopy(packed).float()
        exact.bias = None
        matrices[name] = exact(torch.eye(inputs)).T
    options = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    model.config.quantization_config = GPTQConfig(**options).to_dict()
    model.save_pretrained(folder)
    return matrices


def save_fine_grained_fp8(model, folder, block):
    """As transformers quantizes on load, which is Qwen's layout. Returns the matrices."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model.config.quantization_config = config = FineGrainedFP8Config(weight_block_size=block)
    model.save_pretrained(folder)
    owner, matrices = types.SimpleNamespace(quantization_config=config), {}

    def quantize(tensors):
        for name in [it for it in tensors if it.endswith("_proj.weight")]:
            tensors |= Fp8Quantize(owner).convert({name: tensors[name]})
            parts = tensors[name], tensors[f"{name}_scale_inv"], torch.float32
            matrices[name.removesuffix(".weight")] = Fp8Dequantize(owner)._dequantize_one(*parts)

    edit_tensors(folder, quantize)
    return matrices


def save_mxfp4(model, folder):
    """torchao rounds and packs the experts, and transformers unpacks them. Returns those."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.save_pretrained(folder)
    matrices = {}

    def quantize(tensors):
        for name in [it for it in tensors if it.endswith("_proj")]:
            packed = to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
            scales, blocks = (it.view(torch.uint8) for it in packed)
            blocks = blocks.unflatten(-1, (-1, 16))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            matrices[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(folder, quantize)
    return matrices


def save_compressed_tensors(model, folder, ignore=("lm_head",), inputs=None, **weights):
    """Round to nearest, then let the library pack and save. Returns the matrices."""
    from compressed_tensors import (
        FloatQuantizationCompressor,
        ModelCompressor,
        PackedQuantizationCompressor,
    )
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    apply_quantization_config(model, config)
    modules = {name: part for name, part in model.named_modules() if hasattr(part, "weight_scale")}
    for module in modules.values():
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        groups = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        extremes = groups.amin(dim=(1, 3)), groups.amax(dim=(1, 3))
        scales, zeros = calculate_qparams(*extremes, module.quantization_scheme.weights)
        module.weight_scale.copy_(scales.view(module.weight_scale.shape))
        module.weight_zero_point.copy_(zeros.view(module.weight_scale.shape))
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(1)
    layout, packer = "pack-quantized", PackedQuantizationCompressor
    if weights.get("type") == "float":
        layout, packer = "float-quantized", FloatQuantizationCompressor
    compressor = ModelCompressor.from_pretrained_model(model, layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return {
        name: packer.decompress(
            module.state_dict() | {"weight_scale": module.weight_scale.float()},
            module.quantization_scheme,
        )["weight"]
        for name, module in modules.items()
    }


def write(name, model_type, dtype, config, save, **options):
    if sys.argv[1:] and name not in sys.argv:
        return
    folder = Path(__file__).parent / name
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny_model(scratch, model_type, dtype, **config)
    matrices = save(copy.deepcopy(model).to(dtype), folder, **options)
    with tempfile.TemporaryDirectory() as scratch:  # so that transformers maps the names
        model.save_pretrained(scratch)
        named = {
            f"{it}.weight" if m.ndim == 2 else it: m.contiguous() for it, m in matrices.items()
        }
        edit_tensors(Path(scratch), lambda tensors: tensors.update(named))
        model = AutoModelForCausalLM.from_pretrained(scratch, dtype="float32")
    tokens = torch.randint(model.config.vocab_size, (24,))
    expected = {"tokens": tokens, "logits": model(tokens[None]).logits[0]}
    save_file(expected, folder / "expected.safetensors")
    digests = {
        module: {
            "shape": matrix.shape,
            "sha256": hashlib.sha256((matrix + 0).contiguous().numpy().tobytes()).hexdigest(),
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

    narrow = SMALL | {"hidden_size": 64, "intermediate_size": 96}
    write("gptq", "qwen2", half, narrow, save_gptq, bits=4, group_size=32, desc_act=True, sym=False)
    write(
        "gptq_8", "llama", half, narrow, save_gptq, bits=8, group_size=-1, desc_act=False, sym=True
    )
    fp8 = {"num_bits": 8, "type": "float"}
    static, dynamic = fp8 | {"strategy": "tensor"}, fp8 | {"strategy": "token", "dynamic": True}
    write("fp8_tensor", "llama", brain, narrow, packed, inputs=static, **static)
    write(
        "fp8_channel",
        "glm4",
        brain,
        narrow | {"head_dim": 16, "pad_token_id": 0},
        packed,
        inputs=dynamic,
        **fp8,
        strategy="channel",
    )
    blocks = {"strategy": "block", "block_structure": [32, 32]}
    write("fp8_block", "llama", brain, narrow, packed, inputs=dynamic, **fp8, **blocks)
    moe = narrow | {"head_dim": 32, "num_experts_per_tok": 2}
    experts = moe | {"num_experts": 4, "moe_intermediate_size": 64}
    write("fp8_qwen", "qwen3_moe", brain, experts, save_fine_grained_fp8, block=(32, 32))
    write("mxfp4", "gpt_oss", brain, moe | {"num_local_experts": 4}, save_mxfp4)


if __name__ == "__main__":
    main()
