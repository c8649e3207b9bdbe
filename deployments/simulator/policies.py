"""WarmKV's routing rule, and those that it is compared with."""

from collections.abc import Mapping
from random import Random
from typing import NamedTuple

from warmkv.deployments.routing.fleet_history import SHARING_PERIOD_S, FleetHistory
from warmkv.deployments.routing.report import measure_load
from warmkv.deployments.routing.routing import DECODE_STEPS, Router
from warmkv.deployments.routing.transfers import Pull, plan_pull
from warmkv.deployments.simulator.clock import Clock
from warmkv.deployments.simulator.replica import Replica
from warmkv.deployments.simulator.settings import SimulationSettings
from warmkv.engine.kv.history import SLOTS
from warmkv.engine.kv.reuse import NO_DENSITIES, Outlook
from warmkv.engine.kv.token_chain import NEVER_SEEN
from warmkv.engine.scheduler.request import Request

SERVER_BLOCK_SIZE = 16  # a history here remembers as many tokens as a server's


class Choice(NamedTuple):
    replica: Replica
    pull: Pull | None = None
    outlook: Outlook = Outlook(NEVER_SEEN, NO_DENSITIES)  # which makes any eviction LRU


class Policy:
    shares_pool = False
    moves_kv = False

    def __init__(self, settings: SimulationSettings, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self._random = Random(settings.seed)

    def choose(self, request: Request, replicas: Mapping[str, Replica]) -> Choice:
        raise NotImplementedError

    def finish(self, request_id: str) -> None:
        pass


class _Ingress(NamedTuple):
    router: Router
    history: FleetHistory


class WarmKV(Policy):
    def __init__(self, settings: SimulationSettings, clock: Clock) -> None:
        super().__init__(settings, clock)
        self.moves_kv = settings.transfers
        seeds = range(settings.seed, settings.seed + settings.routers)
        slots = SLOTS * SERVER_BLOCK_SIZE // max(settings.block_size, SERVER_BLOCK_SIZE)
        self._ingresses = [_Ingress(Router(it), FleetHistory(slots, it % 2**64)) for it in seeds]
        self._limits = settings.transfer_limits(settings.pull_max_s)
        self._underway: dict[str, tuple[_Ingress, list[int], float]] = {}  # hashes and arrival
        self._is_sharing_due = False

    def choose(self, request: Request, replicas: Mapping[str, Replica]) -> Choice:
        ingress, now = self._random.choice(self._ingresses), self._clock.now
        chain = request.chain(self._settings.block_size)
        reports = {name: it.report for name, it in replicas.items()}
        route = ingress.router.route(chain, request.reusable_blocks(chain.block_size), reports, now)
        best = route.ranked[0]
        ingress.router.place(request.id, route, best, now)
        self._underway[request.id] = ingress, chain.hashes, now
        replicas[best].keep_reporting()
        pull = plan_pull(route, best, self._limits) if self.moves_kv else None
        return Choice(replicas[best], pull, ingress.history.outlook(chain.hashes))

    def finish(self, request_id: str) -> None:
        (ingress, hashes, arrived_at), now = self._underway.pop(request_id), self._clock.now
        ingress.router.finish(request_id)
        ingress.history.add(hashes, now - arrived_at, now)
        if not self._is_sharing_due:
            self._is_sharing_due = True
            self._clock.at(now + SHARING_PERIOD_S, self._share_histories)

    def _share_histories(self) -> None:
        self._is_sharing_due = False
        for ingress in self._ingresses:
            news = ingress.history.take_news()
            for other in self._ingresses:
                if other is not ingress:
                    other.history.learn(news, self._clock.now)


class RoundRobin(Policy):
    _turn = 0

    def choose(self, request: Request, replicas: Mapping[str, Replica]) -> Choice:
        self._turn += 1
        return Choice(list(replicas.values())[self._turn % len(replicas)])


class TwoChoices(Policy):
    """Ray Serve's default: of two random replicas, the one with fewer requests."""

    def choose(self, request: Request, replicas: Mapping[str, Replica]) -> Choice:
        pair = self._random.sample(list(replicas.values()), min(2, len(replicas)))
        return Choice(min(pair, key=lambda replica: replica.requests))


class Pooled(Policy):
    """The ideal: all replicas share one pool at no cost, and their load is known without delay."""

    shares_pool = True

    def choose(self, request: Request, replicas: Mapping[str, Replica]) -> Choice:
        rates = self._settings.rates

        def load_s(replica: Replica) -> float:
            load, _ = measure_load(replica.scheduler, rates)
            return load.prefill_s + DECODE_STEPS * load.decode_s

        return Choice(min(replicas.values(), key=load_s))


POLICIES: dict[str, type[Policy]] = {
    "warmkv": WarmKV,
    "round_robin": RoundRobin,
    "two_choices": TwoChoices,
    "pooled": Pooled,
}
