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
    details = (await _ask("get_serve_instance_details"))["applications"].get(app, {})
    if not (deployments := details.get("deployments")):
        return await _states_between_configs(app, details)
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


async def _states_between_configs(app: str, details: dict[str, Any]) -> dict[str, DeploymentState]:
    """Serve lists no deployment while it builds a new config, or after it has refused one."""
    states = {
        deployment.name: DeploymentState(
            len(replicas), {it.replica_id.to_full_id_str(): "RUNNING" for it in replicas}, None
        )
        for deployment, replicas in (await _ask("_all_running_replicas")).items()
        if deployment.app_name == app and replicas
    }
    if details.get("status") == "DEPLOY_FAILED":  # and until the next config, none is woken
        states.setdefault(ENGINE, DeploymentState(0, {}, _last_line(details["message"])))
    return states


def reserved_cpus() -> float | None:
    """What each replica of the config before has. None at a first start, or while it sleeps."""
    try:
        methods = "get_serve_instance_details", "list_deployments_internal", "_all_running_replicas"
        answers = [getattr(_controller(), method).remote() for method in methods]
        details, configs, running = ray.get(answers, timeout=TIMEOUT_S)
    except (RayError, ValueError):
        return None
    # Serve does not tell a builder its application, but lists that one without deployments.
    apps = details["applications"]
    ours = [name for name, app in apps.items() if not app["deployments"]] or list(apps)
    for deployment, (config, _) in configs.items():
        if deployment.name == ENGINE and deployment.app_name in ours and running.get(deployment):
            return float(config.replica_config.ray_actor_options["num_cpus"])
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
    return _last_line(status_message)


def _last_line(message: str) -> str:
    return message.strip().rpartition("\n")[2]


async def _ask(method: str) -> Any:
    try:
        async with asyncio.timeout(TIMEOUT_S):
            return await getattr(_controller(), method).remote()
    except (RayError, ValueError, TimeoutError) as error:
        raise ChannelError("Ray Serve's controller does not answer.") from error


@functools.cache
def _controller() -> "ActorHandle[Any]":
    return ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace=SERVE_NAMESPACE)
