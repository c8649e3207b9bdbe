"""The history, what is learned from it, and the order of eviction that follows."""

import random
from itertools import count

import numpy as np
import pytest

from tests.support.stand_in import StandInDriver, distinct_tokens
from warmkv.engine.kv.eviction import eviction_policy
from warmkv.engine.kv.history import PrefixHistory
from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.kv.reuse import AGE_LIMITS_S, AGES, CLASSES, hit_densities
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.reuse_tracker import ReuseTracker


def hashes(*tokens):
    return TokenChain(tokens, 1).hashes


def test_a_blocks_class_is_the_times_that_it_was_seen_and_never_above_its_parents():
    history = PrefixHistory()
    for now, tokens in enumerate([(1, 2), (1, 2, 3), (1, 4)]):
        history.record(hashes(*tokens), 0.5, now)
    assert list(history.outlook(hashes(1, 2, 3, 5, 6)).classes) == [3, 2, 1, 0]
    for now in range(3, 20):
        history.record(hashes(1), 0.5, now)
    assert list(history.outlook(hashes(1)).classes) == [CLASSES - 1, 0]


def test_requests_that_overlap_are_one_sighting():
    history = PrefixHistory()
    for now in range(8):
        history.record(hashes(1), 10, now)
    assert list(history.outlook(hashes(1)).classes) == [1, 0]


def test_a_history_is_bounded_and_holds_no_hash_that_another_could_recognize():
    draw = random.Random(0).getrandbits
    one, other = PrefixHistory(slots=4096), PrefixHistory(slots=4096)
    chains = [[draw(64) for _ in range(256)] for _ in range(1000)]
    for chain in chains:
        one.record(chain, 0, 0)
        other.record(chain, 0, 0)
    assert one.known_blocks(chains[0]) == 0
    assert one.known_blocks([*chains[-2], draw(64)]) >= 245
    assert len(np.intersect1d(one._tags, other._tags)) < 5


def test_a_block_is_worth_the_hits_that_come_after_a_pause():
    chances = np.zeros((CLASSES, AGES))
    chances[:, 14] = 1
    densities, comes_at = hit_densities(chances)[0], np.mean(AGE_LIMITS_S[13:15])
    assert densities[0] == pytest.approx(1 / comes_at)
    assert densities[10] == pytest.approx(1 / (comes_at - AGE_LIMITS_S[9]))
    assert not densities[15:].any()


def sessions(number, turns, pause_s, *, start_s=0, seed=0):
    draw, ids, requests = random.Random(seed), count(1 + seed * 10**6), []
    for _ in range(number):
        at_s, blocks = start_s + draw.uniform(0, 1000), [0]
        for turn in range(turns(draw)):
            blocks = blocks + [next(ids) for _ in range(1 if turn else 4)]
            requests.append((at_s, blocks))
            at_s += pause_s(draw, turn)
    return sorted(requests)


def few_return(draw):
    return 20 if draw.random() < 0.03 else 1


def soon(draw, turn):
    return draw.expovariate(1 / 40)


TRAFFIC = {
    "few return": lambda: sessions(1500, few_return, soon),
    "each comes twice": lambda: sessions(1200, lambda draw: 2, soon),
    "later turns pause longer": lambda: sessions(700, lambda draw: 4, lambda d, t: soon(d, t) * t),
    "habits change": lambda: sorted(
        sessions(700, few_return, soon) + sessions(700, lambda d: 2, soon, start_s=1000, seed=1)
    ),
}


def hit_rate(requests, blocks, eviction):
    now, history, hits = 0, PrefixHistory(2**16, salt=0), 0
    kv = KVCacheManager(blocks, 1, eviction=eviction_policy(eviction, lambda: now))
    for index, (now, tokens) in enumerate(requests):
        chain = TokenChain(tokens, 1)
        chain.classes, densities = history.outlook(chain.hashes)
        kv.learn(densities)
        history.record(chain.hashes, 0, now)
        first = next(iter(kv._pool.cached), None) if index % 50 == 0 else None
        expected = first and first.contents.hash not in chain.hashes and first.contents.hash
        evicted = kv.stats().evicted
        lease = kv.allocate(chain, blocks=len(tokens), reusable=len(tokens))
        if first:
            kv.audit([lease])
            assert kv.stats().evicted == evicted or expected not in kv.hashes
        hits += lease.shared
        kv.commit(lease, len(tokens))
        kv.trim(lease)
    return hits / sum(len(tokens) for _, tokens in requests)


def test_learning_keeps_the_few_chats_that_return_among_many_that_do_not():
    requests = TRAFFIC["few return"]()
    assert hit_rate(requests, 256, "learned") > hit_rate(requests, 256, "lru") + 0.04


@pytest.mark.parametrize("blocks", [64, 256, 1024])
@pytest.mark.parametrize("traffic", TRAFFIC)
def test_learning_is_never_a_point_worse_than_lru(traffic, blocks):
    requests = TRAFFIC[traffic]()
    assert hit_rate(requests, blocks, "learned") > hit_rate(requests, blocks, "lru") - 0.01


@pytest.mark.parametrize(("eviction", "survives"), [("learned", True), ("lru", False)])
def test_an_engine_without_an_ingress_learns_by_itself(eviction, survives):
    clock = count().__next__
    driver, hot = StandInDriver(16, 4, eviction=eviction_policy(eviction, clock)), [7] * 17
    driver.scheduler.reuse = ReuseTracker(driver.kv, clock)
    for _ in range(40):
        for _ in range(5):
            driver.run(distinct_tokens(17), max_tokens=1)
        request = driver.run(hot, max_tokens=1)
    assert driver.cached_tokens(request) == 16 * survives


def test_a_prefix_takes_its_classes_along_when_it_is_transferred():
    giver, taker = (KVCacheManager(8, 1, eviction=eviction_policy("learned", float)) for _ in "ab")
    giver.end_transfer(
        giver.begin_import(TokenChain([1, 2, 3], 1, "", b"\4\2"), 0, 0), written=True
    )
    (chain,) = giver.prefixes()
    taker.end_transfer(taker.begin_import(chain.prefix(3), 0, 0), written=True)
    assert [block.reuse_class for block in taker._pool.cached] == [2, 2, 4]
