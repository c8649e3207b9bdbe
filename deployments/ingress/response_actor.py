"""The one response store of an application: a Ray actor, which outlives any ingress.

The first response that is stored starts it, and it ends once it has been empty for a while.
It runs on the head node, since a worker may be scaled away.
"""

import asyncio
import logging
from collections import Counter
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from warmkv.deployments.api.contract import UnavailableError
from warmkv.deployments.api.response_store import Bounds, MemoryResponseStore, StoredResponse
from warmkv.deployments.ray_compat import ON_HEAD

logger = logging.getLogger(__name__)

CALL_TIMEOUT_S = 30.0
IDLE_S = 600.0
EVENTS = ("stored", "not_stored", "found", "not_found")


class ResponseActor(MemoryResponseStore):
    _watch: asyncio.Task[None] | None = None

    async def put(self, tenant: str, key: str, stored: StoredResponse, bounds: Bounds) -> bool:
        self._watch = self._watch or asyncio.create_task(self._end_when_empty())
        return await super().put(tenant, key, stored, bounds)

    async def _end_when_empty(self) -> None:
        await asyncio.sleep(IDLE_S)
        while not self.is_empty:
            await asyncio.sleep(IDLE_S)
        ray.kill(ray.get_runtime_context().current_actor)


class RayResponseStore:
    """The API's `ResponseStore`."""

    def __init__(self, app: str) -> None:
        self._name = f"warmkv-responses:{app}"
        self._actor: Any = None
        self.events = Counter(dict.fromkeys(EVENTS, 0))

    async def put(self, tenant: str, key: str, stored: StoredResponse, bounds: Bounds) -> bool:
        try:
            is_stored = bool(await self._call("put", tenant, key, stored, bounds))
        except UnavailableError as error:
            logger.warning("A response is not stored. %s", error)
            is_stored = False
        self.events["stored" if is_stored else "not_stored"] += 1
        return is_stored

    async def get(self, tenant: str, key: str) -> StoredResponse | None:
        stored: StoredResponse | None = await self._call("get", tenant, key)
        self.events["found" if stored else "not_found"] += 1
        return stored

    async def delete(self, tenant: str, key: str) -> bool:
        return bool(await self._call("delete", tenant, key))

    async def _call(self, method: str, *arguments: object) -> Any:
        """None if there is no store, and nothing to put into one."""
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                while True:
                    actor = self._actor or await asyncio.to_thread(self._find, method == "put")
                    self._actor = actor
                    try:
                        return actor and await getattr(actor, method).remote(*arguments)
                    except RayActorError:  # it has ended, and what it held is lost
                        self._actor = None
                        await asyncio.sleep(0.1)
        except (RayError, TimeoutError) as error:
            cause = type(error).__name__  # Ray's own message may quote the arguments
            raise UnavailableError(f"The response store does not answer: {cause}.") from None

    def _find(self, creates: bool) -> Any:
        if creates:
            actor: Any = ray.remote(ResponseActor)
            options = {"name": self._name, "lifetime": "detached", "num_cpus": 0}
            return actor.options(**options, resources=ON_HEAD, get_if_exists=True).remote()
        try:
            return ray.get_actor(self._name)
        except ValueError:
            return None
