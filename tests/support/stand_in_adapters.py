"""Adapter slots for a stand-in engine. A load ends when the test says so."""

from concurrent.futures import Future

from warmkv.engine.scheduler.adapter_slots import AdapterSlots
from warmkv.engine.scheduler.request import Adapter


def stand_in_adapter(name, size_bytes=1000):
    return Adapter(name, f"digest-of-{name}", size_bytes, name)


class StandInAdapters(AdapterSlots):
    """`misreads` are the requests that computed with a slot which lacked their adapter."""

    def __init__(self, engine, count, clock=lambda: 0):
        super().__init__(count, self._begin, clock)
        self.contents, self.pending, self.misreads = {}, [], []
        engine.scheduler.adapters, launch = self, engine.runner.launch

        def checked_launch(plan):
            for sequence in (chunk.sequence for chunk in plan if chunk.sequence.request.adapter):
                if self.contents[sequence.adapter_slot.index] != sequence.request.adapter:
                    self.misreads.append(sequence.request.id)
            return launch(plan)

        engine.runner.launch = checked_launch

    def _begin(self, slot, adapter):
        self.contents[slot] = None
        self.pending.append((slot, adapter, future := Future()))
        return future

    def finish_load(self, index=0, error=None):
        slot, adapter, future = self.pending.pop(index)
        if error:
            future.set_exception(error)
        else:
            self.contents[slot] = adapter
            future.set_result(None)
        return adapter

    def wait(self, timeout_s):
        pass
