"""How `warmkv serve` stops: running requests get their time, and then the KV store."""

import asyncio
import contextlib

from warmkv.deployments import ray_compat
from warmkv.deployments.messages import ChannelError, EndRequests
from warmkv.deployments.readiness import POLL_S
from warmkv.deployments.side_channel import SideChannel

DRAIN_S = 10.0


async def drain(app: str, *, has_store: bool) -> None:
    print(f"Stopping. Running requests get {DRAIN_S:g} s to finish.", flush=True)
    with contextlib.suppress(ChannelError):  # without the controller, nothing can be waited for
        # Now, since Serve lists no replica of an application that it is deleting.
        states = await ray_compat.deployment_states(app)
        states.pop(ray_compat.INGRESS, None)
        replicas = [address for state in states.values() for address in state.replicas]
        await ray_compat.begin_deletion(app)
        if await _is_gone_within(app, DRAIN_S) or not (has_store and replicas):
            return
        from warmkv.engine.store.store import FLUSH_DEADLINE_S

        print("Writing the KV store.", flush=True)
        # A replica writes what its store lacks only once it has no requests.
        telling = (SideChannel.tell(replica, EndRequests()) for replica in replicas)
        await asyncio.gather(*telling, return_exceptions=True)
        await _is_gone_within(app, FLUSH_DEADLINE_S)


async def _is_gone_within(app: str, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while await ray_compat.has_application(app):
                await asyncio.sleep(POLL_S)
            return True
    return False
