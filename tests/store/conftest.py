from itertools import count

import pytest
import torch

from tests.support.engines import Driver, assert_clean
from tests.support.models import save_tiny_model
from warmkv.engine.models.config import read_spec
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.settings import EngineSettings
from warmkv.engine.startup import load_engine
from warmkv.engine.store import disk


class Server(Driver):
    """A real engine with a store in a folder."""

    def __init__(self, **settings):
        parsed = EngineSettings.parse(
            {"device": "cpu", "kv_cache_tokens": 2048, "enable_speculation": False} | settings
        )
        self.loaded = load_engine(parsed, read_spec(parsed))
        super().__init__(self.loaded.engine)
        self.store = self.loaded.store

    def ask(self, prompt, **fields):
        """Returns the cached tokens, and the answer with its logprobs."""
        request = self.run(prompt, max_tokens=4, logprobs=2, **fields)
        assert_clean(self.engine)
        self.settle()
        return self.cached_tokens(request), self.answer(request)

    def settle(self):
        assert not self.store or self.store.catch_up(60)

    def rescan(self):
        self.store._enqueue(self.store._scan)
        self.settle()


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, dtype=torch.bfloat16, max_position_embeddings=2048)
    return folder


@pytest.fixture
def root(tmp_path):
    return tmp_path / "the store"


@pytest.fixture
def start(model, root, monkeypatch):
    """A tiny model computes about as fast as a busy machine reads, so it passes for a large one."""
    slow = Rates(prefill_token_s=1.0)
    monkeypatch.setattr("warmkv.engine.store.startup.measure_prefill", lambda runner: slow)
    monkeypatch.setattr("warmkv.engine.store.reader.HUNG_AFTER_S", 60)
    monkeypatch.setattr(disk, "SCAN_PERIOD_S", 600)
    servers = []

    def start(**settings):
        servers.append(Server(**{"model": str(model), "kv_store_dir": str(root)} | settings))
        return servers[-1]

    yield start
    for server in servers:
        if server.store:
            server.store.close()


@pytest.fixture
def new_prompt():
    firsts = count(3)
    return lambda length=600: [next(firsts), *((7 * it) % 290 + 3 for it in range(length - 1))]
