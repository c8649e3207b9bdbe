"""Bounds the requests of one ingress that wait for their first token, fairly between tenants."""

from warmkv.deployments.ingress.attempt import Attempt
from warmkv.engine.errors import OverloadedError


class AdmissionQueue:
    """When it is full, the tenant with the most waiting loses its newest request."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._lines: dict[str, dict[Attempt, None]] = {}  # by tenant, oldest first; none is empty

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def refusal(self, tenant: str, ahead: int = 0) -> OverloadedError | None:
        """What `enter` would raise after `ahead` more of the tenant's. Any thread may ask."""
        lengths = list(map(len, self._lines.copy().values()))
        own = len(self._lines.get(tenant, ())) + ahead
        is_full = sum(lengths) + ahead >= self.slots
        return self._error() if is_full and max(lengths, default=0) <= own + 1 else None

    def enter(self, attempt: Attempt) -> None:
        """Take a slot, or raise `OverloadedError`. One that loses its slot gets that by inbox."""
        tenant = attempt.request.tenant
        if refusal := self.refusal(tenant):
            raise refusal
        if len(self) >= self.slots:
            max(self._lines.values(), key=len).popitem()[0].inbox.put_nowait(self._error())
        self._lines.setdefault(tenant, {})[attempt] = None

    def leave(self, attempt: Attempt) -> None:
        """Give up the slot, if the attempt still has it."""
        if attempt in (line := self._lines.get(attempt.request.tenant, {})):
            del line[attempt]
            if not line:
                del self._lines[attempt.request.tenant]

    def _error(self) -> OverloadedError:
        return OverloadedError(f"The server is overloaded: {self.slots} requests are waiting.")
