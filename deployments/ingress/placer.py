"""One ingress's view of the Engine replicas, and its choice between them. Imports no Ray."""

import math
import time
from array import array
from collections.abc import Callable, Mapping, Set

from warmkv.deployments.ingress.attempt import Attempt
from warmkv.deployments.messages import Profile, SeenPrefixes
from warmkv.deployments.metrics.streams import StreamMetrics
from warmkv.deployments.routing.fleet_history import FleetHistory
from warmkv.deployments.routing.report import Report
from warmkv.deployments.routing.routing import Router
from warmkv.deployments.routing.transfer_limits import pull_limits
from warmkv.deployments.routing.transfers import plan_pull
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.models.spec import ModelSpec
from warmkv.engine.scheduler.request import Request, TokenLimits

# Longer than Serve takes to notice that a replica is dead or unhealthy.
SUSPECT_FOR_S = 10.0


class Placer:
    """Replicas go by their addresses. Everything here runs on the ingress's event loop."""

    def __init__(
        self,
        settings: ServerSettings,
        spec: ModelSpec,
        on_growth: Callable[[float], None],
        on_departure: Callable[[str], None],
    ) -> None:
        """`on_growth` receives the share of the replicas that have just joined, and
        `on_departure` the address of each that takes no more requests.
        """
        assert settings.block_size
        self._settings = settings
        self._on_growth = on_growth
        self._on_departure = on_departure
        self.history = FleetHistory(is_shared=settings.most_ingresses > 1)
        self.metrics = StreamMetrics(settings.block_size, self.history)
        self._block_size = settings.block_size
        self._spec = spec
        self._router = Router()
        self._reports: dict[str, Report | None] = {}
        self._suspect_until: dict[str, float] = {}
        self.frozen: Set[str] = frozenset()
        self.profiles: dict[str, Profile] = {}  # of the running replicas
        self.limits = self._configured_limits()

    def reconfigure(self, settings: ServerSettings) -> None:
        earlier, self._settings = self._configured_limits(), settings
        self.history.is_shared = settings.most_ingresses > 1
        if self._configured_limits() != earlier:
            self.limits = self._configured_limits()

    def update(self, replicas: Mapping[str, tuple[Profile, Report | None]]) -> None:
        known = self.profiles.keys()
        self.profiles = {address: profile for address, (profile, _) in replicas.items()}
        self._reports = {address: report for address, (_, report) in replicas.items()}
        self._suspect_until = {
            address: until for address, until in self._suspect_until.items() if address in replicas
        }
        if self.profiles:
            self.limits = self._limits(min(it.max_model_len for it in self.profiles.values()))
        if newcomers := self.profiles.keys() - known:
            self._on_growth(len(newcomers) / len(self.profiles))
        for address in known - self.profiles.keys():
            self._on_departure(address)

    def suspect(self, address: str, *, for_good: bool) -> None:
        """Keep requests from a replica that lost one. Its cache would attract the retry."""
        until = math.inf if for_good else time.monotonic() + SUSPECT_FOR_S
        self._suspect_until[address] = max(until, self._suspect_until.get(address, until))

    def responsive(self) -> set[str]:
        """The running replicas that are neither suspect nor frozen."""
        now = time.monotonic()
        suspects = {address for address, until in self._suspect_until.items() if until > now}
        return self.profiles.keys() - suspects - self.frozen

    def usable(self, request: Request) -> set[str]:
        """Those of them with room for its adapter. During a deploy, old ones may lack it."""
        if not (adapter := request.adapter):
            return self.responsive()
        return {it for it in self.responsive() if self.profiles[it].max_lora_rank >= adapter.rank}

    def rank(self, attempt: Attempt, candidates: Set[str]) -> list[str]:
        """Order the candidates that may serve `attempt`, and count it as placed on the first.

        The others get it only if the first does not answer, since no replica is ever full.
        """
        now, request = time.monotonic(), attempt.request
        attempt.chosen, usable = None, self.usable(request) & candidates
        reports = {address: it for address, it in self._reports.items() if address in usable}
        if not reports:
            return []
        self._router.forget(request.id)  # Serve asks again when no replica accepted
        chain = request.chain(self._block_size)
        is_caching = self._settings.enable_prefix_caching
        reusable = request.reusable_blocks(self._block_size) if is_caching else 0
        route = self._router.route(chain, reusable, reports, now, request.adapter)
        # A replica from which the request was withdrawn comes last, and may still send its prefix.
        route.ranked.sort(key=lambda address: address == attempt.avoid)
        best = attempt.chosen = route.ranked[0]
        self._router.place(request.id, route, best, now)
        profile, holder = self.profiles[best], self.profiles[route.holder]
        limits = pull_limits(self._settings, profile.kv_bytes_per_token, profile.layout)
        pull = plan_pull(route, best, limits)
        attempt.pull = pull if profile.fingerprint == holder.fingerprint else None
        attempt.outlook = self.history.outlook(chain.hashes)
        if not request.output:
            attempt.forecast = self.metrics.forecast(route, attempt.pull)
        return route.ranked

    def confirm(self, attempt: Attempt, cached_tokens: int) -> None:
        """Learn how the forecast turned out."""
        if attempt.forecast:
            self.metrics.judge(attempt.forecast, cached_tokens)

    def finish(self, attempt: Attempt) -> None:
        if attempt.acceptance:
            self._router.finish(attempt.request.id)
        else:
            self._router.forget(attempt.request.id)

    def record(self, request: Request, output: list[int], took_s: float) -> None:
        """A request that got an answer has ended. Its last sample has no KV."""
        written = request.prompt + array("i", output[:-1])
        chain = TokenChain(written, self._block_size, request.namespace)
        self.history.add(chain.hashes, took_s, time.monotonic())

    def receive_news(self, message: SeenPrefixes) -> None:
        self.history.learn(message.news, time.monotonic())

    def _configured_limits(self) -> TokenLimits:
        """A pool that is sized as a share of memory is known only once a replica reports it."""
        longest = self._settings.max_model_len or self._spec.context_limit
        pool_tokens = (self._settings.kv_cache_tokens or 0) // self._block_size * self._block_size
        return self._limits(min(longest, pool_tokens or longest))

    def _limits(self, max_model_len: int) -> TokenLimits:
        return TokenLimits(self._spec.vocab_size, max_model_len, self._spec.end_tokens)
