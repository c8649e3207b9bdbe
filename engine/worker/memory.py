"""Divides the cache's memory between the pool and the slots of recurrent states."""

from warmkv.engine.errors import StartupError
from warmkv.engine.settings import EngineSettings
from warmkv.engine.worker.cache_format import CacheFormat
from warmkv.engine.worker.devices import Device
from warmkv.engine.worker.states import StateFormat

SLOT_SHARE = 1 / 3  # the most that slots take. The rest is for their sequences' KV and snapshots


def divide_memory(
    settings: EngineSettings,
    device: Device,
    free_bytes: int,
    forms: list[CacheFormat],
    state: StateFormat | None,
    sequences: int,
) -> tuple[int, int]:
    """The pool's blocks, and how many of `sequences` may run at once.

    `forms` are the served model's and any draft model's.
    """
    block_bytes, slot_bytes = sum(it.block_bytes for it in forms), state.slot_bytes if state else 0

    def slots_within(size_bytes: int) -> int:
        fitting = int(size_bytes * SLOT_SHARE) // slot_bytes if state else sequences
        return max(min(fitting, sequences), 1)

    def state_bytes(slots: int) -> int:
        """With the spare slot, and the buffer that copies go through."""
        return (slots + 2) * slot_bytes

    if settings.kv_cache_tokens is None:
        budget_bytes = _budget_bytes(settings, device, free_bytes)
        slots = slots_within(budget_bytes)
        return max(budget_bytes - state_bytes(slots), 0) // block_bytes, slots
    # So many tokens fit even if none has left its window.
    block_size, tables = forms[0].block_size, 1 + forms[0].window_tables
    blocks = settings.kv_cache_tokens // block_size * tables
    slots = slots_within(free_bytes - blocks * block_bytes)
    if (needed_bytes := blocks * block_bytes + state_bytes(slots)) > free_bytes:
        most = max(free_bytes - state_bytes(1), 0) // (block_bytes * tables) * block_size
        raise StartupError(
            f"A KV pool of {settings.kv_cache_tokens} tokens needs "
            f"{needed_bytes / 2**30:.1f} GiB, but {free_bytes / 2**30:.1f} GiB are "
            f"free. Set kv_cache_tokens under {most}."
        )
    return blocks, slots


def _budget_bytes(settings: EngineSettings, device: Device, free_bytes: int) -> int:
    if settings.gpu_memory_utilization and settings.device == "cuda":
        spared_bytes = (1 - settings.gpu_memory_utilization) * device.total_bytes()
        return max(int(free_bytes - spared_bytes), 0)
    assert settings.kv_cache_fraction
    return int(free_bytes * settings.kv_cache_fraction)
