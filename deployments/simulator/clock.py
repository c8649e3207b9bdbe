"""Virtual time."""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import count

Process = Iterator[float]  # yields the seconds for which it sleeps


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def time(self) -> float:
        return self.now

    def at(self, time: float, action: Callable[[], object]) -> None:
        heappush(self._events, (max(time, self.now), next(self._order), action))

    def start(self, process: Process) -> None:
        """Run `process` up to its first sleep now, and the rest in due time."""
        sleep_s = next(process, None)
        if sleep_s is not None:
            self.at(self.now + sleep_s, lambda: self.start(process))

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self.now, _, action = heappop(self._events)
            action()
