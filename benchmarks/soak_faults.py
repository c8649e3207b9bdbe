"""What soak.py does to a fleet. Each fault returns once it is over, and raises if it went wrong."""

import contextlib
import random
import signal
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import psutil
import stand_ins
from local_fleet import NODE_CPUS, LocalFleet, wait_until

FREEZE_S = 12.0  # longer than any wait for the controller, and than the wait for a ping
LONG_STEP_S = 8.0


class Faults:
    ALL = (
        "kill_replica",
        "freeze_replica",
        "long_step",
        "remove_node",
        "kill_ingress",
        "kill_proxy",
        "kill_proxy_manager",
        "slow_controller",
        "deploy_in_place",
        "deploy_replicas",
        "scale_replicas",
        "scale_ingresses",
        "swap_weights",
    )

    def __init__(
        self,
        fleet: LocalFleet,
        ingresses: int,
        chance: random.Random,
        allow_cuts: Callable[[], None],
    ) -> None:
        """`allow_cuts` is called before a process dies in which clients' connections end."""
        self._fleet, self._random, self._allow_cuts = fleet, chance, allow_cuts
        self._first: dict[str, Any] = {
            "min_replicas": 2,
            "max_replicas": 3,
            "downscale_delay_s": 5,
            "ingress_replicas": ingresses,
            "kv_cache_tokens": 4096,  # too few for all the prompts
            "queue_timeout_s": 120,
        }
        self._settings = dict(self._first)
        self._seeds = cycle((1, 0))  # of the weights

    def deploy(self) -> None:
        self._fleet.deploy("stand_ins:paced", **self._settings)

    def kill_replica(self) -> None:
        self._process_of("Engine").kill()

    def freeze_replica(self) -> None:
        with _frozen(self._process_of("Engine")):
            time.sleep(FREEZE_S)

    def long_step(self) -> None:
        moved = self._moved_streams()
        self._fleet.call(self._any("Engine"), stand_ins.lengthen_a_step, LONG_STEP_S)
        time.sleep(LONG_STEP_S + 1)
        if self._moved_streams() != moved:
            raise AssertionError("A long step was taken for a freeze.")

    def remove_node(self) -> None:
        cluster, doomed = self._fleet.cluster, self._any("Engine")
        (node,) = (it for it in cluster.worker_nodes if it.node_id == doomed["node_id"])
        if any(it["node_id"] == node.node_id for it in self._fleet.replicas("Ingress")):
            self._allow_cuts()
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(num_cpus=NODE_CPUS)

    def kill_ingress(self) -> None:
        self._allow_cuts()
        self._process_of("Ingress").kill()

    def kill_proxy(self) -> None:
        self._allow_cuts()
        for process in self._with_role("haproxy") or self._with_role("proxy"):
            process.kill()

    def kill_proxy_manager(self) -> None:
        (manager,) = self._with_role("haproxy manager")
        self._allow_cuts()
        manager.kill()
        wait_until(lambda: set(self._with_role("haproxy manager")) - {manager}, "it is replaced")

    def slow_controller(self) -> None:
        """It freezes while an ingress starts, which has to succeed at the first try."""
        before = set(self._with_role("ingress"))
        self.kill_ingress()
        (new,) = wait_until(lambda: set(self._with_role("ingress")) - before, "an ingress starts")
        with _frozen(*self._with_role("controller")):
            time.sleep(FREEZE_S)
        self._fleet.wait_until_ready()
        if new.pid not in (it["pid"] for it in self._fleet.replicas("Ingress")):
            raise AssertionError("An ingress did not wait for the controller.")

    def deploy_in_place(self) -> None:
        self._toggle("queue_timeout_s", by=1)

    def deploy_replicas(self) -> None:
        self._toggle("kv_cache_tokens", by=1024)

    def scale_replicas(self) -> None:
        wanted = self._toggle("min_replicas", by=1)
        wait_until(lambda: len(self._fleet.replicas("Engine")) == wanted, f"{wanted} replicas run")

    def scale_ingresses(self) -> None:
        self._toggle("ingress_replicas", by=1)

    def swap_weights(self) -> None:
        self._fleet.swap_weights(next(self._seeds))

    def _toggle(self, name: str, by: int) -> int:
        is_first = self._settings[name] == self._first[name]
        self._settings[name] = value = self._first[name] + by * is_first
        self.deploy()
        return value

    def _moved_streams(self) -> int:
        ingresses = self._fleet.replicas("Ingress")
        return sum(self._fleet.call(it, stand_ins.count_moved_streams) for it in ingresses)

    def _any(self, deployment: str) -> dict[str, Any]:
        return self._random.choice(self._fleet.replicas(deployment))

    def _process_of(self, deployment: str) -> psutil.Process:
        pid = self._any(deployment)["pid"]
        return next(it for it in self._fleet.processes() if it.pid == pid)

    def _with_role(self, role: str) -> list[psutil.Process]:
        return [process for process, its in self._fleet.processes().items() if its == role]


@contextlib.contextmanager
def _frozen(process: psutil.Process) -> Iterator[None]:
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):  # Serve may have ended it
            process.send_signal(signal.SIGCONT)
