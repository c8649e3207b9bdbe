"""Bounds the requests of one ingress that wait for their first token, fairly between tenants."""

from collections.abc import Callable

from warmkv.deployments.api.contract import OverloadedError

TurnAway = Callable[[OverloadedError], None]


class WaitingRoom:
    """When it is full, the tenant with the most waiting loses its newest request."""

    def __init__(self, seats: int) -> None:
        self._seats = seats
        self._lines: dict[str, dict[str, TurnAway]] = {}  # oldest first; none is empty

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def enter(self, tenant: str, request_id: str, turn_away: TurnAway) -> None:
        """Take a seat, or raise `OverloadedError`. `turn_away` is called if the seat is lost."""
        if len(self) >= self._seats:
            refusal = OverloadedError(
                f"The server is overloaded: {self._seats} requests are waiting."
            )
            longest = max(self._lines.values(), key=len)
            if len(longest) <= len(self._lines.get(tenant, ())) + 1:
                raise refusal
            longest.popitem()[1](refusal)
        self._lines.setdefault(tenant, {})[request_id] = turn_away

    def leave(self, tenant: str, request_id: str) -> None:
        """Give up the seat, if the request still has it."""
        line = self._lines.get(tenant, {})
        if line.pop(request_id, None) and not line:
            del self._lines[tenant]
