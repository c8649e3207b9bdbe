"""Builds the Serve application: `Ingress` in front of `Engine`."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig
from ray.serve.exceptions import RayServeException

from warmkv.deployments.autoscaling import SaturationPolicy
from warmkv.deployments.imports import read_spec_without_torch
from warmkv.deployments.ingress.deployment import Ingress
from warmkv.deployments.ingress.router import PrefixRouter
from warmkv.deployments.node_probe import flash_attn_fault
from warmkv.deployments.ray_compat import ENGINE, INGRESS, ON_HEAD, reserved_cpus
from warmkv.deployments.replica.deployment import Replica
from warmkv.deployments.resources import divide, keeps_ingresses_on_head
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.errors import StartupError
from warmkv.engine.models.spec import ModelSpec

# Serve queues in order of arrival, blind to tenants. Its limits are set out of reach, so that
# requests wait in the ingress's admission queue and the engine's queue, which are fair.
MAX_ONGOING_REQUESTS = 50_000
ENGINE_DRAIN_S = 600.0  # streams that last longer go on elsewhere
INGRESS_DRAIN_S = 3600.0  # streams that last longer are cut
LOOK_BACK_S = 10.0
REPLACED_AT_ONCE = 0.2  # of the replicas, in an update

_LOGGING = {"enable_access_log": False}


def build(args: Mapping[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config, whose `args` are the settings."""
    try:
        settings = ServerSettings.parse(args)
        return assemble(settings, read_spec_without_torch(settings), announces=True)
    except StartupError as error:
        # Serve reports this kind once and as it is. It would retry any other, with tracebacks.
        raise RayServeException(f"WarmKV cannot start. {error}") from None


def assemble(
    settings: ServerSettings,
    spec: ModelSpec,
    replica: type[Replica] = Replica,
    *,
    announces: bool = False,
) -> serve.Application:
    """With `announces`, an ingress logs when the server is ready, which `serve run` does not."""
    if not ray.is_initialized():
        ray.init()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    resources = [node["Resources"] for node in nodes]
    settings, reservation = divide(settings, spec, resources, lambda: flash_attn_fault(nodes))
    earlier_cpus = reserved_cpus()
    # In turns, Serve would wait for the added replicas first, whose cores the old ones hold.
    splits_cores = 0 < reservation["num_cpus"] < (earlier_cpus or 0)
    # With no choice to make, reports would only take time from the kernels.
    report_period_s = 5.0 if settings.max_replicas == 1 else 0.25
    engine = serve.deployment(
        replica,
        name=ENGINE,
        ray_actor_options=reservation,
        autoscaling_config=_autoscaling(settings, is_update=earlier_cpus is not None),
        rolling_update_percentage=1.0 if splits_cores else REPLACED_AT_ONCE,
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter,  # type: ignore[arg-type]
            request_routing_stats_period_s=report_period_s,  # type: ignore[arg-type]
        ),
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        health_check_period_s=2.0,
        health_check_timeout_s=15.0,
        graceful_shutdown_timeout_s=ENGINE_DRAIN_S,
        logging_config=_LOGGING,
    )
    place = {"resources": dict(ON_HEAD)} if keeps_ingresses_on_head(settings) else {}
    ingress = serve.deployment(
        Ingress,
        name=INGRESS,
        num_replicas=settings.ingress_replicas,
        ray_actor_options={"num_cpus": 0, **place},
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=INGRESS_DRAIN_S,
        logging_config=_LOGGING,
    )
    return ingress.bind(settings, spec, engine.bind(settings, spec), announces)


def _autoscaling(settings: ServerSettings, *, is_update: bool) -> AutoscalingConfig:
    assert settings.max_replicas
    return AutoscalingConfig(
        min_replicas=settings.min_replicas,
        # Even a fleet that may sleep starts one, so that a model which cannot load shows at once.
        # In an update, Serve would cut a busy fleet to that one.
        initial_replicas=1 if settings.min_replicas == 0 and not is_update else None,
        max_replicas=settings.max_replicas,
        upscale_delay_s=settings.upscale_delay_s,
        downscale_delay_s=settings.downscale_delay_s,
        look_back_period_s=LOOK_BACK_S,
        # Deprecated, but Ray 2.61 never reads the two variables that are to replace it. Without
        # it, reports of load come 10 s apart. A test fails once Ray reads them.
        metrics_interval_s=1.0 if settings.min_replicas < settings.max_replicas else 5.0,
        policy=AutoscalingPolicy(
            policy_function=SaturationPolicy,
            policy_kwargs={"target_ttft_s": settings.target_ttft_s},
        ),
    )
