"""Which adapters one replica serves, and what keeping them costs."""

from collections import Counter

from prometheus_client import Metric

from warmkv.deployments.metrics.instruments import Instruments, reading
from warmkv.engine.scheduler.adapter_slots import AdapterSlots, Slot
from warmkv.engine.scheduler.sequence import Chunk

MAX_NAMES = 64  # later names share one label, since a `lora_dir` may see any number of them
OTHER = "(other)"
STATES = ("free", "loading", "cached", "in_use")


class AdapterMetrics:
    """`observe` runs on the step loop, and `collect` never waits for it."""

    def __init__(self, slots: AdapterSlots) -> None:
        self._slots, self._names = slots, set[str]()
        self._instruments = Instruments()
        self._requests = self._instruments.counter(
            "adapter_requests", "Started requests for an adapter.", adapter=[OTHER]
        )

    def observe(self, plan: list[Chunk]) -> None:
        for chunk in plan:
            if chunk.starts_sequence and (adapter := chunk.sequence.request.adapter):
                if len(self._names) < MAX_NAMES:
                    self._names.add(adapter.name)
                self._requests.labels(adapter.name if adapter.name in self._names else OTHER).inc()

    def collect(self) -> list[Metric]:
        slots = self._slots
        states = dict.fromkeys(STATES, 0) | Counter(map(_state, slots.slots))
        loads = {"loaded": slots.loads, "failed": slots.failed_loads}
        return [
            *self._instruments.collect(),
            reading("adapter_slots", "Places for adapters in memory.", states, "state"),
            reading("adapter_loads_total", "Adapters read into a slot.", loads, "result"),
            reading("adapter_evictions_total", "Adapters given up for room.", slots.evictions),
        ]


def _state(slot: Slot) -> str:
    if slot.load:
        return "loading"
    if slot.holders:
        return "in_use"
    return "cached" if slot.adapter else "free"
