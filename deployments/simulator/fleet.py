"""One run of a trace: requests arrive, replicas come and go, and KV moves between them."""

from collections import deque
from dataclasses import replace
from itertools import count

from warmkv.deployments.routing.transfers import plan_hand_off, plan_warm_start
from warmkv.deployments.simulator import autoscaler
from warmkv.deployments.simulator.clock import Clock, Process
from warmkv.deployments.simulator.policies import POLICIES
from warmkv.deployments.simulator.replica import Replica
from warmkv.deployments.simulator.results import Outcome, Run
from warmkv.deployments.simulator.settings import SimulationSettings
from warmkv.deployments.simulator.store import Folder
from warmkv.deployments.simulator.trace import TracedRequest, arrivals
from warmkv.engine.kv.eviction import eviction_policy
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.request import Request, Update
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.scheduler.sequence import Sequence

REQUESTS_PER_SLOT = 2  # any more wait unrouted, which keeps an overloaded run quick


def simulate(trace: list[TracedRequest], policy: str, settings: SimulationSettings) -> Run:
    return Fleet(policy, settings).run(trace)


class Fleet:
    def __init__(self, policy: str, settings: SimulationSettings) -> None:
        self._settings = settings
        self._clock = Clock()
        self._policy = POLICIES[policy](settings, self._clock)
        self._hand_off_limits = settings.transfer_limits(settings.hand_off_max_s)
        self._shared_pool = None
        if self._policy.shares_pool:
            self._shared_pool = KVCacheManager(settings.fleet_blocks, settings.block_size)
        self._folders: list[Folder] = []
        self._names = map(str, count())
        self._wanted = [next(self._names) for _ in range(settings.replicas)]  # oldest first
        self._serving = {name: self._new_replica(name) for name in self._wanted}
        self._run = Run(sizes=[(0.0, settings.replicas)])
        self._backlog: deque[Process] = deque()  # requests that are yet to be routed
        self._underway: dict[str, tuple[Outcome, Replica]] = {}
        self._finished = 0

    def run(self, trace: list[TracedRequest]) -> Run:
        settings, clock = self._settings, self._clock
        clock.start(self._arrivals(trace))
        if settings.max_replicas:
            clock.start(self._autoscale(settings.max_replicas))
        elif settings.resize_at_s is not None and (replicas := settings.resize_to):
            clock.at(settings.resize_at_s / settings.speed, lambda: self._resize(replicas))
        clock.run_until(lambda: self._finished == len(trace))
        written = sum(folder.keeper.written_blocks for folder in self._folders)
        self._run.written_tokens = written * settings.block_size
        return self._run

    def _new_replica(self, name: str) -> Replica:
        settings = self._settings
        eviction = eviction_policy(settings.eviction, self._clock.time)
        pool = self._shared_pool or KVCacheManager(
            settings.pool_blocks, settings.block_size, eviction=eviction
        )
        return Replica(name, pool, settings, self._clock, self._record, self._folder())

    def _folder(self) -> Folder | None:
        """For a new replica."""
        settings = self._settings
        if not settings.store_blocks:
            return None
        is_shared = settings.kv_store_shared or self._policy.shares_pool
        if not (is_shared and self._folders):
            shares = settings.most_replicas if is_shared else 1
            self._folders.append(Folder(settings, self._clock, shares))
        return self._folders[-1]

    def _arrivals(self, trace: list[TracedRequest]) -> Process:
        settings = self._settings
        for at_s, index in arrivals(trace, settings.jitter_s, settings.seed):
            yield at_s / settings.speed - self._clock.now
            traced = trace[index]
            outcome = Outcome(self._clock.now, traced.input_length, traced.output_length)
            self._run.outcomes.append(outcome)
            self._backlog.append(self._serve(str(index), traced, outcome))
            self._dispatch()

    def _dispatch(self) -> None:
        room = len(self._serving) * self._settings.max_num_seqs * REQUESTS_PER_SLOT
        while self._backlog and len(self._underway) < room:
            self._clock.start(self._backlog.popleft())

    def _serve(self, request_id: str, traced: TracedRequest, outcome: Outcome) -> Process:
        settings = self._settings
        params = SamplingParams(max_tokens=traced.output_length)
        request = Request(id=request_id, prompt=traced.prompt(settings.block_size), params=params)
        replica, pull, outlook = self._policy.choose(request, self._serving)
        request = replace(request, outlook=outlook)
        self._underway[request_id] = outcome, replica
        replica.requests += 1
        if pull:
            prefix = request.chain(settings.block_size).prefix(pull.tokens)
            yield from self._copy(prefix, self._serving[pull.holder], replica)
        replica.add(request)

    def _record(self, update: Update, sequence: Sequence) -> None:
        outcome, replica = self._underway[update.request_id]
        if not outcome.first_token_at:
            outcome.first_token_at, outcome.cached_tokens = self._clock.now, update.cached_tokens
            outcome.stored_tokens = sequence.stored_tokens
        if update.finish_reason:
            outcome.finished_at, outcome.replica = self._clock.now, replica.name
            replica.requests -= 1
            self._finished += 1
            del self._underway[update.request_id]
            self._policy.finish(update.request_id)
            self._clock.at(self._clock.now, self._dispatch)

    def _copy(self, chain: TokenChain, giver: Replica, receiver: Replica) -> Process:
        """Move as much of `chain` as the giver really has."""
        tokens = giver.held_tokens(chain)
        giver.cache(chain, tokens)  # an export counts as a use
        moved = max(tokens - receiver.held_tokens(chain), 0)
        yield self._hand_off_limits.seconds(moved)
        receiver.cache(chain, tokens)
        receiver.keep_reporting()
        self._run.moved_tokens += moved

    def _autoscale(self, max_replicas: int) -> Process:
        scaler = autoscaler.Autoscaler(self._settings, max_replicas)
        while True:
            yield autoscaler.PERIOD_S
            now = self._clock.now
            signals = {name: it.reporter.signals(now) for name, it in self._serving.items()}
            requests = len(self._run.outcomes) - self._finished
            self._resize(scaler.decide(signals, requests, len(self._wanted), now))

    def _resize(self, replicas: int) -> None:
        while len(self._wanted) < replicas:
            self._wanted.append(next(self._names))
            self._clock.start(self._join(self._wanted[-1]))
        while len(self._wanted) > replicas:  # as in Ray Serve, the newest goes first
            if leaver := self._serving.pop(self._wanted.pop(), None):
                self._run.sizes.append((self._clock.now, len(self._serving)))
                self._clock.start(self._leave(leaver))

    def _join(self, name: str) -> Process:
        yield self._settings.startup_s
        joiner = self._new_replica(name)
        siblings = list(self._serving.values()) if self._policy.moves_kv else []
        for sibling in siblings if name in self._wanted else []:
            prefixes, report = sibling.kv.prefixes(), joiner.reporter.report()
            chains = plan_warm_start(prefixes, report, len(siblings), self._hand_off_limits)
            for chain in chains:
                yield from self._copy(chain, sibling, joiner)
            joiner.kv.refresh(chains)
            sibling.kv.refresh(chains)
        if name in self._wanted:
            self._serving[name] = joiner
            self._run.sizes.append((self._clock.now, len(self._serving)))
            self._dispatch()

    def _leave(self, leaver: Replica) -> Process:
        yield self._settings.report_delay_s  # the routers tell it that it is leaving
        if self._policy.moves_kv:
            stayers, prefixes = dict(self._serving), leaver.kv.prefixes()
            reports = {name: stayer.reporter.report() for name, stayer in stayers.items()}
            moves = plan_hand_off(prefixes, reports, self._hand_off_limits)
            for move in moves:
                yield from self._copy(move.chain, leaver, stayers[move.receiver])
            for name, stayer in stayers.items():
                stayer.kv.refresh(move.chain for move in moves if move.receiver == name)
        if leaver.store:
            leaver.store.flush()
