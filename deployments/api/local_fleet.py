"""One engine in this process, in the place of a fleet."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from warmkv.deployments.api.contract import Delivery
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.scheduler.request import Request


class LocalFleet:
    def __init__(self, engine: AsyncEngine) -> None:
        self.engine = engine

    async def stream(self, request: Request) -> AsyncGenerator[Delivery, None]:
        async with aclosing(self.engine.stream(request)) as stream:
            async for updates in stream:
                yield Delivery("local", updates)

    def refusal(self, tenant: str, *, ahead: int) -> None:
        """Its caller bounds the requests."""

    async def check_health(self) -> None:
        self.engine.loop.check_health()

    async def reset_cache(self, tenant: str, *, with_store: bool) -> bool:
        return await self.engine.forget(tenant)
