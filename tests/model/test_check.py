"""`warmkv check` against what loading the model really takes."""

import json

import pytest

from tests.support.chat_model import save_chat_model
from tests.support.engines import build_engine
from tests.support.models import edit_config, save_tiny_model
from warmkv.cli.main import main


@pytest.fixture
def folder(tmp_path):
    return save_chat_model(tmp_path)


def check(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["check", *map(str, arguments)]) == status
    return capsys.readouterr()[bool(status)]


@pytest.mark.parametrize("kv_cache_dtype", ["float32", "int8"])
def test_it_counts_parameters_and_cache_without_the_weights(folder, capsys, kv_cache_dtype):
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = save_tiny_model(
        folder, "qwen3_moe", head_dim=32, mlp_only_layers=[0], vocab_size=400, **experts
    )
    form = build_engine(folder, kv_cache_dtype=kv_cache_dtype).runner.cache.format
    (folder / "model.safetensors").unlink()
    found = json.loads(check(capsys, folder, "--json", "--kv-cache-dtype", kv_cache_dtype))
    assert found["parameters"] == sum(it.numel() for it in model.parameters() if it.ndim > 1)
    assert found["parameters"] - found["active_parameters"] == 4 * 3 * 72 * 8
    assert found["cpu"]["kv_bytes_per_token"] == form.block_bytes / form.block_size
    assert found["gpu"]["weight_bytes"] == 2 * found["parameters"]
    assert "Tool calls: Hermes\nReasoning:  <think>" in check(capsys, folder)


def test_a_refusal_names_its_cause(folder, capsys):
    edit_config(folder, head_dim=640)
    assert "head size is 640" in check(capsys, folder, status=1)
    edit_config(folder, model_type="mamba")
    assert "'mamba'" in check(capsys, folder, status=1)
