"""Spreads a burst of requests over many rounds of the event loop.

The loop runs all that is ready before it looks at its sockets again. If a whole burst began in one
round, then `/health`, the running streams and other tenants would wait for all of it at each stage.
"""

import asyncio
from collections import Counter, defaultdict

from warmkv.engine.errors import OverloadedError

# For each tenant.
STARTS_PER_ROUND = 16
MAX_WAITING = 1024


class Pacer:
    def __init__(self) -> None:
        self._starts: dict[str, asyncio.Semaphore]  # by tenant
        self._starts = defaultdict(lambda: asyncio.Semaphore(STARTS_PER_ROUND))
        self._waiting = Counter[str]()

    async def wait(self, tenant: str) -> None:
        """Returns at once, unless the tenant has had its share of this round."""
        if self._waiting[tenant] >= MAX_WAITING:
            raise OverloadedError(f"{MAX_WAITING} of your requests wait to be read.")
        starts = self._starts[tenant]
        self._waiting[tenant] += 1
        try:
            await starts.acquire()
        finally:
            self._waiting[tenant] -= 1
        asyncio.get_running_loop().call_soon(starts.release)
