"""WarmKV's routing rule, and those that it is compared with."""

from collections.abc import Mapping
from random import Random

from warmkv.deployments.routing.report import measure_load
from warmkv.deployments.routing.routing import DECODE_STEPS, Router
from warmkv.deployments.routing.transfers import Pull, plan_pull
from warmkv.deployments.simulator.replica import Replica
from warmkv.deployments.simulator.settings import SimulationSettings
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.request import Request

Choice = tuple[Replica, Pull | None]


class Policy:
    shares_pool = False
    moves_kv = False

    def __init__(self, settings: SimulationSettings) -> None:
        self._settings = settings
        self._random = Random(settings.seed)

    def choose(self, request: Request, replicas: Mapping[str, Replica], now: float) -> Choice:
        raise NotImplementedError

    def finish(self, request_id: str) -> None:
        pass


class WarmKV(Policy):
    def __init__(self, settings: SimulationSettings) -> None:
        super().__init__(settings)
        self.moves_kv = settings.transfers
        self._routers = [Router(settings.seed + index) for index in range(settings.routers)]
        self._limits = settings.transfer_limits(settings.pull_max_s)

    def choose(self, request: Request, replicas: Mapping[str, Replica], now: float) -> Choice:
        router = self._random.choice(self._routers)
        chain = TokenChain(request.prompt, self._settings.block_size)
        reports = {name: it.report for name, it in replicas.items()}
        route = router.route(chain, request.reusable_blocks(chain.block_size), reports, now)
        best = route.ranked[0]
        router.place(request.id, route, best, now)
        replicas[best].keep_reporting()
        return replicas[best], plan_pull(route, best, self._limits) if self.moves_kv else None

    def finish(self, request_id: str) -> None:
        for router in self._routers:
            router.finish(request_id)


class RoundRobin(Policy):
    _turn = 0

    def choose(self, request: Request, replicas: Mapping[str, Replica], now: float) -> Choice:
        self._turn += 1
        return list(replicas.values())[self._turn % len(replicas)], None


class TwoChoices(Policy):
    """Ray Serve's default: of two random replicas, the one with fewer requests."""

    def choose(self, request: Request, replicas: Mapping[str, Replica], now: float) -> Choice:
        pair = self._random.sample(list(replicas.values()), min(2, len(replicas)))
        return min(pair, key=lambda replica: replica.requests), None


class Pooled(Policy):
    """The ideal: all replicas share one pool at no cost, and their load is known without delay."""

    shares_pool = True

    def choose(self, request: Request, replicas: Mapping[str, Replica], now: float) -> Choice:
        rates = self._settings.rates

        def load_s(replica: Replica) -> float:
            load, _ = measure_load(replica.scheduler, rates)
            return load.prefill_s + DECODE_STEPS * load.decode_s

        return min(replicas.values(), key=load_s), None


POLICIES: dict[str, type[Policy]] = {
    "warmkv": WarmKV,
    "round_robin": RoundRobin,
    "two_choices": TwoChoices,
    "pooled": Pooled,
}
