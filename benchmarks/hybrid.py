"""Times engine steps on a CPU in the shapes of hybrid models, with random weights.

Usage: python benchmarks/hybrid.py {qwen3.5-0.8b,granite-4.0-h-1b}
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from warmkv.doctor import cpu
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.models.config import read_spec
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.settings import EngineSettings

CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "granite-4.0-h-1b": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "num_hidden_layers": 40,
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "shared_intermediate_size": 4096,
        "num_local_experts": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
    },
}
COMMON = {"max_position_embeddings": 4096, "tie_word_embeddings": True}
SETTINGS = replace(cpu.SETTINGS, kv_cache_tokens=32768, max_num_seqs=8)  # with room for snapshots


def describe(name: str) -> ModelSpec:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name] | COMMON))
        return replace(read_spec(EngineSettings(model=folder)), checkpoint=Checkpoint(name, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    print(cpu.speed(describe(parser.parse_args().model), SETTINGS))


if __name__ == "__main__":
    main()
