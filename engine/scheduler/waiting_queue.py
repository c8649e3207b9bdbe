"""Sequences that hold no blocks yet, in the order in which they should get some."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Set
from itertools import islice, takewhile

from warmkv.engine.scheduler.sequence import Sequence


class WaitingQueue:
    """Within a tenant by priority, then by arrival; between tenants, whoever runs the fewest."""

    def __init__(self) -> None:
        # Tenants stand in the order of their last turn. None has an empty line.
        self._lines: dict[str, OrderedDict[Sequence, None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __iter__(self) -> Iterator[Sequence]:
        for line in self._lines.values():
            yield from line

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        line = self._lines.setdefault(sequence.request.tenant, OrderedDict())
        priority = sequence.request.priority

        def gives_way(other: Sequence) -> bool:
            return not first and other.request.priority > priority and not other.has_started

        behind = list(takewhile(gives_way, reversed(line)))
        line[sequence] = None
        line.move_to_end(sequence, last=not first)
        for other in reversed(behind):
            line.move_to_end(other)

    def remove(self, sequence: Sequence, *, had_turn: bool = False) -> None:
        tenant = sequence.request.tenant
        line = self._lines[tenant]
        del line[sequence]
        if not line:
            del self._lines[tenant]
        elif had_turn:
            self._lines[tenant] = self._lines.pop(tenant)

    def in_turn(self, running: Counter[str], closed: Set[str], depth: int) -> Iterator[Sequence]:
        """Offer each tenant's first `depth` sequences once, or until the tenant is in `closed`.

        `running` counts by tenant. It and `closed` may grow between offers.
        """
        lines = {tenant: islice(line, depth) for tenant, line in self._lines.items()}
        while lines:
            tenant = min(lines, key=running.__getitem__)
            if tenant not in closed and (sequence := next(lines[tenant], None)):
                yield sequence
            else:
                del lines[tenant]
