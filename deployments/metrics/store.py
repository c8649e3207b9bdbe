"""What one replica's KV store holds, and what it has done."""

from typing import TYPE_CHECKING

from prometheus_client import Metric

from warmkv.deployments.metrics.instruments import reading

if TYPE_CHECKING:
    from warmkv.engine.store.disk import DiskStore


def store_metrics(store: "DiskStore") -> list[Metric]:
    keeper, skipped = store.keeper, store.keeper.skipped_blocks
    moved = {"loaded": store.loader.loaded_blocks, "written": keeper.written_blocks}
    rate = keeper.limits.block_bytes / store.reader.expected_block_s
    return [
        reading("kv_store_bytes", "Size of the store's folder.", keeper.catalog.size_bytes),
        reading("kv_store_quota_bytes", "The setting kv_store_gb.", keeper.limits.quota_bytes),
        reading("kv_store_blocks_total", "Blocks read and written.", moved, "direction"),
        reading("kv_store_skipped_blocks_total", "Offered blocks not written.", skipped, "cause"),
        reading("kv_store_errors_total", "Faults of the store.", store.errors, "kind"),
        reading("kv_store_read_bytes_per_second", "The latest measured rate of loading.", rate),
    ]
