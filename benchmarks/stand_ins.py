"""What ingress.py and soak.py run inside the fleet: its replicas, and a few probes."""

import pickle
import random
import time
from collections.abc import Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from ray import serve

from warmkv.deployments import app
from warmkv.deployments.ingress.placer import Placer
from warmkv.deployments.replica.deployment import Replica
from warmkv.deployments.routing.report import MAX_ACKNOWLEDGED, Load, Report
from warmkv.deployments.side_channel import SideChannel
from warmkv.engine.engine import Engine, PendingResults
from warmkv.engine.kv.summary import CacheSummary
from warmkv.engine.scheduler.sequence import Chunk, ChunkResult

STEP_S = 0.025  # a GPU's, with a full batch
WORDS = range(1000, 9000)  # tokens that are whole characters
POOL_BLOCKS = 65_536
BROADCAST_PERIOD_S = 0.5  # of Serve's controller


class NoModel:
    overlaps = False

    def launch(self, plan: list[Chunk]) -> PendingResults:
        time.sleep(STEP_S)
        words = [WORDS[it.stop % len(WORDS)] if it.samples else None for it in plan]
        return lambda: list(map(ChunkResult, words))


class StandInReplica(Replica):
    """The real scheduler, pool and links. A step only takes its time."""

    def load(self, settings: Any, spec: Any) -> Any:
        from warmkv.engine.startup import load_engine
        from warmkv.kernels.reference import ReferenceKernels

        loaded = load_engine(replace(settings, threads=1), spec, kernels=ReferenceKernels())
        loaded.engine.runner = NoModel()
        return loaded


class PacedReplica(Replica):
    """Computes, and is slow enough for a fault to strike in the middle of an answer."""

    next_step_s = STEP_S

    def load(self, settings: Any, spec: Any) -> Any:
        loaded = super().load(replace(settings, threads=1), spec)
        launch = loaded.engine.runner.launch

        def launch_slowly(plan: list[Chunk]) -> PendingResults:
            step_s, self.next_step_s = self.next_step_s, STEP_S
            time.sleep(step_s)
            return launch(plan)

        loaded.engine.runner.launch = launch_slowly
        return loaded


def without_model(args: Mapping[str, Any]) -> serve.Application:
    return _build(StandInReplica, args)


def paced(args: Mapping[str, Any]) -> serve.Application:
    return _build(PacedReplica, args)


def lengthen_a_step(_actor: object, seconds: float) -> None:
    _served().next_step_s = seconds


def count_moved_streams(_actor: object) -> int:
    return sum(fleet.dispatcher.resumed_streams for fleet in _served().models.fleets())


def has_requests(_actor: object) -> bool:
    """In an ingress."""
    return any(fleet.dispatcher.is_busy for fleet in _served().models.fleets())


def is_pool_clean(_actor: object) -> bool:
    """Whether no request or transfer holds a block. Raises if the pool fails its audit."""

    from warmkv.engine.audit import audit

    def look(engine: Engine) -> bool:
        audit(engine)
        return not (engine.has_work or engine.kv.transfers or engine.kv.stats().in_use)

    return _served().engine.loop.call(look).result()


def imagine_replicas(_actor: object, count: int) -> None:
    """Make an ingress rank `count` more replicas with full pools, all too busy to be chosen.

    It also unpickles their reports as often as Serve would send them. No machine that runs this
    has the memory for so many real ones.
    """
    rank, update, events = Placer.rank, Placer.update, SideChannel._listening._events
    pickled = pickle.dumps({f"imagined-{number}": _full_report() for number in range(count)})
    real: dict[str, Any] = {}

    def keep_updating(placer: Placer) -> None:
        (profile, _), *_ = real.values()
        update(placer, real | {name: (profile, it) for name, it in pickle.loads(pickled).items()})
        events.call_later(BROADCAST_PERIOD_S, keep_updating, placer)

    def note(placer: Placer, replicas: Mapping[str, Any]) -> None:
        if real:
            real.update(replicas)

    def rank_all(placer: Placer, attempt: Any, candidates: Set[str]) -> list[str]:
        if not real:
            real.update({it: (placer.profiles[it], placer._reports[it]) for it in candidates})
            keep_updating(placer)
        return [it for it in rank(placer, attempt, placer.profiles.keys()) if it in candidates]

    Placer.rank, Placer.update = rank_all, note


def _full_report() -> Report:
    return Report(
        summary=CacheSummary(bytes(2 * POOL_BLOCKS)),
        load=Load(prefill_s=1e6),
        rates=None,
        slots=256,
        pool_tokens=16 * POOL_BLOCKS,
        free_tokens=0,
        acknowledged=frozenset(random.getrandbits(64) for _ in range(MAX_ACKNOWLEDGED)),
    )


def _served() -> Any:
    return serve.get_replica_context().servable_object


def _build(replica: type[Replica], args: Mapping[str, Any]) -> serve.Application:
    with mock.patch.object(app, "assemble", partial(app.assemble, replica=replica)):
        return app.build(args)
