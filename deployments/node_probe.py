"""Asks the GPU nodes what they have installed. The node that builds the application may differ."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmkv.kernels.cuda.flash_probe import NOT_INSTALLED, Fault, find_fault

TIMEOUT_S = 120.0  # flash-attn imports torch, perhaps from a cold disk


def flash_attn_fault(nodes: Sequence[Mapping[str, Any]]) -> Fault | None:
    """Why some GPU node cannot use flash-attn. `nodes` are the living ones of `ray.nodes()`."""
    gpu_nodes = [node for node in nodes if node["Resources"].get("GPU")]
    if not gpu_nodes:
        return Fault("cannot be looked for, since no GPU node has joined yet", is_certain=False)
    # It reserves nothing, since in an update replicas hold every GPU. Its process ends with it.
    probe = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(find_fault)
    pins = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in gpu_nodes)
    tasks = [probe.options(scheduling_strategy=pin).remote() for pin in pins]
    deadline = time.monotonic() + TIMEOUT_S
    answers = [_answer(task, deadline) for task in tasks]
    if all(answer == NOT_INSTALLED for answer in answers):
        return Fault("is not installed on any GPU node")
    faults = [
        fault._replace(reason=f"{fault.reason} on node {node['NodeManagerAddress']}")
        for node, fault in zip(gpu_nodes, answers, strict=True)
        if fault
    ]
    return max(faults, key=lambda fault: fault.is_certain, default=None)


def _answer(task: Any, deadline: float) -> Fault | None:
    try:
        fault: Fault | None = ray.get(task, timeout=max(0.1, deadline - time.monotonic()))
    except RayError as error:
        ray.cancel(task, force=True)
        return Fault(f"could not be looked for ({type(error).__name__})", is_certain=False)
    return fault
