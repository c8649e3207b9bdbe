"""How real models' layers are grouped into tables, and how many sequences then fit."""

import json

import pytest

from tests.support.stand_in import distinct_tokens
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.hybrid.manager import HybridCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.models.config import read_spec
from warmkv.engine.settings import EngineSettings
from warmkv.engine.worker.cache_format import cache_format
from warmkv.engine.worker.devices import Cpu

B = 16
SIZES = {
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262208,
    "max_position_embeddings": 2**17,
}
GEMMA_3_4B = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
QWEN_2 = {"model_type": "qwen2", "num_hidden_layers": 28, "use_sliding_window": True}


@pytest.fixture
def format_of(tmp_path):
    def format_of(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(SIZES | config))
        settings = EngineSettings(model=str(tmp_path))
        return cache_format(read_spec(settings), Cpu(settings), B, **options)

    return format_of


@pytest.mark.parametrize(
    ("config", "planes", "window_tables"),
    [
        (GEMMA_3_4B, 5, 6),
        ({"model_type": "llama"}, 32, 0),
        ({"model_type": "mistral", "sliding_window": 4096}, 4, 7),
        ({"model_type": "mistral", "sliding_window": 2**17}, 32, 0),  # it never moves
        (QWEN_2 | {"max_window_layers": 14}, 14, 1),
        (QWEN_2 | {"max_window_layers": 21}, 28, 0),  # a table of 7 would be mostly empty
    ],
)
def test_each_layer_has_a_place_of_its_own(format_of, config, planes, window_tables):
    form = format_of(config)
    assert (form.planes, form.window_tables) == (planes, window_tables)
    assert len({(it.table, it.plane) for it in form.places}) == len(form.places)


def test_three_times_as_many_sequences_of_gemma_3_fit_at_32768_tokens(format_of):
    length, with_full_pages = 32768, 2
    form, full = format_of(GEMMA_3_4B), format_of(GEMMA_3_4B, slides=False)
    blocks = with_full_pages * length // B * full.block_bytes // form.block_bytes
    layout = HybridLayout.of(
        B, window_tables=form.window_tables, window_tokens=1024, state_blocks=0
    )
    kv, leases = HybridCacheManager(blocks, B, layout, None), []
    # All are admitted before any has computed, which is when they hold most.
    while lease := kv.admit(TokenChain(distinct_tokens(length), B), reusable=0, keep_available=0):
        leases.append(lease)
    for lease in leases:
        done = 0
        for _ in range(length // 512):
            done = kv.reach(lease, done, min(done + 8192, length), 0)
            kv.commit(lease, done)
        assert done == length
    kv.audit(leases)
    assert len(leases) == 5 * with_full_pages
