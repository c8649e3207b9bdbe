"""What Serve's controller knows about the Engine replicas. Asking wakes none of them."""

import asyncio
import functools
import re
from dataclasses import dataclass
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

    @property
    def running(self) -> list[str]:
        return [address for address, state in self.replicas.items() if state == "RUNNING"]


async def deployment_states(app: str) -> dict[str, DeploymentState]:
    """By deployment name. Raises `ChannelError` when the controller does not answer."""
    details = await _ask("get_serve_instance_details")
    deployments = details["applications"].get(app, {}).get("deployments", {})
    return {
        name: DeploymentState(
            deployment["target_num_replicas"],
            {replica["actor_name"]: replica["state"] for replica in deployment["replicas"]},
            start_failure(deployment["message"]),
        )
        for name, deployment in deployments.items()
    }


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
