"""Which adapters are in a device's memory, and who holds them.

A slot is written only while nobody computes with it, and is found by the digest of its content.
So a sequence sees one version of its adapter, whatever happens to the files.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from warmkv.engine.errors import AdapterError, AuditError
from warmkv.engine.scheduler.request import Adapter

logger = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 120.0


@dataclass(slots=True, eq=False)
class Slot:
    index: int
    adapter: Adapter | None = None
    holders: int = 0  # running sequences
    load: Future[None] | None = None  # until `poll` has seen its end; nothing else may write then
    deadline: float = 0.0
    error: str | None = None  # for the user

    @property
    def is_ready(self) -> bool:
        return self.load is None and self.error is None


class AdapterSlots:
    """Only `wait` waits. A load counts as ended from the `poll` that sees it, never in between."""

    def __init__(
        self, count: int, load: Callable[[int, Adapter], Future[None]], clock: Callable[[], float]
    ) -> None:
        self._load, self._clock = load, clock
        self.slots = [Slot(index) for index in range(count)]
        self._by_digest: dict[str, Slot] = {}
        self._loading: list[Slot] = []
        self._idle = dict.fromkeys(self.slots)  # the empty, then the least recently used
        self.loads = self.failed_loads = self.evictions = 0

    @property
    def is_loading(self) -> bool:
        return bool(self._loading)

    @property
    def has_room(self) -> bool:
        return bool(self._idle)

    def digests(self) -> frozenset[str]:
        """Of the adapters that are here, or on their way."""
        return frozenset(digest for digest, slot in self._by_digest.items() if not slot.error)

    def can_hold(self, adapter: Adapter, released: Iterable[Slot | None] = ()) -> bool:
        """Now, or once the holds in `released` have ended."""
        if adapter.digest in self._by_digest or self._idle:
            return True
        counts = Counter(filter(None, released))
        return any(slot.holders == count and not slot.load for slot, count in counts.items())

    def hold(self, adapter: Adapter) -> Slot:
        """For an adapter that it `can_hold`. Starts the load, if one is needed."""
        if not (slot := self._by_digest.get(adapter.digest)):
            slot = next(iter(self._idle))
            self.evictions += slot.adapter is not None
            self._empty(slot)
            slot.adapter, self._by_digest[adapter.digest] = adapter, slot
            slot.load = self._load(slot.index, adapter)
            slot.deadline = self._clock() + LOAD_TIMEOUT_S
            self._loading.append(slot)
        self._idle.pop(slot, None)
        slot.holders += 1
        return slot

    def release(self, slot: Slot) -> None:
        slot.holders -= 1
        self._rest_if_unused(slot)

    def poll(self) -> None:
        """A load that is overdue fails its holders, but keeps its slot until it ends."""
        for slot in self._loading[:]:
            assert slot.load
            if slot.load.done():
                self._loading.remove(slot)
                error, slot.load = slot.load.exception(), None
                if error is None:
                    self.loads, slot.error = self.loads + 1, None
                elif not slot.error:
                    self._fail(slot, error)
                self._rest_if_unused(slot)
            elif not slot.error and self._clock() > slot.deadline:
                self._fail(slot, AdapterError(f"It did not load in {LOAD_TIMEOUT_S:g} s."))

    def wait(self, timeout_s: float) -> None:
        wait([slot.load for slot in self._loading if slot.load], timeout_s, FIRST_COMPLETED)

    def audit(self, held: Iterable[Slot]) -> None:
        """`held` has the slot of each running sequence with an adapter."""
        counts = Counter(held)
        for slot in self.slots:
            if slot.holders != counts[slot]:
                raise AuditError(f"adapter slot {slot.index} has lost count of its holders")
            if (slot in self._idle) == bool(slot.holders or slot.load):
                raise AuditError(f"adapter slot {slot.index} is both idle and in use, or neither")
        if self._by_digest != {it.adapter.digest: it for it in self.slots if it.adapter}:
            raise AuditError("the index of adapters does not match their slots")

    def _fail(self, slot: Slot, error: BaseException) -> None:
        assert slot.adapter
        is_expected = isinstance(error, AdapterError)
        slot.error = str(error) if is_expected else f"Loading failed: {type(error).__name__}."
        self.failed_loads += 1
        trace = None if is_expected else error
        logger.error("Adapter %r did not load. %s", slot.adapter.name, slot.error, exc_info=trace)

    def _rest_if_unused(self, slot: Slot) -> None:
        if slot.holders or slot.load:
            return
        if slot.error:
            self._empty(slot)
            self._idle = {slot: None} | self._idle
        else:
            self._idle[slot] = None

    def _empty(self, slot: Slot) -> None:
        if slot.adapter:
            del self._by_digest[slot.adapter.digest]
        slot.adapter = slot.error = None
