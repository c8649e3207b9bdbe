"""Every use of a name, format or message that Ray keeps private. A test pins them.

A replica's address is its actor's name. Asking the controller wakes no replica.
"""

import asyncio
import functools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import ReplicaID

from warmkv.deployments.messages import ChannelError

SERVE_NAMESPACE = "serve"
CONTROLLER = "SERVE_CONTROLLER_ACTOR"
ENGINE = "Engine"
INGRESS = "Ingress"
TIMEOUT_S = 10.0
# Resources that put an actor on the head, the one node that no autoscaler removes.
ON_HEAD = {"node:__internal_head__": 0.001}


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


def own_address() -> str:
    return ray.get_runtime_context().get_actor_name() or ""


def address_of(replica_id: ReplicaID) -> str:
    return replica_id.to_full_id_str()


def replica_name(address: str) -> str:
    """The id that Ray's own logs and status show. An address is `PREFIX::app#deployment#id`."""
    return address.rpartition("#")[2]


async def run_in_replica(
    address: str, function: Callable[[Any, Any], None], argument: object, *, timeout_s: float
) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            await _actor(address).__ray_call__.remote(function, argument)
    except (RayError, ValueError, TimeoutError) as error:
        cause = type(error).__name__
        raise ChannelError(f"{replica_name(address)} could not be reached: {cause}.") from error


def start_router(handle: DeploymentHandle[Any], method: str) -> DeploymentHandle[Any]:
    """Start the handle's router now, on this event loop. Returns a handle that calls `method`."""
    handle._init(_run_router_in_separate_loop=False)
    # Over gRPC, Serve would learn that a replica has accepted a call only when the call ends.
    return handle.options(method_name=method, _by_reference=True)


async def deployment_states(app: str) -> dict[str, DeploymentState]:
    """By deployment name. Raises `ChannelError` when the controller does not answer."""
    details = (await _ask(lambda it: it.get_serve_instance_details))["applications"].get(app, {})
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
            len(replicas), {address_of(it.replica_id): "RUNNING" for it in replicas}, None
        )
        for deployment, replicas in (await _ask(lambda it: it._all_running_replicas)).items()
        if deployment.app_name == app and replicas
    }
    if details.get("status") == "DEPLOY_FAILED":  # and until the next config, none is woken
        states.setdefault(ENGINE, DeploymentState(0, {}, _last_line(details["message"])))
    return states


def reserved_cpus() -> float | None:
    """What each replica of the config before has. None at a first start, or while it sleeps."""
    try:
        it = _actor(CONTROLLER)
        asked = (
            it.get_serve_instance_details,
            it.list_deployments_internal,
            it._all_running_replicas,
        )
        details, configs, running = ray.get([one.remote() for one in asked], timeout=TIMEOUT_S)
    except (RayError, ValueError):
        return None
    # Serve does not tell a builder its application, but lists that one without deployments.
    apps = details["applications"]
    ours = [name for name, app in apps.items() if not app["deployments"]] or list(apps)
    for deployment, (config, _) in configs.items():
        if deployment.name == ENGINE and deployment.app_name in ours and running.get(deployment):
            return float(config.replica_config.ray_actor_options["num_cpus"])
    return None


async def begin_deletion(app: str) -> None:
    """`serve.delete` waits, and on a thread that outlives the cluster it starts a new one."""
    await _ask(lambda it: it.delete_apps, [app])


async def has_application(app: str) -> bool:
    return app in (await _ask(lambda it: it.get_serve_instance_details))["applications"]


async def http_address() -> tuple[str, int]:
    options = await _ask(lambda it: it.get_http_config)
    return options.host, options.port


def start_failure(status_message: str) -> str | None:
    """The cause in a deployment's status message, without the traceback around it."""
    if "failed to start" not in status_message:
        return None
    if ours := re.search(r"\bStartupError: (.*)", status_message):
        return ours[1]
    return _last_line(status_message)


def _last_line(message: str) -> str:
    return message.strip().rpartition("\n")[2]


async def _ask(method: Callable[[Any], Any], *arguments: object) -> Any:
    try:
        async with asyncio.timeout(TIMEOUT_S):
            return await method(_actor(CONTROLLER)).remote(*arguments)
    except (RayError, ValueError, TimeoutError) as error:
        raise ChannelError("Ray Serve's controller does not answer.") from error


@functools.lru_cache(maxsize=1024)
def _actor(name: str) -> Any:
    return ray.get_actor(name, namespace=SERVE_NAMESPACE)
