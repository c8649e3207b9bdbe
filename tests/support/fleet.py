"""Looks into, and tampers with, the replicas of a cluster to which this process is connected."""

import asyncio
import contextlib
import gc
import os
import threading
import time
import types
from dataclasses import replace
from functools import partial, reduce
from operator import attrgetter
from pathlib import Path
from unittest import mock

import ray
from ray import serve

from tests.support.cluster import wait_until
from tests.support.engines import assert_clean
from warmkv.deployments import app, ray_compat
from warmkv.deployments.planner import ENGINE
from warmkv.deployments.ray_compat import replica_name
from warmkv.deployments.replica.deployment import Replica
from warmkv.engine.errors import StartupError
from warmkv.engine.frontend import step_loop
from warmkv.engine.scheduler.rates import Rates

APP = "warmkv"
REFUSAL_FILE = "refuse-to-load"  # in a model's folder


class PacedReplica(Replica):
    """Runs a tiny model at a large one's pace, and on the CPU whatever Ray has reserved for it."""

    step_s = 0.02
    token_s = 0.0003

    def load(self, settings, spec):
        if Path(settings.model, REFUSAL_FILE).exists():
            raise StartupError("The test forbids it.")
        step_loop.STUCK_AFTER_S = 20
        loaded = super().load(replace(settings, device="cpu", threads=1), spec)
        runner, launch = loaded.engine.runner, loaded.engine.runner.launch

        def launch_slowly(plan):
            steps = 1 + max(len(it.draft) for it in plan)  # so that drafts speed no stream up
            time.sleep(steps * self.step_s + self.token_s * sum(it.stop - it.start for it in plan))
            return launch(plan)

        runner.launch = launch_slowly
        if loaded.store:
            loaded.store.loader._prefill = Rates(prefill_token_s=100 * self.token_s)
        return loaded


def build(args):
    with mock.patch.object(app, "assemble", partial(app.assemble, replica=PacedReplica)):
        return app.build(args)


class Probe:
    """One replica. Its methods run functions of this module there."""

    def __init__(self, address):
        self.address = address
        self.name = replica_name(address)
        self._actor = ray.get_actor(address, namespace="serve")

    def get(self, path):
        return self._call(_get, path)

    def count(self, path):
        return self._call(_count, path)

    def set(self, name, value):
        self._call(_set, name, value)

    def place(self):
        """Its process id, node and visible GPUs."""
        return self._call(_place)

    def on_engine(self, function):
        return self._call(_on_engine, function)

    def known_blocks(self, hashes):
        return self._call(_known_blocks, hashes)

    def coroutines(self):
        """The names of those that have begun and not ended, with asynchronous generators."""
        return self._call(_coroutines)

    def freeze(self):
        self._call(_freeze)

    @contextlib.contextmanager
    def holding_long_texts(self):
        """In an ingress, tokenizing a long text takes as long as this block."""
        self._call(_hold_long_texts)
        try:
            yield
        finally:
            self._call(_release_long_texts)

    @contextlib.contextmanager
    def blocked(self, folder):
        """Calls to its actor queue up for as long as this block lasts."""
        flag = folder / "blocked"
        blocking = self._actor.__ray_call__.remote(_block, flag)
        wait_until(flag.exists, "it is blocked")
        try:
            yield
        finally:
            flag.unlink()
            ray.get(blocking)

    def holds_a_text(self):
        return self.get("holds_a_text")

    def _call(self, function, *arguments):
        return ray.get(self._actor.__ray_call__.remote(function, *arguments), timeout=120)


def state(deployment=ENGINE):
    states = asyncio.run(ray_compat.deployment_states(APP))
    return states.get(deployment, ray_compat.DeploymentState(0, {}, None))


def running(deployment=ENGINE):
    return {probe.name: probe for probe in map(Probe, state(deployment).running)}


def wait_until_clean():
    engines = running().values()
    assert engines
    for engine in engines:
        wait_until(lambda engine=engine: engine.on_engine(audit_if_idle), "it is idle", 60)


def audit_if_idle(engine):
    if engine.has_work or engine.kv.transfers:
        return False
    assert_clean(engine)
    return True


def count_requests(engine):
    """How many run, and how many wait."""
    return len(engine.scheduler.running), len(engine.scheduler.waiting)


def leak_a_block(engine):
    engine.kv._pool.take()


def _served():
    return serve.get_replica_context().servable_object


def _find(path):
    """In an ingress, a path may begin with `fleet`, which is that of its first model."""
    served = _served()
    if path.startswith("fleet."):
        served, path = next(served.models.fleets()), path.removeprefix("fleet.")
    return attrgetter(path)(served)


def _get(_, path):
    return _find(path)


def _count(_, path):
    return len(_find(path))


def _set(_, path, value):
    *owners, name = path.split(".")
    setattr(reduce(getattr, owners, _served()), name, value)


def _place(_):
    node = ray.get_runtime_context().get_node_id()
    return {"pid": os.getpid(), "node": node, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}


def _on_engine(_, function):
    return _served().engine.loop.call(function).result(60)


def _known_blocks(_, hashes):
    return _find("fleet.placer.history").known_blocks(hashes)


def _coroutines(_):
    objects = gc.get_objects()
    frames = [it.cr_frame for it in objects if type(it) is types.CoroutineType]
    frames += [it.ag_frame for it in objects if type(it) is types.AsyncGeneratorType]
    return {frame.f_code.co_name for frame in frames if frame}


def _block(_actor, flag):
    flag.touch()
    wait_until(lambda: not flag.exists(), "it is released")


def _freeze(_):
    _served().engine.loop.call(lambda engine: threading.Event().wait())


def _hold_long_texts(_):
    from warmkv.engine.frontend.tokenizer import Tokenizer

    ingress, encode, released = _served(), Tokenizer.encode, threading.Event()

    def encode_late(tokenizer, text, **options):
        if len(text) > 10**6:
            ingress.holds_a_text = True
            released.wait()
        return encode(tokenizer, text, **options)

    ingress.holds_a_text, ingress.release, Tokenizer.encode = False, released.set, encode_late


def _release_long_texts(_):
    _served().release()


if __name__ == "__main__":
    from tests.support import fleet  # so that its functions travel by name

    ray.init()
    fleet.wait_until_clean()
