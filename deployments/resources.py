"""Divides a cluster's GPUs, or its cores and memory, between Engine replicas. Imports no Ray."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from warmkv.deployments.settings import ServerSettings
from warmkv.engine.defaults import FlashProbe, available_cores, resolve
from warmkv.engine.errors import StartupError
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.settings import MAX_THREADS

Node = Mapping[str, float]  # Ray's resources, such as "CPU" and "GPU"
Reservation = dict[str, float]  # Ray's actor options


def divide(
    settings: ServerSettings, spec: ModelSpec, nodes: Sequence[Node], probe: FlashProbe
) -> tuple[ServerSettings, Reservation]:
    """The settings that every replica starts with, and what each reserves from Ray."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return _divide_cpus(resolve(settings, spec, "cpu"), nodes)
    if not gpus and settings.max_replicas is None:
        raise StartupError(
            "device is cuda, but Ray sees no GPU. If Ray's autoscaler adds GPU nodes on demand, "
            "set max_replicas."
        )
    most = settings.max_replicas or max(gpus, settings.min_replicas)
    resolved = dataclasses.replace(resolve(settings, spec, "cuda", probe), max_replicas=most)
    return resolved, {"num_gpus": 1, "num_cpus": 0}


def keeps_ingresses_on_head(settings: ServerSettings) -> bool:
    """An ingress on a worker either holds that node once its replica has left, or goes with it.

    Several spread over the nodes of a fleet of fixed size, so that they do not all fail together.
    """
    return settings.ingress_replicas == 1 or settings.min_replicas != settings.max_replicas


def _divide_cpus(
    settings: ServerSettings, nodes: Sequence[Node]
) -> tuple[ServerSettings, Reservation]:
    machines = [node["CPU"] for node in nodes if node.get("CPU")]
    if not machines:
        raise StartupError("The Ray cluster has no node with a GPU or a CPU to run a replica on.")
    most = settings.max_replicas or max(1, settings.min_replicas)
    neighbours = math.ceil(most / len(machines))
    share = min(machines) / neighbours
    # Ray counts hyperthreads, which add nothing to the kernels. Only this machine's are known.
    cores = min(share, available_cores() / neighbours) if len(nodes) == 1 else share
    fraction = settings.kv_cache_fraction and max(0.001, settings.kv_cache_fraction / neighbours)
    resolved = dataclasses.replace(
        settings,
        max_replicas=most,
        threads=settings.threads or min(max(1, int(cores)), MAX_THREADS),
        kv_cache_fraction=fraction,
    )
    # Ray takes whole CPUs, or a fraction of one.
    cpus = min(int(share), settings.threads or math.inf) or 1 / math.ceil(1 / share)
    return resolved, {"num_gpus": 0, "num_cpus": math.floor(cpus * 1000) / 1000}
