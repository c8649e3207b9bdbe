"""Bounds the requests of one ingress that wait for their first token, fairly between tenants."""

from warmkv.deployments.ingress.attempt import Attempt
from warmkv.engine.errors import OverloadedError


class AdmissionQueue:
    """When it is full, the tenant with the most waiting loses its newest request."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._lines: dict[str, dict[Attempt, None]] = {}  # by tenant, oldest first; none is empty

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def enter(self, attempt: Attempt) -> None:
        """Take a slot, or raise `OverloadedError`. One that loses its slot gets that by inbox."""
        tenant = attempt.request.tenant
        if len(self) >= self._slots:
            error = OverloadedError(
                f"The server is overloaded: {self._slots} requests are waiting."
            )
            longest = max(self._lines.values(), key=len)
            if len(longest) <= len(self._lines.get(tenant, ())) + 1:
                raise error
            longest.popitem()[0].inbox.put_nowait(error)
        self._lines.setdefault(tenant, {})[attempt] = None

    def leave(self, attempt: Attempt) -> None:
        """Give up the slot, if the attempt still has it."""
        if attempt in (line := self._lines.get(attempt.request.tenant, {})):
            del line[attempt]
            if not line:
                del self._lines[attempt.request.tenant]
