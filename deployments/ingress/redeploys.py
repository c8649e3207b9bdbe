"""Has the application built again when an unchanged config is deployed.

Serve would do nothing, but the files that the config names may have changed.
"""

import asyncio
import contextlib

from ray import serve

from warmkv.deployments.messages import ChannelError
from warmkv.deployments.ray_compat import build_again, last_deployed_at

PERIOD_S = 1.0
# Added to `args`, since only a change there makes Serve call the builder, which drops it.
REDEPLOYED_AT = "redeployed_at"


async def watch_for_redeploys(app: str) -> None:
    """Runs for as long as the ingress does. Only the first of several acts."""
    seen: float | None = None
    while True:
        if serve.get_replica_context().rank.rank != 0:
            seen = None
        else:
            with contextlib.suppress(ChannelError):
                deployed_at = await last_deployed_at(app)
                if seen not in (None, deployed_at):
                    await build_again(app, {REDEPLOYED_AT: deployed_at})
                seen = deployed_at
        await asyncio.sleep(PERIOD_S)
