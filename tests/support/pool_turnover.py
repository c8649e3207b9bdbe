"""Steady traffic that fills an engine's pool and then turns it over many times, on any model."""

import random
from itertools import count

from tests.support.engines import assert_clean, make_request
from warmkv.engine.audit import audit, audit_progress
from warmkv.engine.kv.token_chain import TokenChain

PENDING = 10
HOT_EVERY = 5
FULL_SIZE = {"kv_cache_tokens": 52_000, "block_size": 16, "max_num_seqs": 12}
SCALED_DOWN = {"kv_cache_tokens": 520, "block_size": 4, "max_num_seqs": 12}


def turn_pool_over(engine, turnovers=20, audit_every=1):
    """Check that nothing fails, that old prefixes go and a hot one stays, and that nothing leaks.

    Requests scale with the pool: at 52,000 tokens they have up to 4,000 in and 400 out.
    Returns (request, updates) pairs.
    """
    scheduler, kv, rng = engine.scheduler, engine.kv, random.Random(0)
    pool_tokens, vocabulary = kv.num_tokens, range(scheduler.limits.vocab_size)
    longest_prompt, longest_answer = pool_tokens // 13, pool_tokens // 130
    hot = rng.choices(vocabulary, k=longest_prompt // 4 // kv.block_size * kv.block_size)
    assert hot, "the pool has too few blocks for this traffic"
    target = kv.stats().evicted + turnovers * kv.num_blocks
    served = {}

    for steps in count():
        while kv.stats().evicted < target and len(scheduler.sequences) < PENDING:
            prefix = [] if len(served) % HOT_EVERY else hot
            length = rng.randint(kv.block_size, longest_prompt - len(prefix))
            prompt = prefix + rng.choices(vocabulary, k=length)
            request = make_request(prompt, max_tokens=rng.randint(1, longest_answer))
            served[request.id] = request, []
            scheduler.add(request)
        if not engine.has_work:
            break
        step = engine.step()
        audit_progress(engine, step)
        if steps % audit_every == 0:
            audit(engine)
        for update in step.updates:
            served[update.request_id][1].append(update)

    results = list(served.values())
    for index, (request, updates) in enumerate(results):
        assert (len(updates), updates[-1].finish_reason) == (request.params.max_tokens, "length")
        hits_hot = index > 0 and index % HOT_EVERY == 0
        assert updates[-1].cached_tokens == (len(hot) if hits_hot else 0)
    oldest_cold, _ = results[1]
    assert not kv.match(TokenChain(oldest_cold.prompt, kv.block_size), 1)
    assert_clean(engine)
    return results
