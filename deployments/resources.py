"""Divides a cluster's GPUs, or its cores and memory, between Engine replicas. Imports no Ray."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter

from warmkv.deployments.plan import ModelPlan
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.defaults import FlashProbe, available_cores, available_memory_bytes, resolve
from warmkv.engine.errors import StartupError
from warmkv.engine.models.sizes import kv_bytes_per_token, weight_bytes
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.settings import MAX_THREADS

Node = Mapping[str, float]  # Ray's resources, such as "CPU" and "GPU"
Reservation = dict[str, float]  # Ray's actor options

ROUNDING = 1e-4  # Ray's unit of a resource
PROCESS_BYTES = 2**30  # a replica without its weights and pool


def divide(
    settings: ServerSettings,
    spec: ModelSpec,
    nodes: Sequence[Node],
    probe: FlashProbe,
    others: Sequence[ServerSettings] = (),
) -> tuple[ServerSettings, Reservation]:
    """The settings that a model's replicas start with, and what each reserves from Ray."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    rivals = [it for it in others if is_on_gpus(it, gpus) == is_on_gpus(settings, gpus)]
    if not is_on_gpus(settings, gpus):
        return _divide_cpus(resolve(settings, spec, "cpu"), nodes, rivals)
    if not gpus and settings.max_replicas is None:
        raise StartupError(
            "device is cuda, but Ray sees no GPU. If Ray's autoscaler adds GPU nodes on demand, "
            "set max_replicas."
        )
    # Even a model that sleeps is left a GPU to wake on.
    spare = gpus - sum(max(1, it.min_replicas) for it in rivals)
    most = settings.max_replicas or max(1, spare, settings.min_replicas)
    resolved = dataclasses.replace(resolve(settings, spec, "cuda", probe), max_replicas=most)
    return resolved, {"num_gpus": 1, "num_cpus": 0}


def is_on_gpus(settings: ServerSettings, gpus: int) -> bool:
    return settings.device == "cuda" or (settings.device == "auto" and gpus > 0)


def has_room(replicas: Sequence[ModelPlan], free: Sequence[Node]) -> bool:
    """Whether all of these could start now. `free` is what each node has not reserved."""
    nodes = [defaultdict(float, node) for node in free]
    for replica in replicas:
        kind = "GPU" if replica.reservation["num_gpus"] else "CPU"
        node = max(nodes, key=itemgetter(kind))
        node[kind] -= replica.reservation[f"num_{kind.lower()}s"]
        if node[kind] < -ROUNDING:
            return False
    # Only this machine's memory is known. Elsewhere, free cores have to stand for it.
    on_cpus = (it for it in replicas if it.settings.device == "cpu")
    return len(free) > 1 or sum(map(_host_bytes, on_cpus)) <= available_memory_bytes()


def may_keep(held: Reservation, fresh: Reservation, nodes: Sequence[Node]) -> bool:
    """Whether `held` is within the share from which `fresh` was made."""
    return held["num_cpus"] * _reserved_part(nodes) <= fresh["num_cpus"]


def keeps_ingresses_on_head(settings: ServerSettings) -> bool:
    """An ingress on a worker either holds that node once its replica has left, or goes with it.

    Several spread over the nodes of a fleet of fixed size, so that they do not all fail together.
    """
    return settings.ingress_replicas == 1 or settings.min_replicas != settings.max_replicas


def _divide_cpus(
    settings: ServerSettings, nodes: Sequence[Node], rivals: Sequence[ServerSettings]
) -> tuple[ServerSettings, Reservation]:
    machines = [node["CPU"] for node in nodes if node.get("CPU")]
    if not machines:
        raise StartupError("The Ray cluster has no node with a GPU or a CPU to run a replica on.")
    most, *of_rivals = (it.max_replicas or max(1, it.min_replicas) for it in (settings, *rivals))
    neighbours = math.ceil((most + sum(of_rivals)) / len(machines))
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
    share = min(share, settings.threads or math.inf)
    share *= _reserved_part(nodes)
    # Ray takes whole CPUs, or a fraction of one.
    cpus = int(share) or 1 / math.ceil(1 / share)
    return resolved, {"num_gpus": 0, "num_cpus": math.floor(cpus * 1000) / 1000}


def _reserved_part(nodes: Sequence[Node]) -> float:
    """Of a replica's cores. A lone node has nothing to spread, so it leaves room for updates."""
    return 0.5 if len(nodes) == 1 else 1.0


def _host_bytes(model: ModelPlan) -> int:
    """A pool that is sized as a share of the free memory always fits."""
    settings, specs = model.settings, list(filter(None, (model.spec, model.spec.draft)))
    # Counted in float32, which a CPU may need. Otherwise the rest is room for loading.
    weights = sum(weight_bytes(spec, settings, dense_bits=32) for spec in specs)
    per_token = sum(kv_bytes_per_token(spec, settings, has_scales=True) for spec in specs)
    return PROCESS_BYTES + weights + per_token * (settings.kv_cache_tokens or 0)
