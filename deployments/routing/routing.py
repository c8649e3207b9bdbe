"""Which replica should serve a request: the one with the least

    queued prefill seconds + 8 x the request's own uncached prefill seconds + decode load.

A prefix in a replica's store counts with the seconds that it takes to load. A replica that
lacks the request's adapter adds the seconds until it would have it. A hybrid model's KV is a
hit only up to a snapshot. The rest counts 7 times, since computing it there leaves a snapshot.

Routers share nothing. Each adds its own latest placements to the replicas' reports.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, TypeVar

from warmkv.deployments.routing.report import Load, Report, request_hash
from warmkv.engine.kv.summary import Query
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.scheduler.request import Adapter

T = TypeVar("T")

RECOMPUTE_WEIGHT = 8  # computing a prefix again also delays everybody behind it
DECODE_STEPS = 32  # how many steps of a replica's decoding count as its decode load
TYPICAL_ANSWER_TOKENS = 128  # for the wait until a full replica has room
ADAPTER_BYTES_PER_S = 2e8  # to read, hash and pack one
PLACEMENT_EXPIRY_S = 10.0
MAX_PLACEMENTS = 1024
MAX_LONE_PLACEMENTS = 32  # on the only replica, whose reports are rare. Each slows every decision

# A prefix that is a small share of the prompt, or a chat template, attracts nothing. Otherwise the
# first replica to compute it would get every unrelated prompt while the others' pools stood empty.
NEGLIGIBLE_SHARE = 1 / 8
MAX_TEMPLATE_TOKENS = 64
MAX_TEMPLATE_BLOCKS_KEPT = 4096


@dataclass(frozen=True, slots=True)
class Route:
    chain: TokenChain
    reusable: int  # how many of its blocks can be hits
    ranked: list[str]  # every replica, best first
    cached_tokens: dict[str, int]  # the predicted hit in each one's pool
    hit_tokens: dict[str, int]  # the same, with what it would load from its store
    rates: Rates  # the fleet's
    adapter: Adapter | None = None

    @property
    def holder(self) -> str:
        """The best ranked of the replicas with the longest match."""
        return max(self.ranked, key=self.cached_tokens.__getitem__)


class Placement(NamedTuple):
    """A request that this router sent, and that no report accounts for yet."""

    replica: str
    hashes: list[int]
    load: Load
    expires_at: float
    adapter: Adapter | None


class Router:
    """Call `route`, then at once `place`, so that a burst does not outrun the reports."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = Random(seed)
        self._placements = OrderedDict[int, Placement]()  # by request hash, oldest first
        # Equal costs go by turns. Newcomers stand first, in an order that differs between routers.
        self._turns: dict[str, float] = {}
        self._placed = 0
        # For the first blocks of recent prompts: by hash, the tokens that came next.
        self._continuations: OrderedDict[int, bytes] = OrderedDict()

    def route(
        self,
        chain: TokenChain,
        reusable: int,
        reports: Mapping[str, Report | None],
        now: float,
        adapter: Adapter | None = None,
    ) -> Route:
        """Rank the replicas in `reports`, and forget all others. None: no report has come yet."""
        self._turns = {name: self._turns.get(name) or -self._random.random() for name in reports}
        placements = self._unreported_placements(reports, now)
        rates = _fleet_rates(reports)
        length = len(chain.tokens)
        hashes = chain.hashes[:reusable]
        negligible = max(int(length * NEGLIGIBLE_SHARE), self._template_tokens(chain))
        query, cached_tokens, hit_tokens, order = Query(hashes), {}, {}, {}
        for name, report in reports.items():
            blocks, held = _match(query, hashes, report, placements[name])
            cached = blocks * chain.block_size
            hit, token_s = _with_store(cached, query, chain.block_size, report, rates)
            start, loaded = max(cached, negligible), max(hit, negligible)
            own_s = (loaded - start) * token_s + rates.prefill_s(loaded, length)
            cost_s = RECOMPUTE_WEIGHT * own_s + _load_s(report, placements[name], rates)
            if held * chain.block_size > loaded:
                cost_s -= rates.prefill_s(loaded, held * chain.block_size)
            if adapter:
                cost_s += _adapter_s(adapter, report, placements[name], rates)
            cached_tokens[name], hit_tokens[name] = cached, hit
            order[name] = cost_s, self._turns[name]
        ranked = sorted(order, key=order.__getitem__)
        return Route(chain, reusable, ranked, cached_tokens, hit_tokens, rates, adapter)

    def place(self, request_id: str, route: Route, replica: str, now: float) -> None:
        """Remember where a request went. If it is placed again, only the new place counts."""
        chain, rates, cached = route.chain, route.rates, route.cached_tokens.get(replica, 0)
        length = len(chain.tokens)
        prefill_s = rates.prefill_s(route.hit_tokens.get(replica, 0), length)
        load = Load(prefill_s, rates.decode_s(length), 1, length - cached)
        placement = Placement(replica, chain.hashes, load, now + PLACEMENT_EXPIRY_S, route.adapter)
        limit = MAX_PLACEMENTS if len(route.ranked) > 1 else MAX_LONE_PLACEMENTS
        _remember(self._placements, request_hash(request_id), placement, limit)
        for block_hash, continuation in _first_continuations(chain):
            _remember(self._continuations, block_hash, continuation, MAX_TEMPLATE_BLOCKS_KEPT)
        self._placed += 1
        self._turns[replica] = self._placed

    def finish(self, request_id: str) -> None:
        """A request has ended. It is no load any more, but its prefix stays where it went."""
        key = request_hash(request_id)
        if placement := self._placements.get(key):
            self._placements[key] = placement._replace(load=Load())

    def forget(self, request_id: str) -> None:
        """A request never reached the replica on which it was placed."""
        self._placements.pop(request_hash(request_id), None)

    def _unreported_placements(
        self, reports: Mapping[str, Report | None], now: float
    ) -> defaultdict[str, list[Placement]]:
        by_replica = defaultdict(list)
        for key, placement in list(self._placements.items()):
            report = reports.get(placement.replica)
            is_stale = now >= placement.expires_at or placement.replica not in reports
            if is_stale or (report and key in report.acknowledged):
                del self._placements[key]
            else:
                by_replica[placement.replica].append(placement)
        return by_replica

    def _template_tokens(self, chain: TokenChain) -> int:
        """The length of a short start after which another prompt went on differently."""
        blocks = 0
        for position, (block_hash, continuation) in enumerate(_first_continuations(chain), start=1):
            other = self._continuations.get(block_hash, continuation)
            if not (continuation.startswith(other) or other.startswith(continuation)):
                blocks = position
        return blocks * chain.block_size


def _fleet_rates(reports: Mapping[str, Report | None]) -> Rates:
    """The median replica's. By their own noisy rates, one of several idle replicas would get all.

    A slower replica still gets less work, because it reports its queue in its own seconds.
    """
    measured = [report.rates for report in reports.values() if report and report.rates]
    measured.sort(key=lambda rates: rates.prefill_token_s)
    return measured[len(measured) // 2] if measured else Rates()


def _with_store(
    cached: int, query: Query, block_size: int, report: Report | None, rates: Rates
) -> tuple[int, float]:
    """The hit with what the replica would load, and the seconds for each loaded token."""
    if report and report.stored:
        stored = query.match(report.stored.summary) * block_size
        token_s = report.stored.block_s / block_size
        if cached < stored and (stored - cached) * token_s < rates.prefill_s(cached, stored):
            return stored, token_s
    return cached, 0.0


def _match(
    query: Query, hashes: list[int], report: Report | None, placements: list[Placement]
) -> tuple[int, int]:
    """The blocks of the hit in a replica's pool, and those whose KV is there."""
    held = _extend_match(query.held(report.summary) if report else 0, hashes, placements)
    if not report or report.summary.ends is None:
        return held, held
    # A placed request leaves a snapshot at the end of its prompt.
    continued = [it for it in placements if _extend_match(0, hashes, [it]) >= len(it.hashes) - 1]
    return _extend_match(query.match(report.summary), hashes, continued), held


def _extend_match(blocks: int, hashes: list[int], placements: list[Placement]) -> int:
    for placement in placements:
        other = placement.hashes
        end = min(len(hashes), len(other))
        if blocks < end and hashes[blocks] == other[blocks]:
            blocks = bisect_left(range(end), True, blocks, key=lambda at: hashes[at] != other[at])
    return blocks


def _load_s(report: Report | None, placements: list[Placement], rates: Rates) -> float:
    """What a replica's other requests cost a new one."""
    prefill_s, decode_s, sequences, kv_tokens = report.load if report else Load()
    if report and not report.rates:
        # Its seconds are those of the default rates, which may be a hundred times too fast.
        slower = rates.prefill_token_s / Rates().prefill_token_s
        prefill_s, decode_s = prefill_s * slower, decode_s * slower
    for placement in placements:
        prefill_s += placement.load.prefill_s
        decode_s += placement.load.decode_s
        sequences += placement.load.sequences
        kv_tokens += placement.load.kv_tokens
    seconds = prefill_s + DECODE_STEPS * decode_s
    if report:
        fullness = max((sequences + 1) / report.slots, kv_tokens / report.pool_tokens)
        if fullness > 1:
            seconds += (fullness - 1) * TYPICAL_ANSWER_TOKENS * (rates.step_s + decode_s / fullness)
    return seconds


def _adapter_s(
    adapter: Adapter, report: Report | None, placements: list[Placement], rates: Rates
) -> float:
    slots = report.adapters if report else None
    coming = (placement.adapter.digest for placement in placements if placement.adapter)
    if (slots and adapter.digest in slots.digests) or adapter.digest in coming:
        return 0.0
    seconds = adapter.size_bytes / ADAPTER_BYTES_PER_S
    if report and slots and not slots.has_room:
        seconds += TYPICAL_ANSWER_TOKENS * (rates.step_s + report.load.decode_s)
    return seconds


def _first_continuations(chain: TokenChain) -> Iterator[tuple[int, bytes]]:
    for position, block_hash in enumerate(chain.hashes[: MAX_TEMPLATE_TOKENS // chain.block_size]):
        yield block_hash, chain.block_bytes(position + 1)


def _remember(latest: OrderedDict[int, T], key: int, value: T, limit: int) -> None:
    latest[key] = value
    latest.move_to_end(key)
    if len(latest) > limit:
        latest.popitem(last=False)
