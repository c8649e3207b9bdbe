"""Owns the adapters' memory on a device, and fills its slots on a thread beside the steps."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from warmkv.engine.errors import AdapterError, StartupError
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.models.peft_files import FILES, PeftReader
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Adapter
from warmkv.engine.settings import EngineSettings
from warmkv.engine.worker.devices import Device
from warmkv.kernels.adapters import PANEL, AdapterPool, Factors, panels

logger = logging.getLogger(__name__)


class AdapterLoader:
    """One file is in host memory at a time. The queue has at most one load for each slot."""

    def __init__(self, settings: EngineSettings, spec: ModelSpec, device: Device) -> None:
        slots, rank, kernels = settings.max_loras, settings.max_lora_rank, device.kernels
        self._reader, self._device = PeftReader(spec, rank), device
        modules = self._reader.modules
        size = rank * sum(panels(it.inputs) + panels(it.width) for it in modules)
        dtype = kernels.adapter_format.dtype
        if (needed := slots * size * PANEL * dtype.itemsize) > device.total_bytes() / 2:
            raise StartupError(
                f"Room for {slots} adapters of rank {rank} takes {needed / 2**30:.1f} GiB, over "
                f"half of the memory of {device.name}. Lower max_loras or max_lora_rank."
            )
        self.pool = AdapterPool(
            kernels.allocate((slots, size, PANEL), dtype),
            torch.zeros(slots, len(modules), 2, dtype=torch.int32, device=kernels.device),
            rank,
        )
        self._thread = ThreadPoolExecutor(1, "warmkv-adapters")

    def load(self, slot: int, adapter: Adapter) -> Future[None]:
        return self._thread.submit(self._load, slot, adapter)

    def _load(self, slot: int, adapter: Adapter) -> None:
        started, folder = time.monotonic(), Path(adapter.source)
        if adapter.commit:
            folder = Checkpoint(adapter.source, adapter.commit).download(FILES)
        files = self._reader.read(folder)
        if files.digest != adapter.digest:
            raise AdapterError("Its files have changed since the request began. Send it again.")
        # A step in flight may still read the slot, for a request that has ended since.
        with self._device.beside_steps():
            self.pool.write(slot, (Factors(*it) if it else None for it in files.factors()))
        seconds = time.monotonic() - started
        logger.info("Loaded adapter %r (%s) in %.2f s.", adapter.name, adapter.digest[:8], seconds)
