"""Joins a scheduler to a runner, one step at a time."""

import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from warmkv.engine.kv.block import Lease
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.request import Update
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.scheduler.sequence import Chunk, ChunkResult, Fault

logger = logging.getLogger(__name__)

IDLE_WAIT_S = 0.005  # for a load, when nothing else can run; a new request may wait that long

PendingResults = Callable[[], list[ChunkResult]]


class DeviceLostError(RuntimeError):
    """No later step can succeed. Any other error from a runner fails only its step's requests."""


class StepRunner(Protocol):
    @property
    def overlaps(self) -> bool:
        """Whether a step may be launched while the one before still runs. They run in order."""

    def launch(self, plan: list[Chunk]) -> PendingResults:
        """Read the plan and start on it. The returned function waits for one result a chunk."""


class Launched(NamedTuple):
    plan: list[Chunk]
    wait: PendingResults  # raises nothing but DeviceLostError
    started: bool = True


class Step(NamedTuple):
    plan: list[Chunk]  # what this call launched
    updates: list[Update]
    ends_earlier: bool = False  # it collected a step that was running ahead


class Engine:
    """Single-threaded. Requests are added and aborted on `scheduler`, between steps."""

    def __init__(self, scheduler: Scheduler, runner: StepRunner) -> None:
        self.scheduler = scheduler
        self.kv = scheduler.kv
        self.runner = runner
        self.in_flight: Launched | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self.in_flight)

    def step(self) -> Step:
        """Launch the next step, and collect every step that is not left running ahead."""
        updates = self.scheduler.take_adapters()
        plan = self.scheduler.schedule()
        earlier, self.in_flight = self.in_flight, None
        launched = self._launch(plan) if plan else None
        updates += self._collect(earlier) if earlier else []
        if launched and self._can_plan_past(launched):
            self.in_flight = launched
        elif launched:
            updates += self._collect(launched)
        elif not earlier and self.scheduler.is_loading:
            self._wait_for_a_load()
        return Step(plan, updates, earlier is not None)

    def begin_import(self, chain: TokenChain, start: int = 0) -> Lease | None:
        """The cache's `begin_import`, once it is safe, and with room left for running requests."""
        if launched := self.in_flight:
            # A running step may still use blocks that have been released since it was planned.
            results = launched.wait()
            self.in_flight = launched._replace(wait=lambda: results)
        return self.kv.begin_import(chain, start, keep_available=self.scheduler.headroom)

    def _wait_for_a_load(self) -> None:
        adapters, store = self.scheduler.adapters, self.scheduler.store
        if adapters and adapters.is_loading:
            adapters.wait(IDLE_WAIT_S)
        elif store:
            store.wait(IDLE_WAIT_S)

    def _can_plan_past(self, launched: Launched) -> bool:
        return (
            self.runner.overlaps
            and launched.started  # or the next step would wait for tokens that nobody samples
            and not any(it.sequence.reads_history or it.speculates for it in launched.plan)
        )

    def _launch(self, plan: list[Chunk]) -> Launched:
        try:
            pending = self.runner.launch(plan)
        except Exception as error:
            failures = _fail(plan, error)
            return Launched(plan, lambda: failures, started=False)

        def wait() -> list[ChunkResult]:
            try:
                return pending()
            except Exception as error:
                return _fail(plan, error)

        return Launched(plan, wait)

    def _collect(self, launched: Launched) -> list[Update]:
        return self.scheduler.commit(launched.plan, launched.wait())


def _fail(plan: list[Chunk], error: Exception) -> list[ChunkResult]:
    if isinstance(error, DeviceLostError):
        raise error
    requests = len({chunk.sequence for chunk in plan})
    logger.error("A step failed, and with it %d requests.", requests, exc_info=error)
    message = f"The model step failed: {type(error).__name__}."
    return [ChunkResult(fault=Fault.STEP, error=message)] * len(plan)
