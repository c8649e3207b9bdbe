"""How each Engine deployment gets from the config before to the new plan."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from warmkv.deployments.plan import ModelPlan, Plan
from warmkv.deployments.ray_compat import Deployed
from warmkv.deployments.resources import Node, has_room

REPLACED_AT_ONCE = 0.2  # of the replicas, where each must go before its replacement can start

_NOTHING = Deployed("", None, cpus=0, surge_percent=0, running=0, has_failed=False)


class Rollout(NamedTuple):
    surge_percent: int  # how many replicas may start beside those that they replace
    share_at_once: float
    initial_replicas: int | None
    retries: int  # Serve tries a failed deployment again only if something in it changes


def with_lifetimes(plan: Plan, before: Mapping[str, Deployed]) -> Plan:
    def lifetime(model: ModelPlan) -> str:
        config = before.get(model.deployment, _NOTHING).user_config
        return (isinstance(config, dict) and config.get("lifetime")) or secrets.token_hex(8)

    return replace(plan, models=tuple(replace(it, lifetime=lifetime(it)) for it in plan.models))


def with_outgoing(plan: Plan, earlier: Plan | None, before: Mapping[str, Deployed]) -> Plan:
    known = (*earlier.outgoing, *earlier.models) if earlier else ()
    latest = {(it.deployment, it.model_version): it for it in known}
    outgoing = (
        latest[model.deployment, version]
        for model in plan.models
        for version in sorted(before.get(model.deployment, _NOTHING).model_versions)
        if version != model.model_version and (model.deployment, version) in latest
    )
    return replace(plan, outgoing=tuple(outgoing))


def plan_rollouts(
    plan: Plan, before: Mapping[str, Deployed], free: Sequence[Node]
) -> list[Rollout]:
    pairs = [(model, before.get(model.deployment, _NOTHING)) for model in plan.models]
    starting = [model for model, old in pairs for _ in range(_to_start(model, old))]
    # Serve would wait for ever for a replacement that has no room.
    surges = has_room(starting, free)
    return [_rollout(*pair, surges=surges, is_alone=len(pairs) == 1) for pair in pairs]


def _to_start(model: ModelPlan, old: Deployed) -> int:
    wanted = max(model.settings.min_replicas, min(old.running, model.settings.max_replicas or 0))
    return wanted - old.running if _stays(model, old) else wanted


def _stays(model: ModelPlan, old: Deployed) -> bool:
    return (old.version, old.cpus) == (model.engine_version, model.reservation["num_cpus"])


def _rollout(model: ModelPlan, old: Deployed, *, surges: bool, is_alone: bool) -> Rollout:
    stays = _stays(model, old)  # then an update that is under way goes on as it began
    # In turns, Serve would wait for the added replicas first, whose cores the old ones hold.
    splits_cores = bool(old.running) and 0 < model.reservation["num_cpus"] < old.cpus
    # A lone model that may sleep starts a replica, so that it shows at once if it cannot load.
    # One of several would take another's device, and Serve would cut a busy fleet to that one.
    tries_one = is_alone and not (stays or old.running or model.settings.min_replicas)
    retries = old.user_config.get("retries", 0) if isinstance(old.user_config, dict) else 0
    return Rollout(
        surge_percent=old.surge_percent if stays else 100 * surges,
        share_at_once=1.0 if splits_cores else REPLACED_AT_ONCE,
        initial_replicas=1 if tries_one else None,
        retries=retries + old.has_failed,
    )
