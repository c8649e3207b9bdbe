"""Joins Ray Serve's autoscaler to the scaling rules. This runs in Serve's controller."""

from typing import Any

from ray.serve.config import AutoscalingContext

from warmkv.deployments.routing.ingress_scaling import CORES, desired_ingresses
from warmkv.deployments.routing.scaling import Signals, desired_replicas


class SaturationPolicy:
    def __init__(self, target_ttft_s: float) -> None:
        self._target_ttft_s = target_ttft_s

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        averages = context.aggregated_metrics or {}
        signals = [
            Signals(*(averages.get(name, {}).get(replica, 0.0) for name in Signals._fields))
            for replica in context.running_replicas
        ]
        replicas = desired_replicas(
            signals,
            target=context.target_num_replicas,
            requests=context.total_num_requests,
            target_ttft_s=self._target_ttft_s,
        )
        return replicas, {}


def ingress_policy(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    averages = (context.aggregated_metrics or {}).get(CORES, {})
    cores = [averages[replica] for replica in context.running_replicas if replica in averages]
    return desired_ingresses(cores, target=context.target_num_replicas), {}
