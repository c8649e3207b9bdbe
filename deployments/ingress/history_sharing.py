"""Tells the other ingresses which prefixes this one has seen."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable

from warmkv.deployments.ingress.model_fleet import ModelFleet
from warmkv.deployments.messages import ChannelError, SeenPrefixes
from warmkv.deployments.metrics.scrape import States
from warmkv.deployments.ray_compat import INGRESS
from warmkv.deployments.routing.fleet_history import SHARING_PERIOD_S
from warmkv.deployments.side_channel import SideChannel

PATIENCE_S = 5.0  # an ingress that takes longer misses that news


async def share_history(
    fleets: Callable[[], Iterable[ModelFleet]],
    channel: SideChannel,
    read_states: Callable[[], Awaitable[States]],
) -> None:
    """Runs for as long as the ingress does."""
    while True:
        await asyncio.sleep(SHARING_PERIOD_S)
        messages = [
            SeenPrefixes(fleet.plan.model_version, fleet.plan.deployment, news)
            for fleet in fleets()
            if (news := fleet.placer.history.take_news())
        ]
        if not messages:
            continue
        with contextlib.suppress(ChannelError, TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                ingresses = (await read_states()).get(INGRESS)
                others = set(ingresses.running if ingresses else ()) - {channel.address}
                telling = (channel.tell(other, it) for other in others for it in messages)
                await asyncio.gather(*telling, return_exceptions=True)
