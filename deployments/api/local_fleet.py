"""One engine in this process, in the place of a fleet."""

from warmkv.engine.frontend.async_engine import AsyncEngine


class LocalFleet(AsyncEngine):
    def replica_of(self, request_id: str) -> str:
        return "local"

    async def check_health(self) -> None:
        self.loop.check_health()
