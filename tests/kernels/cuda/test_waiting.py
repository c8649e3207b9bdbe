"""The engine's tests launch under `waiting_forbidden`, which is worth only what it can catch."""

import pytest
import torch

from tests.support.gpu import waiting_forbidden
from warmkv.engine.settings import EngineSettings
from warmkv.engine.worker.cache_format import CacheFormat
from warmkv.engine.worker.devices import Gpu
from warmkv.engine.worker.kv_cache import KVCache


def test_reading_from_the_gpu_and_unpinned_copies_are_caught(gpu):
    cache = KVCache(
        CacheFormat(1, 1, (1,), (1,), torch.float16), 2, Gpu(EngineSettings(dtype="float16"))
    )
    blocks = cache.read([1])
    for call in (lambda: cache.read([1]), lambda: cache.upload(blocks)):
        with (
            waiting_forbidden(),
            pytest.raises((AssertionError, RuntimeError), match=r"waits|sync"),
        ):
            call()
