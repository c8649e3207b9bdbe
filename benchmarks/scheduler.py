"""What the scheduler, the pool and the audit cost, with no model.

python benchmarks/scheduler.py [--only memory|steps|pool|audit]
"""

import argparse
import gc
import random
import sys
import time
from array import array
from collections.abc import Callable
from itertools import count
from statistics import median

import psutil

from warmkv.engine.audit import audit
from warmkv.engine.engine import Engine, PendingResults
from warmkv.engine.frontend.step_loop import AUDIT_WINDOW_BLOCKS
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.request import Request, TokenLimits
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.scheduler.scheduler import Scheduler
from warmkv.engine.scheduler.sequence import Chunk, ChunkResult

BLOCK_SIZE = 16
SEQUENCES = 256
VOCAB_SIZE = 50_000
ENDLESS = SamplingParams(max_tokens=None)

_ids = count()
_random = random.Random(0)
_corpus = array("i", _random.choices(range(VOCAB_SIZE), k=8192))


class NoModel:
    overlaps = False

    def launch(self, plan: list[Chunk]) -> PendingResults:
        return lambda: [ChunkResult(7 if chunk.samples else None) for chunk in plan]


def new_prompt(length: int) -> array:
    """Unlike any other from its first block on."""
    return array("i", divmod(next(_ids), VOCAB_SIZE)) + _corpus[: length - 2]


def add(engine: Engine, prompt: array, params: SamplingParams, tenant: str = "") -> None:
    request = Request(id=str(next(_ids)), prompt=prompt, params=params, tenant=tenant)
    engine.scheduler.add(request)


def empty_engine(pool_tokens: int) -> Engine:
    pool = KVCacheManager(pool_tokens // BLOCK_SIZE, BLOCK_SIZE)
    limits = TokenLimits(VOCAB_SIZE, len(_corpus))
    return Engine(Scheduler(pool, limits, max_sequences=SEQUENCES, max_step_tokens=8192), NoModel())


def cache_prompt(pool: KVCacheManager, chain: TokenChain) -> None:
    lease = pool.allocate(chain, blocks=len(chain.hashes), reusable=0)
    assert lease
    pool.commit(lease, len(chain.tokens))
    pool.trim(lease)


def full_engine(pool_tokens: int) -> Engine:
    """No block is free, so that each one taken is evicted first."""
    engine = empty_engine(pool_tokens)
    while engine.kv.stats().free:
        cache_prompt(engine.kv, TokenChain(new_prompt(1024), BLOCK_SIZE))
    return engine


def start_decoding(engine: Engine, own_tokens: int, *, shared: int = 0, waiting: int = 0) -> Engine:
    for index in range(SEQUENCES + waiting):
        add(engine, _corpus[:shared] + new_prompt(own_tokens + index % BLOCK_SIZE), ENDLESS)
    while len(engine.step().updates) < SEQUENCES:
        pass
    return engine


def seconds(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def measure_steps() -> None:
    engines = {
        "pool 262,144, queue 256": start_decoding(full_engine(2**18), 512, waiting=256),
        "pool x 10": start_decoding(full_engine(10 * 2**18), 512, waiting=256),
        "queue x 10": start_decoding(full_engine(2**18), 512, waiting=2560),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
    for _ in range(400):  # in turns, so that a drift in the machine's speed hits all alike
        for name, engine in engines.items():
            started = time.perf_counter()
            plan = engine.scheduler.schedule()
            planning = time.perf_counter() - started
            assert len(plan) == SEQUENCES
            results = engine.runner.launch(plan)()
            times[name].append((planning, seconds(engine.scheduler.commit, plan, results)))
    print(f"A step of {SEQUENCES} decoding requests; median ms, and its ratio to the first row")
    base = [median(column) for column in zip(*next(iter(times.values())), strict=True)]
    for name, rows in times.items():
        planning, commit = (median(column) for column in zip(*rows, strict=True))
        print(
            f"  {name:<24} schedule {planning * 1e3:.3f} ({planning / base[0]:.2f})"
            f"  commit {commit * 1e3:.3f} ({commit / base[1]:.2f})"
        )


def measure_pool() -> None:
    print("Evicting, taking, indexing and returning one block; median microseconds")
    for pool_tokens in (2**14, 2**18, 2**22):
        pool = full_engine(pool_tokens).kv
        chains = [TokenChain(new_prompt(64 * BLOCK_SIZE), BLOCK_SIZE) for _ in range(300)]
        each = median(seconds(cache_prompt, pool, chain) for chain in chains) / 64
        print(f"  pool {pool_tokens:>9,}  {each * 1e6:.2f}")


def measure_audit() -> None:
    print(f"One audit window of {AUDIT_WINDOW_BLOCKS} blocks, in a pool of {2**20:,} tokens; ms")
    engines = {
        "idle, all free": empty_engine(2**20),
        "idle, all cached": full_engine(2**20),
        "256 requests hold 95%": start_decoding(full_engine(2**20), 3880),
        "256 share 7,000 tokens": start_decoding(full_engine(2**20), 100, shared=7000),
    }
    for name, engine in engines.items():
        starts = range(0, engine.kv.num_blocks, AUDIT_WINDOW_BLOCKS)
        pauses = [seconds(audit, engine, range(at, at + AUDIT_WINDOW_BLOCKS)) for at in starts]
        print(
            f"  {name:<24} median {median(pauses) * 1e3:.1f}  longest {max(pauses) * 1e3:.1f}"
            f"  (whole pool at once {seconds(audit, engine) * 1e3:.0f})"
        )


def measure_memory() -> None:
    print("Memory, with a new prompt and a new tenant for each request")
    engine, params = full_engine(2**16), SamplingParams(max_tokens=3)
    for served in range(100, 100_001, 100):
        for _ in range(100):
            add(engine, new_prompt(_random.randrange(2, 64)), params, tenant=str(next(_ids)))
        while engine.has_work:
            engine.step()
        if served % 20_000 == 0:
            gc.collect()
            print(
                f"  after {served:>7,} requests  {psutil.Process().memory_info().rss / 2**20:.1f}"
                f" MiB resident  {sys.getallocatedblocks():,} Python allocations"
            )


def main() -> None:
    parts = {
        "memory": measure_memory,  # first, so that no other part's freed memory hides growth
        "steps": measure_steps,
        "pool": measure_pool,
        "audit": measure_audit,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
