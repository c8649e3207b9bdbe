"""Builds the Serve application: `Ingress` in front of `Engine`."""

import functools
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig
from ray.serve.exceptions import RayServeException

from warmkv.deployments.autoscaling import SaturationPolicy, ingress_policy
from warmkv.deployments.ingress.deployment import Ingress
from warmkv.deployments.ingress.redeploys import REDEPLOYED_AT
from warmkv.deployments.ingress.router import PrefixRouter
from warmkv.deployments.node_probe import flash_attn_fault
from warmkv.deployments.plan import ModelPlan, Plan
from warmkv.deployments.planner import Specs, make_plan, read_specs
from warmkv.deployments.ray_compat import (
    INGRESS,
    ON_HEAD,
    deployed_before,
    free_resources,
    pin_version,
)
from warmkv.deployments.replica.deployment import Replica
from warmkv.deployments.resources import keeps_ingresses_on_head
from warmkv.deployments.rollout import Rollout, plan_rollouts, with_lifetimes, with_outgoing
from warmkv.deployments.settings import INGRESS_DRAIN_S, REPLICA_IN_PLACE, ServerSettings
from warmkv.deployments.versions import ingress_version
from warmkv.engine.errors import StartupError

# Serve queues in order of arrival, blind to tenants. Its limits are set out of reach, so that
# requests wait in the ingress's admission queue and the engine's queue, which are fair.
MAX_ONGOING_REQUESTS = 50_000
ENGINE_DRAIN_S = 600.0  # streams that last longer go on elsewhere
LOOK_BACK_S = 10.0

_LOGGING = {"enable_access_log": False}
# uvloop accepts one connection in each round of the loop. A busy ingress's rounds are long, so a
# burst, and `/health` behind it, would wait in the listen queue, out of admission's sight.
_ASYNCIO_LOOP = {"env_vars": {"RAY_USE_UVLOOP": "0"}}


def build(args: Mapping[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config, whose `args` are the settings."""
    try:
        settings = ServerSettings.parse({k: v for k, v in args.items() if k != REDEPLOYED_AT})
        return assemble(settings, read_specs(settings, tries_text=True), args=args)
    except StartupError as error:
        # Serve reports this kind once and as it is. It would retry any other, with tracebacks.
        raise RayServeException(f"WarmKV cannot start. {error}") from None


def assemble(
    settings: ServerSettings,
    specs: Specs,
    replica: type[Replica] = Replica,
    *,
    args: Mapping[str, Any] | None = None,
) -> serve.Application:
    """`args` are those of a Serve config. Without one, `serve.run` replaces every process."""
    if not ray.is_initialized():
        ray.init()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    before, is_declared = deployed_before(args), args is not None
    earlier = Plan.from_user_config(before[INGRESS].user_config) if INGRESS in before else None
    probe = functools.cache(lambda: flash_attn_fault(nodes))
    plan = make_plan(settings, specs, [node["Resources"] for node in nodes], probe, earlier)
    plan = with_outgoing(with_lifetimes(plan, before), earlier, before)
    rollouts, engines = plan_rollouts(plan, before, free_resources()), []
    for model, rollout in zip(plan.models, rollouts, strict=True):
        engine = _engine(model, rollout, replica)
        if is_declared:
            pin_version(engine, model.engine_version)
        engines.append(engine.bind(model.settings, model.spec, model.model_version, model.lifetime))
    ingress = _ingress(plan)
    if is_declared:
        pin_version(ingress, ingress_version(settings))
    return ingress.bind(plan, engines, is_declared)


def _engine(model: ModelPlan, rollout: Rollout, replica: type[Replica]) -> serve.Deployment:
    settings = model.settings
    in_place = {name: getattr(settings, name) for name in REPLICA_IN_PLACE}
    # With no choice to make, reports would only take time from the kernels.
    report_period_s = 5.0 if settings.max_replicas == 1 else 0.25
    return serve.deployment(
        replica,
        name=model.deployment,
        ray_actor_options=model.reservation,
        user_config={"settings": in_place, "retries": rollout.retries, "lifetime": model.lifetime},
        autoscaling_config=_autoscaling(settings, rollout),
        rolling_update_percentage=rollout.share_at_once,
        max_surge_percent=rollout.surge_percent,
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


def _ingress(plan: Plan) -> serve.Deployment:
    is_on_head = any(keeps_ingresses_on_head(model.settings) for model in plan.models)
    place = {"resources": dict(ON_HEAD)} if is_on_head else {}
    return serve.deployment(
        Ingress,
        name=INGRESS,
        user_config=plan.to_user_config(),
        max_surge_percent=100,  # it reserves nothing, so there is always room
        autoscaling_config=_ingress_autoscaling(plan),
        ray_actor_options={"num_cpus": 0, "runtime_env": _ASYNCIO_LOOP, **place},
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        health_check_period_s=1.0,  # Serve replaces a dead one only after a check
        graceful_shutdown_timeout_s=INGRESS_DRAIN_S,
        logging_config=_LOGGING,
    )


def _ingress_autoscaling(plan: Plan) -> AutoscalingConfig:
    settings, most = plan.settings, max(model.settings.most_ingresses for model in plan.models)
    return AutoscalingConfig(
        min_replicas=settings.ingress_replicas,
        max_replicas=most,
        upscale_delay_s=settings.upscale_delay_s,
        downscale_delay_s=settings.downscale_delay_s,
        look_back_period_s=LOOK_BACK_S,
        metrics_interval_s=1.0 if settings.ingress_replicas < most else 5.0,
        policy=AutoscalingPolicy(policy_function=ingress_policy),
    )


def _autoscaling(settings: ServerSettings, rollout: Rollout) -> AutoscalingConfig:
    assert settings.max_replicas
    return AutoscalingConfig(
        min_replicas=settings.min_replicas,
        initial_replicas=rollout.initial_replicas,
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
