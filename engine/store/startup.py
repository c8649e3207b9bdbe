"""Opens the store of a loaded engine."""

import logging

from warmkv.engine.kv.fingerprint import Fingerprint
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.paths import expanded
from warmkv.engine.settings import EngineSettings
from warmkv.engine.store.disk import DiskStore
from warmkv.engine.store.keeper import StoreLimits
from warmkv.engine.worker.runner import Runner
from warmkv.engine.worker.warm_up import measure_prefill

logger = logging.getLogger(__name__)


def open_store(
    settings: EngineSettings, fingerprint: Fingerprint, kv: KVCacheManager, runner: Runner
) -> DiskStore:
    assert settings.kv_store_dir
    assert settings.kv_store_gb
    root, cache = expanded(settings.kv_store_dir).absolute(), runner.cache
    limits = StoreLimits(
        quota_bytes=int(settings.kv_store_gb * 1e9),
        bytes_per_day=settings.kv_store_gb_per_day * 1e9,
        block_bytes=cache.format.block_bytes,
        needs_snapshots=kv.layout is not None,
    )
    about = {"model": fingerprint.model.checkpoint.name, "arithmetic": fingerprint.arithmetic}
    store = DiskStore(kv, cache, root, fingerprint.digest(), about, limits, measure_prefill(runner))
    tokens = len(store.keeper.catalog.index) * kv.block_size
    logger.info("The KV store in %r has %d tokens of this model.", str(root), tokens)
    return store
