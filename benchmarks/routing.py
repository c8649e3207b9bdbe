"""What a routing decision and a replica's report cost, with pools of a million tokens.

python benchmarks/routing.py
"""

import pickle
import random
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from statistics import median, quantiles

from warmkv.deployments.routing.report import Reporter
from warmkv.deployments.routing.routing import Router
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.summary import CacheSummary
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.request import TokenLimits
from warmkv.engine.scheduler.scheduler import Scheduler

BLOCK_SIZE = 16
POOL_BLOCKS = 65_536
PROMPT_TOKENS = 32_000
REPLICAS = 64
UNREPORTED = 128  # placements that the router still counts

_random = random.Random(0)


def tokens(count: int) -> array:
    return array("i", _random.randbytes(4 * count))


def full_pool() -> KVCacheManager:
    pool = KVCacheManager(POOL_BLOCKS, BLOCK_SIZE)
    while pool.stats().free:
        chain = TokenChain(tokens(256 * BLOCK_SIZE), BLOCK_SIZE)
        lease = pool.allocate(chain, blocks=256, reusable=0)
        assert lease is not None
        pool.commit(lease, len(chain.tokens))
        pool.trim(lease)
    return pool


def show(name: str, action: Callable[[], object], repeats: int) -> None:
    times_ms = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times_ms.append((time.perf_counter() - start) * 1000)
    p95 = quantiles(times_ms, n=20)[-1]
    print(f"{name:48} median {median(times_ms):6.2f} ms   p95 {p95:6.2f} ms")


def main() -> None:
    pool = full_pool()
    limits = TokenLimits(2**31, PROMPT_TOKENS)
    reporter = Reporter(Scheduler(pool, limits, max_sequences=256, max_step_tokens=2048), now=0)
    prompt = tokens(PROMPT_TOKENS)
    chain, report = TokenChain(prompt, BLOCK_SIZE), reporter.report()
    # Each replica holds a different part of the prompt, and all placements share some of it.
    reports = {
        str(index): replace(
            report, summary=CacheSummary.of(pool.hashes, chain.hashes[: 31 * index])
        )
        for index in range(REPLICAS)
    }
    router = Router(seed=0)
    for index in range(UNREPORTED):
        other = TokenChain(prompt[:4096] + tokens(4096), BLOCK_SIZE)
        router.place(
            str(index), router.route(other, len(other.hashes), reports, 0), str(index % REPLICAS), 0
        )

    def decide() -> None:
        route = router.route(chain, len(chain.hashes), reports, now=0)
        router.place("request", route, route.ranked[0], now=0)
        router.forget("request")

    def report_a_change() -> None:
        new = TokenChain(tokens(BLOCK_SIZE), BLOCK_SIZE)
        pool.end_transfer(pool.begin_import(new, 0, 0), written=True)
        reporter.report()

    show(f"Route {PROMPT_TOKENS:,} tokens over {REPLICAS} replicas", decide, 1000)
    show("Hash that prompt", lambda: TokenChain(prompt, BLOCK_SIZE), 200)
    show(f"Make a report ({len(pickle.dumps(report)):,} bytes)", report_a_change, 100)
    show("List the prefixes for a hand-off", pool.prefixes, 40)


if __name__ == "__main__":
    main()
