import pytest

from tests.support.chat_model import save_chat_model
from tests.support.models import GEMMA_4, GRANITE_4_H, QWEN3_5

GEMMA_3 = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 21,
    "head_dim": 12,
}
CONFIGS = {
    "qwen3_5": QWEN3_5,
    "granite_4_h": GRANITE_4_H,
    "gemma_3": GEMMA_3,
    "gemma_4": GEMMA_4,
}


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    """A tiny chat model of one of `CONFIGS`."""
    folders = {}

    def folder_of(name):
        if name not in folders:
            folders[name] = save_chat_model(tmp_path_factory.mktemp(name), **CONFIGS[name])
        return folders[name]

    return folder_of
