"""A fleet in which prompts that begin alike have that beginning scored once."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from warmkv.deployments.api.contract import Delivery, Fleet
from warmkv.engine.errors import OverloadedError
from warmkv.engine.frontend.score_cache import ScoreCache
from warmkv.engine.scheduler.request import Request


class ScoreSharingFleet:
    def __init__(self, fleet: Fleet, cache: ScoreCache | None = None) -> None:
        self._fleet, self._cache = fleet, cache or ScoreCache()

    def stream(self, request: Request) -> AsyncGenerator[Delivery, None]:
        return self._score(request) if request.scores_prompt else self._fleet.stream(request)

    def refusal(self, tenant: str, *, ahead: int) -> OverloadedError | None:
        return self._fleet.refusal(tenant, ahead=ahead)

    async def check_health(self) -> None:
        await self._fleet.check_health()

    async def reset_cache(self, tenant: str, *, with_store: bool) -> bool:
        is_whole = self._cache.forget(tenant)
        return await self._fleet.reset_cache(tenant, with_store=with_store) and is_whole

    async def _score(self, request: Request) -> AsyncGenerator[Delivery, None]:
        scoring = self._cache.begin(request)
        try:
            if scoring.source:
                await asyncio.wrap_future(scoring.source.ended)
            async with aclosing(self._fleet.stream(scoring.remainder(request))) as deliveries:
                async for delivery in deliveries:
                    self._cache.end(scoring, delivery.updates[0])
                    yield delivery
        finally:
            self._cache.end(scoring, None)
