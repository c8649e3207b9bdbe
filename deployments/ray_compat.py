"""The names, formats and messages that Ray keeps private, but for haproxy.py's. Tests pin them.

A replica's address is its actor's name. Asking the controller wakes no replica.
"""

import asyncio
import contextvars
import functools
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.experimental import internal_kv
from ray.serve._private.common import DeploymentID, ReplicaQueueLengthInfo
from ray.serve._private.config import DeploymentConfig
from ray.serve.generated.serve_pb2 import (  # type: ignore[attr-defined]
    DeploymentStatusInfo,
    StatusOverview,
)
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica
from ray.serve.schema import ServeDeploySchema

from warmkv.deployments.haproxy import PUBLIC_HOST
from warmkv.deployments.messages import ChannelError

SERVE_NAMESPACE = "serve"
CONTROLLER = "SERVE_CONTROLLER_ACTOR"
INGRESS = "Ingress"
TIMEOUT_S = 10.0
BUILD_TIMEOUT_S = 120.0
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


@dataclass(frozen=True)
class Deployed:
    """A deployment of the config before."""

    version: str
    user_config: Any
    cpus: float  # that each replica reserves
    surge_percent: int
    running: int
    has_failed: bool
    model_versions: frozenset[str] = frozenset()  # of the running replicas


class _VersionedConfig(DeploymentConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


class UnaryReplica(RunningReplica):
    """Takes a call without Serve's handshake, by which a full or leaving replica refuses it.

    Ours is never full, and `Replica.generate` refuses a call that comes too late.
    The handshake makes each call a Ray generator. That costs more messages, and as one ends, Ray
    blocks the replica's event loop until the caller answers, even a caller that is dead or frozen.
    """

    def try_send_request(self, pr: PendingRequest, with_rejection: bool) -> Any:
        result: Any = super().try_send_request(pr, with_rejection=False)
        result.get_rejection_response = _accept
        return result


async def _accept() -> ReplicaQueueLengthInfo:
    return ReplicaQueueLengthInfo(accepted=True, num_ongoing_requests=0)


def pin_version(deployment: serve.Deployment, version: str) -> None:
    """Serve replaces the replicas when this changes. Its own choice is a hash of all `args`."""
    fields: dict[str, Any] = dict(deployment._deployment_config) | {"version": version}
    deployment._deployment_config = _VersionedConfig.model_construct(**fields)


def free_resources() -> list[dict[str, float]]:
    """Those of each node."""
    return list(available_resources_per_node().values())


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
            await _submit(_actor(address).__ray_call__, function, argument)
    except (RayError, ValueError, TimeoutError) as error:
        cause = type(error).__name__
        raise ChannelError(f"{replica_name(address)} could not be reached: {cause}.") from error


def start_router(app: str, deployment: str, method: str) -> DeploymentHandle[Any]:
    """A handle that calls `method`. Its router starts now, on this event loop."""
    handle: DeploymentHandle[Any] = DeploymentHandle(deployment, app)
    handle._init(_run_router_in_separate_loop=False)
    # Serve's gRPC costs as much as Ray's own calls, and limits a request's size.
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
    is_refused = details.get("status") == "DEPLOY_FAILED"  # until the next config, none is woken
    return {
        deployment.name: DeploymentState(
            len(replicas),
            {address_of(it.replica_id): "RUNNING" for it in replicas},
            None if replicas else _last_line(details["message"]),
        )
        for deployment, replicas in (await _ask(lambda it: it._all_running_replicas)).items()
        if deployment.app_name == app and (replicas or is_refused)
    }


def deployed_before(args: Mapping[str, Any] | None) -> dict[str, Deployed]:
    """By name, the deployments of the application that is being built from `args`."""
    try:
        it = _actor(CONTROLLER)
    except ValueError:
        return {}
    asked = (it.get_app_configs, it.list_deployments_internal, it._all_running_replicas)
    # An error here fails the build, since a guess would replace replicas that should stay.
    apps, infos, running = ray.get([one.remote() for one in asked], timeout=BUILD_TIMEOUT_S)
    # Serve does not tell a builder its application.
    ours = [name for name, app in apps.items() if app.args == args]
    infos = {key: info for key, (info, _) in infos.items() if not ours or key.app_name == ours[0]}
    asking = [it.get_deployment_status.remote(key.name, key.app_name) for key in infos]
    statuses = ray.get(asking, timeout=BUILD_TIMEOUT_S)
    return {
        key.name: Deployed(
            info.version,
            info.deployment_config.user_config,
            info.replica_config.ray_actor_options["num_cpus"],
            info.deployment_config.max_surge_percent,
            len(running.get(key, ())),
            bool(start_failure(DeploymentStatusInfo.FromString(status or b"").message)),
            frozenset(it.replica_metadata.get("model_version", "") for it in running.get(key, ())),
        )
        for (key, info), status in zip(infos.items(), statuses, strict=True)
    }


async def ingress_user_config(app: str) -> Any:
    config = await _ask(lambda it: it.get_deployment_config, DeploymentID(INGRESS, app))
    return config and config.user_config


async def last_deployed_at(app: str) -> float:
    status = StatusOverview.FromString(await _ask(lambda it: it.get_serve_status, app))
    return float(status.app_status.deployment_timestamp)


async def build_again(app: str, more_args: Mapping[str, Any]) -> None:
    """Deploy the cluster's config once more, under the same time, unless Serve is building it."""

    # One call on the controller's loop, or it could undo a deploy that came in between.
    def reapply(controller: Any) -> None:
        details, configs = controller.get_serve_instance_details(), controller.get_app_configs()
        ours = details["applications"].get(app, {})
        if ours.get("deployments") and app in configs:
            configs[app].args = configs[app].args | more_args
            config = ServeDeploySchema(
                applications=list(configs.values()),
                target_capacity=details["target_capacity"],
                config_id=details["applied_config_id"],
            )
            controller.apply_config(config, ours["last_deployed_time_s"])

    await _ask(lambda it: it.__ray_call__, reapply)


async def begin_deletion(app: str) -> None:
    """`serve.delete` waits, and on a thread that outlives the cluster it starts a new one."""
    await _ask(lambda it: it.delete_apps, [app])


async def has_application(app: str) -> bool:
    return app in (await _ask(lambda it: it.get_serve_instance_details))["applications"]


async def http_address() -> tuple[str, int]:
    """Waits however long it takes: without the controller, nothing else could start either."""
    options = await _ask(lambda it: it.get_http_config, timeout_s=None)
    return os.environ.get(PUBLIC_HOST, options.host), options.port


async def read_value(key: str) -> str | None:
    """From the cluster's own key-value store, which lasts as long as the cluster."""
    value = await _in_store(internal_kv._internal_kv_get, key)
    return None if value is None else str(value.decode())


async def write_value(key: str, value: str) -> None:
    await _in_store(internal_kv._internal_kv_put, key, value)


def start_failure(status_message: str) -> str | None:
    """The cause in a deployment's status message, without the traceback around it."""
    if "failed to start" not in status_message:
        return None
    if ours := re.search(r"\bStartupError: (.*)", status_message):
        return ours[1]
    return _last_line(status_message)


def _last_line(message: str) -> str:
    return message.strip().rpartition("\n")[2]


async def _ask(
    method: Callable[[Any], Any], *arguments: object, timeout_s: float | None = TIMEOUT_S
) -> Any:
    try:
        async with asyncio.timeout(timeout_s):
            return await _submit(method(_actor(CONTROLLER)), *arguments)
    except (RayError, ValueError, TimeoutError) as error:
        raise ChannelError("Ray Serve's controller does not answer.") from error


def _submit(method: Any, *arguments: object) -> Any:
    """Call an actor's method on behalf of no request.

    Ray cancels the calls that were made in a request's context along with that request. But a
    message that one request has started may carry the tokens, or the pull, of many others.
    """
    return contextvars.Context().run(method.remote, *arguments)


async def _in_store(function: Callable[..., Any], *arguments: str) -> Any:
    try:
        async with asyncio.timeout(TIMEOUT_S):
            return await asyncio.to_thread(function, *arguments, namespace="warmkv")
    except (RayError, TimeoutError) as error:
        raise ChannelError("Ray's head node does not answer.") from error


@functools.lru_cache(maxsize=1024)
def _actor(name: str) -> Any:
    return ray.get_actor(name, namespace=SERVE_NAMESPACE)
