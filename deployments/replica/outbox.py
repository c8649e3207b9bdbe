"""Carries a replica's tokens to the ingresses. One message serves all of an ingress's streams."""

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from warmkv.engine.scheduler.request import Update

Streams = list[list[Update]]  # each inner list is one stream's


class Outbox:
    """An ingress has one message in flight. What is sent meanwhile gathers for the next."""

    def __init__(self, post: Callable[[str, Streams], Awaitable[None]]) -> None:
        self._post = post
        self._gathering: dict[str, tuple[Streams, asyncio.Task[None]]] = {}  # by ingress
        self._in_flight: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def send(self, ingress: str, updates: list[Update]) -> None:
        """Returns once the ingress has them. After an error, sending more would leave a gap."""
        if ingress not in self._gathering:
            self._gathering[ingress] = [], asyncio.create_task(self._post_in_turn(ingress))
        streams, posting = self._gathering[ingress]
        streams.append(updates)
        await asyncio.shield(posting)

    async def _post_in_turn(self, ingress: str) -> None:
        async with self._in_flight.setdefault(ingress, asyncio.Lock()):
            streams, _ = self._gathering.pop(ingress)
            await self._post(ingress, streams)
