"""A real scheduler and pool, whose steps take the cost model's time and compute nothing."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from warmkv.deployments.routing.report import Report, Reporter
from warmkv.deployments.simulator.clock import Clock, Process
from warmkv.deployments.simulator.settings import SimulationSettings
from warmkv.deployments.simulator.store import Folder
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.rates import Work
from warmkv.engine.scheduler.request import Request, TokenLimits, Update
from warmkv.engine.scheduler.reuse_tracker import ReuseTracker
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.scheduler.sequence import Chunk, ChunkResult, Sequence

ANSWER_TOKEN = 0  # which no prompt has
MAX_REPEATS = 4096
RETRY_S = 0.01  # when other replicas hold all of a pooled cache


class _CheckedAlready(TokenLimits):
    """Scanning the token ids that the trace reader made would take a third of a run."""

    def check(self, request: Request) -> None:
        pass


@dataclass(slots=True)
class _Step:
    """A plan, run `repeats` times. Between two events, decode steps differ only in position."""

    plan: list[Chunk]
    started_at: float
    first_s: float
    growth_s: float  # what each repeat takes longer than the one before
    repeats: int

    def ends_at(self, repeats: int) -> float:
        return self.started_at + repeats * (self.first_s + self.growth_s * (repeats - 1) / 2)


class Replica:
    def __init__(
        self,
        name: str,
        kv: KVCacheManager,
        settings: SimulationSettings,
        clock: Clock,
        deliver: Callable[[Update, Sequence], None],
        folder: Folder | None = None,
    ) -> None:
        self.name, self.kv = name, kv
        self.store = folder.open(kv, self._replan) if folder else None
        self.scheduler = Scheduler(
            kv,
            _CheckedAlready(2**31, settings.pool_blocks * settings.block_size),
            max_sequences=settings.max_num_seqs,
            max_step_tokens=settings.max_num_batched_tokens,
            reuse=ReuseTracker(kv, clock.time),
            store=self.store,
        )
        self.reporter = Reporter(self.scheduler, clock.now, self.store)
        self.report: Report | None = None  # as the routers know it
        self.requests = 0  # routed here and unfinished, also while they pull
        self._settings, self._rates, self._clock = settings, settings.rates, clock
        self._deliver = deliver
        self._step: _Step | None = None
        self._is_report_due = False

    def add(self, request: Request) -> None:
        self.scheduler.add(request)
        self.reporter.acknowledge(request.id)
        self._replan()

    def held_tokens(self, chain: TokenChain) -> int:
        return self.kv.match(chain) * chain.block_size

    def cache(self, chain: TokenChain, tokens: int) -> None:
        """Cache the first `tokens` of `chain` as just used, room allowing."""
        prefix = chain.prefix(tokens)
        if lease := self.kv.begin_import(prefix, 0, keep_available=len(self.scheduler.running)):
            self.kv.end_transfer(lease, written=True)

    def keep_reporting(self) -> None:
        """Report after each period, until there is nothing new to tell."""
        if not self._is_report_due:
            self._is_report_due = True
            self._clock.start(self._report())

    def _report(self) -> Process:
        yield self._settings.report_period_s
        report, self._is_report_due = self.reporter.report(), False
        if self.requests:
            self.keep_reporting()
        yield self._settings.report_delay_s
        self.report = report

    def _replan(self) -> None:
        """At once, or when the running step has ended."""
        step, now = self._step, self._clock.now
        if step is None:
            self._begin_step()
        elif (begun := bisect_left(range(step.repeats), now, 1, key=step.ends_at)) < step.repeats:
            step.repeats = begun
            self._clock.at(step.ends_at(begun), lambda: self._end_step(step))

    def _begin_step(self) -> None:
        if self._step:
            return
        plan, now = self.scheduler.schedule(), self._clock.now
        if not plan:
            if self.scheduler.sequences and not self.scheduler.is_loading:
                self._clock.at(now + RETRY_S, self._begin_step)
            return
        work, rates = Work.of(plan), self._rates
        repeats = 1 if work.prefill_tokens else min(MAX_REPEATS, *map(_plain_decodes, plan))
        step = _Step(plan, now, rates.seconds(work), rates.decode_context_s * len(plan), repeats)
        self._step = step
        self._clock.at(step.ends_at(repeats), lambda: self._end_step(step))

    def _end_step(self, step: _Step) -> None:
        if step is not self._step:
            return  # an arrival cut it short
        self.reporter.observe(step.plan, step.first_s)
        if step.repeats > 1:
            for chunk in step.plan:
                for _ in range(step.repeats - 1):
                    chunk.sequence.chain.append(ANSWER_TOKEN)
                chunk.sequence.planned = chunk.stop = chunk.start + step.repeats
        results = [ChunkResult(ANSWER_TOKEN if chunk.samples else None) for chunk in step.plan]
        sequences = {chunk.sequence.request.id: chunk.sequence for chunk in step.plan}
        for update in self.scheduler.commit(step.plan, results):
            self._deliver(update, sequences[update.request_id])
        self._step = None
        self._begin_step()


def _plain_decodes(chunk: Chunk) -> int:
    """For how many steps, with this one, a sequence needs no decision of the scheduler's."""
    sequence = chunk.sequence
    if not chunk.samples or chunk.start < len(sequence.request.prompt):
        return 1
    leased = len(chunk.lease.block_ids) * sequence.chain.block_size
    return min(leased, sequence.max_length - 1) - chunk.start
