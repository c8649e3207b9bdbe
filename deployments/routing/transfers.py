"""Which KV is worth moving: for one request, from a leaving replica, and to a new one."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from warmkv.deployments.routing.report import Report
from warmkv.deployments.routing.routing import Route
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.summary import Query
from warmkv.engine.kv.token_chain import TokenChain

PULL_ADVANTAGE = 2  # a pull must be this many times quicker, since it may find the prefix gone
HAND_OFF_SHARE = 0.5  # of a fair share
JOIN_POOL_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class TransferLimits:
    """What moving KV costs, and the most that one pull, hand-off or warm start may take."""

    bytes_per_token: int
    bytes_per_s: float
    latency_s: float  # for each prefix
    max_bytes: int
    max_s: float
    layout: HybridLayout | None = None  # of a model whose prefixes move only whole, with a snapshot

    def snapshot_tokens(self, length: int, block_size: int) -> int:
        """The tokens whose KV is as large as the snapshot after `length`."""
        return self.layout.snapshot_blocks(length // block_size) * block_size if self.layout else 0

    def seconds(self, tokens: int) -> float:
        return self.latency_s + tokens * self.bytes_per_token / self.bytes_per_s

    @property
    def max_tokens(self) -> int:
        in_time = max(self.max_s - self.latency_s, 0) * self.bytes_per_s
        return int(min(self.max_bytes, in_time) // self.bytes_per_token)


class Pull(NamedTuple):
    holder: str
    tokens: int  # the length of the prefix to ask for, with the part that is already here


def plan_pull(route: Route, replica: str, limits: TransferLimits) -> Pull | None:
    """What `replica` should fetch before it starts on a request, if that beats computing it."""
    holder, start = route.holder, route.cached_tokens.get(replica, 0)
    stop = min(route.cached_tokens[holder], start + limits.max_tokens)
    stop -= stop % route.chain.block_size
    tokens = stop - start + limits.snapshot_tokens(stop, route.chain.block_size)
    computed_from = min(route.hit_tokens.get(replica, 0), stop)
    if tokens > limits.max_tokens or (
        route.rates.prefill_s(computed_from, stop) <= PULL_ADVANTAGE * limits.seconds(tokens)
    ):
        return None
    return Pull(holder, stop)


class Move(NamedTuple):
    receiver: str
    chain: TokenChain
    tokens: int  # those that the receiver lacks, at the chain's end


def plan_hand_off(
    prefixes: Iterable[TokenChain], stayers: Mapping[str, Report], limits: TransferLimits
) -> list[Move]:
    """What a leaving replica sends to whom, in order.

    A full stayer gives up less of its pool than the leaver's fair share. What it takes counts as
    just used, so the leaver's oldest prefixes would push out its own younger ones.
    """
    share = HAND_OFF_SHARE / (len(stayers) + 1)
    room = {
        name: max(report.free_tokens, int(report.pool_tokens * share))
        for name, report in stayers.items()
    }
    return _plan_moves(prefixes, stayers, room, limits)


def plan_warm_start(
    prefixes: Iterable[TokenChain], joiner: Report, siblings: int, limits: TransferLimits
) -> list[TokenChain]:
    """What a new replica takes from one of its `siblings`, in order. They share the limits."""
    share = replace(limits, max_bytes=limits.max_bytes // siblings, max_s=limits.max_s / siblings)
    room = int(joiner.pool_tokens * JOIN_POOL_SHARE / siblings)
    return [move.chain for move in _plan_moves(prefixes, {"": joiner}, {"": room}, share)]


def _plan_moves(
    prefixes: Iterable[TokenChain],
    receivers: Mapping[str, Report],
    room: dict[str, int],
    limits: TransferLimits,
) -> list[Move]:
    """Each prefix goes where it fits and least of it is missing. One that fits nowhere is cut,
    or left out if it needs its snapshot.
    """
    moves: list[Move] = []
    sent: dict[str, set[int]] = {name: set() for name in receivers}
    for chain in prefixes:
        block_size, length = chain.block_size, len(chain.tokens)
        if min(limits.max_tokens, max(room.values(), default=0)) < block_size:
            break
        query, lacking = Query(chain.hashes), {}
        for name, report in receivers.items():
            held = max(query.held(report.summary), _leading_blocks(chain.hashes, sent[name]))
            lacking[name] = length - held * block_size
            if limits.layout and query.match(report.summary) < len(chain.hashes):
                lacking[name] += limits.snapshot_tokens(length, block_size)
        name = min(room, key=lambda it: (max(lacking[it] - room[it], 0), lacking[it], -room[it]))
        tokens = min(lacking[name], room[name], limits.max_tokens) // block_size * block_size
        if tokens and (tokens == lacking[name] or not limits.layout):
            cut = chain.prefix(length - lacking[name] + tokens)
            moves.append(Move(name, cut, tokens))
            sent[name].update(cut.hashes)
            room[name] -= tokens
            limits = replace(
                limits,
                max_bytes=limits.max_bytes - tokens * limits.bytes_per_token,
                max_s=limits.max_s - limits.seconds(tokens),
            )
    return moves


def _leading_blocks(hashes: list[int], among: set[int]) -> int:
    return bisect_left(hashes, True, key=lambda block_hash: block_hash not in among)
