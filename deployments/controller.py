"""What Serve's controller knows about the Engine replicas. Asking wakes none of them."""

import asyncio
import functools
import re
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from warmkv.deployments.side_channel import SERVE_NAMESPACE, ChannelError

ENGINE = "Engine"
INGRESS = "Ingress"
TIMEOUT_S = 10.0


@dataclass(frozen=True)
class DeploymentState:
    wanted: int
    replicas: dict[str, str]  # Serve's state by address: STARTING, RUNNING, STOPPING and so on
    failure: str | None  # why replicas cannot start
    # By address, how long each replica that has no process yet has waited for a GPU or cores.
    unplaced_s: dict[str, float] = field(default_factory=dict)

    @property
    def running(self) -> list[str]:
        return [address for address, state in self.replicas.items() if state == "RUNNING"]

    @property
    def unplaced_for_s(self) -> float:
        """The longest wait of a replica that is still wanted."""
        waits = (
            s for address, s in self.unplaced_s.items() if self.replicas[address] == "STARTING"
        )
        return max(waits, default=0)


async def deployment_states(app: str) -> dict[str, DeploymentState]:
    """By deployment name. Raises `ChannelError` when the controller does not answer."""
    details = await _ask("get_serve_instance_details")
    deployments = details["applications"].get(app, {}).get("deployments", {})
    return {
        name: DeploymentState(
            deployment["target_num_replicas"],
            {replica["actor_name"]: replica["state"] for replica in deployment["replicas"]},
            start_failure(deployment["message"]),
            {
                replica["actor_name"]: time.time() - replica["start_time_s"]
                for replica in deployment["replicas"]
                if replica.get("pid") is None and replica["state"] in ("STARTING", "STOPPING")
            },
        )
        for name, deployment in deployments.items()
    }


def reserved_cpus() -> float | None:
    """What each replica of an earlier config has. None at a first start, or while it sleeps."""
    details: Any
    try:
        details = ray.get(_controller().get_serve_instance_details.remote(), timeout=TIMEOUT_S)
    except (RayError, ValueError):
        return None
    for app in details["applications"].values():
        if (engines := app["deployments"].get(ENGINE)) and engines["target_num_replicas"]:
            return float(engines["deployment_config"]["ray_actor_options"].get("num_cpus", 0))
    return None


async def http_host() -> str:
    host: str = (await _ask("get_http_config")).host
    return host


def start_failure(status_message: str) -> str | None:
    """The cause in a deployment's status message, without the traceback around it."""
    if "failed to start" not in status_message:
        return None
    if ours := re.search(r"\bStartupError: (.*)", status_message):
        return ours[1]
    return status_message.strip().splitlines()[-1]


async def _ask(method: str) -> Any:
    try:
        async with asyncio.timeout(TIMEOUT_S):
            return await getattr(_controller(), method).remote()
    except (RayError, ValueError, TimeoutError) as error:
        raise ChannelError("Ray Serve's controller does not answer.") from error


@functools.cache
def _controller() -> "ActorHandle[Any]":
    return ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace=SERVE_NAMESPACE)
