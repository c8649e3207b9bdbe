"""Keeps finished responses in memory, for `previous_response_id` and retrieval."""

import asyncio
from collections import Counter, OrderedDict
from typing import NamedTuple, Protocol

MAX_RESPONSE_BYTES = 16 * 2**20  # a conversation that has grown past this is no longer stored
_OVERHEAD_BYTES = 512  # of an entry, beside its JSON


class StoredResponse(NamedTuple):
    """Each has its whole conversation, so it does not depend on earlier ones staying."""

    response: bytes  # JSON
    inputs: bytes  # a JSON list: the items of all earlier turns, then the request's own

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.inputs) + _OVERHEAD_BYTES


class Bounds(NamedTuple):
    size_bytes: float
    age_s: float


class ResponseStore(Protocol):
    async def put(self, tenant: str, key: str, stored: StoredResponse, bounds: Bounds) -> bool:
        """Whether it is now stored. It raises nothing: an answer does not fail for this."""

    async def get(self, tenant: str, key: str) -> StoredResponse | None: ...

    async def delete(self, tenant: str, key: str) -> bool: ...


class _Entry(NamedTuple):
    stored: StoredResponse
    expiry: asyncio.TimerHandle


class MemoryResponseStore:
    """When it is full, the tenant that holds the most loses its oldest."""

    def __init__(self) -> None:
        self._entries: dict[str, OrderedDict[str, _Entry]] = {}  # by tenant; none is empty
        self._bytes = Counter[str]()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    async def put(self, tenant: str, key: str, stored: StoredResponse, bounds: Bounds) -> bool:
        if stored.size_bytes > min(bounds.size_bytes, MAX_RESPONSE_BYTES):
            return False
        self._remove(tenant, key)
        expiry = asyncio.get_running_loop().call_later(bounds.age_s, self._remove, tenant, key)
        self._entries.setdefault(tenant, OrderedDict())[key] = _Entry(stored, expiry)
        self._bytes[tenant] += stored.size_bytes
        while self._bytes.total() > bounds.size_bytes:
            [(largest, _)] = self._bytes.most_common(1)
            self._remove(largest, next(iter(self._entries[largest])))
        return key in self._entries.get(tenant, ())

    async def get(self, tenant: str, key: str) -> StoredResponse | None:
        entries = self._entries.get(tenant)
        return entries[key].stored if entries and key in entries else None

    async def delete(self, tenant: str, key: str) -> bool:
        return self._remove(tenant, key)

    def _remove(self, tenant: str, key: str) -> bool:
        if key not in self._entries.get(tenant, ()):
            return False
        stored, expiry = self._entries[tenant].pop(key)
        expiry.cancel()
        self._bytes[tenant] -= stored.size_bytes
        if not self._entries[tenant]:
            del self._entries[tenant], self._bytes[tenant]
        return True
