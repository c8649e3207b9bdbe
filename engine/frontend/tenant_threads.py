"""Threads that are each tenant's own, so that its slow work, even if abandoned, delays no other."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

THREADS_PER_TENANT = 2


class TenantThreads:
    def __init__(self, each: int = THREADS_PER_TENANT) -> None:
        self._pools: dict[str, ThreadPoolExecutor]  # by tenant
        self._pools = defaultdict(lambda: ThreadPoolExecutor(each))

    async def run(self, tenant: str, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._pools[tenant].submit(work, *arguments))
